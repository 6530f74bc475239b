"""A head's gradient in three matrix products, and the way back to four."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import opfuse
from support import BACKENDS, assert_close, model, normal, operators, run_stock, torch_gradients

STEP = "LinearCrossEntropyStep"
ARRAYS = {"h": normal(2, 3, 8), "w": normal(8, 130) / 3, "c": normal(130)}
FEED = {"h": ARRAYS["h"], "t": np.array([3, -100, 0, 129, 129, 7]), "m": np.float32([[1, 0, 2], [-1, 1, 0]])}
T, M = torch.from_numpy(FEED["t"]), torch.from_numpy(FEED["m"])
MEAN = "y = ReduceMean<keepdims = 0>(l)"


def original(tail=MEAN, capped=False, output="float y"):
    """`l` has each token's loss."""
    cap = "d = Div(raw, two) e = Tanh(d) z = Mul(e, two)" if capped else "z = Identity(raw)"
    return model(
        f"""(float[B, S, 8] h, int64[N] t, float[B, S] m) => ({output}) {{
            p = MatMul(h, w) raw = Add(p, c) {cap} flat = Reshape(z, rows)
            each = SoftmaxCrossEntropyLoss<ignore_index = -100, reduction = "none">(flat, t)
            sizes = Shape(m) l = Reshape(each, sizes) {tail} }}""",
        w=ARRAYS["w"],
        c=ARRAYS["c"],
        two=np.float32(2),
        rows=np.array([-1, 130]),
    )


def expected(tail=torch.mean, capped=False):
    def function(h, w, c):
        z = 2 * torch.tanh((h @ w + c) / 2) if capped else h @ w + c
        return tail(F.cross_entropy(z.reshape(6, -1), T, reduction="none").reshape(2, 3))

    loss = function(*map(torch.from_numpy, ARRAYS.values())).numpy()
    return [loss, *torch_gradients(function, *ARRAYS.values())]


def differentiated(source, wrt="h,w,c"):
    return opfuse.grad(opfuse.optimize(source, verify=False).model, "y", wrt).model


def check(results, wanted):
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want, 2e-5)


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize(
    ("tail", "output", "function", "is_joined"),
    [
        (MEAN, "float y", torch.mean, True),
        ("y = Mul(l, m)", "float[B, S] y", lambda each: each * M, True),
        (
            "a = Mul(l, m) b = Add(a, l) n = Neg(b) y = ReduceMean<keepdims = 0>(n)",
            "float y",
            lambda each: -(each * M + each).mean(),
            True,
        ),
        ("y = Mul(l, l)", "float[B, S] y", torch.square, False),
        ("a = ReduceMean<keepdims = 0>(l) y = Exp(a)", "float y", lambda each: each.mean().exp(), False),
    ],
)
def test_one_node_unless_the_gradient_needs_the_losses(tail, output, function, is_joined, capped):
    result = differentiated(original(tail, capped, output))
    onnx.checker.check_model(result)
    heads = [name for name in operators(result) if "Linear" in name]
    assert heads == [STEP] if is_joined else len(heads) == 2 and STEP not in heads
    wanted = expected(function, capped)
    for backend in BACKENDS:
        check(opfuse.InferenceSession(result, backend=backend).run(None, FEED), wanted)
    check(run_stock(opfuse.expand(result).model, FEED), wanted)


@pytest.mark.parametrize("label", [130, -131])
def test_a_label_out_of_range_is_still_refused(label):
    session = opfuse.InferenceSession(differentiated(original()))
    with pytest.raises(Exception, match="label out of range"):
        session.run(["w_grad"], FEED | {"t": np.full(6, label)})


@pytest.mark.parametrize("capped", [False, True])
def test_the_result_can_be_sharded(capped, tmp_path):
    opfuse.shard(differentiated(original(capped=capped)), tmp_path / "shards", 2)
    check(opfuse.ShardedSession(tmp_path / "shards").run(None, FEED), expected(capped=capped))


def test_the_result_can_be_differentiated_without_holding_the_logits():
    twice = opfuse.grad(differentiated(original(), "h"), "y", "w,c").model
    assert not operators(twice).keys() & {"Gemm", "MatMul"}
    check(opfuse.InferenceSession(twice).run(None, FEED), expected())


def test_a_chip_gets_its_own_operators(tmp_path):
    result, sizes = differentiated(original(), "h,w"), {"B": 2, "S": 3, "N": 6}
    opfuse.export_atc(result, tmp_path / "atc", "Ascend910B3", sizes, inputs=FEED)
    assert STEP not in (tmp_path / "atc/manifest.json").read_text()
