"""Gradients of fused models, by the original's names."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import opfuse
from support import (
    BACKENDS,
    BF16,
    TYPE_NAMES,
    assert_close,
    fused_nodes,
    labels,
    model,
    normal,
    operators,
    python,
    run_stock,
    torch_gradients,
)

TARGET = np.array([3, -100, 0, 129, 129, 7])
T = torch.from_numpy(TARGET)
HIDDEN, WEIGHT, BIAS = normal(6, 8), normal(8, 130) / 3, normal(130)
HEAD_GRAD, STEP = "FusedLinearCrossEntropyLossGrad", "LinearCrossEntropyStep"


def gradients(original, feed, expected, of="y", tolerance=2e-5, fuse=True, **options):
    """Checks the gradients on every back end, and returns the result."""
    source = opfuse.optimize(original, verify=False, **options).model if fuse else original
    result = opfuse.grad(source, of, list(expected))
    onnx.checker.check_model(result.model)
    for backend in BACKENDS:
        session = opfuse.InferenceSession(result.model.SerializeToString(), backend=backend)
        for got, want in zip(
            session.run([f"{name}_grad" for name in expected], feed), expected.values(), strict=True
        ):
            assert_close(got, want, tolerance)
    return result


def by_name(function, **arrays):
    return dict(zip(arrays, torch_gradients(function, *arrays.values()), strict=True))


def head(dtype=np.float32, opset=18, reduction="mean"):
    return model(
        f"""({TYPE_NAMES[dtype]}[N, 8] h, int64[N] t) => (float{"[N]" * (reduction == "none")} y) {{
            p = MatMul(h, w) z = Add(p, c) wide = Cast<to = 1>(z)
            y = SoftmaxCrossEntropyLoss<ignore_index = -100, reduction = "{reduction}">(wide, t) }}""",
        opset,
        w=WEIGHT.astype(dtype),
        c=BIAS.astype(dtype),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 2e-3), (BF16, 2e-2)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_head(dtype, tolerance, reduction):
    h, w, c = (each.astype(dtype) for each in (HIDDEN, WEIGHT, BIAS))
    expected = by_name(lambda h, w, c: F.cross_entropy(h @ w + c, T, reduction=reduction), h=h, w=w, c=c)
    result = gradients(head(dtype, 13, reduction), {"h": h, "t": TARGET}, expected, tolerance=tolerance)
    assert operators(result.model)[STEP if dtype == np.float32 else HEAD_GRAD] == 1
    assert not operators(result.model).keys() & {"Gemm", "MatMul"}
    assert "w" not in [each.name for each in result.model.graph.initializer]


@pytest.mark.parametrize(("name", "computed"), [("h", 1), ("w", 2), ("c", 3)])
def test_only_the_wanted_product_is_computed(name, computed):
    expected = by_name(lambda h, w, c: F.cross_entropy(h @ w + c, T), h=HIDDEN, w=WEIGHT, c=BIAS)
    result = gradients(head(), {"h": HIDDEN, "t": TARGET}, {name: expected[name]})
    [node] = [each for each in fused_nodes(result.model) if each.op_type == STEP]
    assert [index for index, output in enumerate(node.output) if output] == [0, computed]


def test_the_loss_alone_is_softmax_minus_one_hot():
    expected = by_name(lambda h, w: F.cross_entropy(h @ w + torch.from_numpy(BIAS), T), h=HIDDEN, w=WEIGHT)
    result = gradients(head(), {"h": HIDDEN, "t": TARGET}, expected, skip="lm-head")
    assert not operators(result.model).keys() & {"ArgMax", "Exp", "Softmax"}


@pytest.mark.parametrize("skip", ["", "lm-head"])
@pytest.mark.parametrize(
    ("extra", "function", "holds_logits"),
    [
        ("e = ReduceLogSumExp<keepdims = 0>(z, last) q = Mul(e, e)", lambda z: z.logsumexp(1) ** 2, False),
        ("q = ReduceMax<keepdims = 0>(z, last)", lambda z: z.amax(1), True),
    ],
)
def test_other_uses_of_the_statistics(extra, function, holds_logits, skip):
    original = model(
        f"""(float[N, 8] h, int64[N] t) => (float[N] y) {{ z = MatMul(h, w)
            l = SoftmaxCrossEntropyLoss<ignore_index = -100, reduction = "none">(z, t) {extra} y = Add(l, q) }}""",
        w=WEIGHT,
        last=np.array([-1]),
    )
    expected = by_name(
        lambda h, w: F.cross_entropy(h @ w, T, reduction="none") + function(h @ w), h=HIDDEN, w=WEIGHT
    )
    result = gradients(original, {"h": HIDDEN, "t": TARGET}, expected, skip=skip)
    assert ("ArgMax" in operators(result.model)) == holds_logits
    assert bool(result.report.notes) == (holds_logits and not skip)


AFFINE = model(
    "(float[N, 3, 4] x) => (float[N, 3, 4] y) { p = Mul(x, s) q = Sub(p, c) r = Sin(q) y = Mul(r, s) }",
    s=normal(1, 3, 1),
    c=normal(3, 1, seed=1),
)


def test_weights_that_were_reshaped_negated_and_also_read_elsewhere():
    x = normal(2, 3, 4)
    expected = by_name(lambda x, s, c: (x * s - c).sin() * s, x=x, s=normal(1, 3, 1), c=normal(3, 1, seed=1))
    assert operators(gradients(AFFINE, {"x": x}, expected).model)["Scale"] == 2
    gradients(opfuse.expand(opfuse.optimize(AFFINE).model).model, {"x": x}, expected)
    gradients(AFFINE, {"x": x}, expected, fuse=False)


TIED = model(
    """(int64[N] ids, int64[N] t) => (float y) {
        h = Gather(e, ids) z = MatMul(h, w) y = SoftmaxCrossEntropyLoss<ignore_index = -100>(z, t) }""",
    e=WEIGHT.T.copy(),
    w=WEIGHT,
)


@pytest.mark.parametrize("names", ["e", "w", "ew"])
def test_equal_weights_that_fusing_merged_keep_their_own_gradients(names):
    ids = np.array([1, 1, 5, 129, 0, 1])
    expected = by_name(lambda e, w: F.cross_entropy(e[ids] @ w, T), e=WEIGHT.T, w=WEIGHT)
    result = gradients(TIED, {"ids": ids, "t": TARGET}, {name: expected[name] for name in names})
    assert sum(len(each.dims) == 2 for each in result.model.graph.initializer) == 1


def test_trainable_weights_are_fed_in_their_original_form():
    trainable = opfuse.grad(opfuse.optimize(head()).model, "y", "w, c", trainable=True).model
    session, w = opfuse.InferenceSession(trainable), normal(8, 130, seed=3)
    for feed, weight in ({}, WEIGHT), ({"w": w}, w):
        [want] = torch_gradients(
            lambda w: F.cross_entropy(torch.from_numpy(HIDDEN).double() @ w + torch.from_numpy(BIAS), T),
            weight,
        )
        assert_close(session.run(["w_grad"], {"h": HIDDEN, "t": TARGET, **feed})[0], want)
    assert sum(len(each.dims) == 2 for each in trainable.graph.initializer) == 1


def test_a_learnt_temperature():
    original = model(
        """(float[N, 8] h, int64[N] t) => (float y) {
            p = MatMul(h, w) z = Div(p, heat) y = SoftmaxCrossEntropyLoss<ignore_index = -100>(z, t) }""",
        w=WEIGHT,
        heat=np.float32([0.7]),
    )
    expected = by_name(
        lambda w, heat: F.cross_entropy(torch.from_numpy(HIDDEN).double() @ w / heat, T),
        w=WEIGHT,
        heat=np.float32([0.7]),
    )
    assert STEP in operators(gradients(original, {"h": HIDDEN, "t": TARGET}, expected).model)


@pytest.mark.parametrize("node", ["Max(p, zero)", "ReduceMax(p, last)"])
def test_a_16_bit_maximum_that_the_runtime_leaves_unrounded(node):
    original = model(
        f"(float16[8, 1] x) => (float16[8, 1] y) {{ p = Mul(x, x) y = {node} }}",
        zero=np.float16(0),
        last=np.array([1]),
    )
    x = np.linspace(0.1, 1, 8, dtype=np.float16)[:, None]
    gradients(original, {"x": x}, {"x": 2 * x}, tolerance=2e-3, fuse=False)


def test_a_local_function_is_inlined():
    original = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18, "local": 1]>
        main (float[N] x) => (float[N] y) { y = local.Cube(x) }
        <domain: "local", opset_import: ["": 18]> Cube (a) => (c) { b = Mul(a, a) c = Mul(b, a) }"""
    )
    x = normal(5)
    gradients(original, {"x": x}, {"x": 3 * x * x}, fuse=False)


NORMALISED = model(
    "(float[N, 3] x) => (float[N, 3] y) { d = Sub(x, mean) n = Div(d, std) r = Sin(n) y = Mul(r, std) }",
    mean=np.float32([0.1, 0.2, 0.3]),
    std=np.float32([1, 2, 3]),
)
ODD = model(
    """(float[N, 3] x, float[N, 3] unused, int64[N, 3] i) => (float[N, 3] y, float[N, 3] x_grad, int64[N, 3] j) {
        [mystery] h = Hardmax(x) y = Mul(h, w) x_grad = Neg(x) j = Neg(i) }""",
    w=normal(3),
)


@pytest.mark.parametrize(
    ("source", "of", "wrt", "message"),
    [
        (ODD, "y", "x", "cannot differentiate Hardmax 'mystery'"),
        (ODD, "y", "unused", "'y' does not depend on 'unused'"),
        (ODD, "x_grad", "x", "already has an input, weight or output named 'x_grad'"),
        (ODD, "y", "i", "only floats have gradients"),
        (ODD, "j", "x", "only floats have gradients"),
        (ODD, "Y", "x", "did you mean y"),
        (ODD, "y", "unusd", "did you mean unused"),
        (ODD, "y", "", "at least one"),
        (NORMALISED, "y", "mean", "the pass normalize folded 'mean' away"),
        (NORMALISED, "y", "std", "the pass normalize folded 'std' away"),
    ],
)
def test_nothing_is_a_silent_zero(source, of, wrt, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.grad(opfuse.optimize(source, verify=False).model, of, wrt)


def test_a_node_off_the_path_needs_no_rule():
    feed = {"x": normal(2, 3), "unused": normal(2, 3), "i": labels(2, 2, 3)}
    assert_close(
        run_stock(opfuse.grad(ODD, "y", "w").model, feed)[-1],
        np.eye(3, dtype=np.float32)[feed["x"].argmax(1)].sum(0),
    )


def test_a_merged_weight_whose_head_is_gone_is_refused():
    with pytest.raises(opfuse.OpfuseError, match="the model was changed where it read 'e'"):
        opfuse.grad(opfuse.expand(opfuse.optimize(TIED).model).model, "y", "e")


@pytest.mark.parametrize(
    "record", ["{", "[1]", '[{"name": 1}]', '[{"name": "s", "now": "s"}]', '[{"name": "k", "now": "k"}]']
)
def test_a_damaged_record_of_the_weights(record):
    damaged = onnx.ModelProto.FromString(AFFINE.SerializeToString())
    damaged.metadata_props.add(key="opfuse.weights", value=record)
    with pytest.raises(opfuse.OpfuseError):
        opfuse.grad(damaged, "y", ["s", "k"])


def test_the_command_and_the_gradients_export(cli):
    onnx.save(
        model(
            """(float16[8, 8] h, int64[8] t) => (float y) {
                z = MatMul(h, w) v = Cast<to = 1>(z) y = SoftmaxCrossEntropyLoss(v, t) }""",
            w=WEIGHT.astype(np.float16),
        ),
        "m.onnx",
    )
    assert cli("optimize", "m.onnx", "-o", "f.onnx").status == 0
    assert cli("grad", "f.onnx", "-o", "g.onnx", "--of", "y", "--wrt", "w").status == 0
    assert [each.name for each in onnx.load("g.onnx").graph.output] == ["y", "w_grad"]
    export = opfuse.export_atc("g.onnx", "atc", "Ascend910B3")
    [entry] = [each for each in export.entries if each["op"] == HEAD_GRAD]
    assert [each["shape"] for each in entry["output_desc"]] == [[8, 8], [130, 8]]
    assert not opfuse.check_atc("atc/ops.json", "Ascend910B3").errors
    assert cli("grad", "f.onnx", "-o", "g.onnx", "--of", "y", "--wrt", "t").status == 2


def test_the_training_example():
    done = python(Path(__file__).parents[2] / "docs/examples/train_head.py")
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert losses[-1] < losses[0] / 10, done.stderr
