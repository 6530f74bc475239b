"""Several losses on the same logits, and heads that are computed in chunks."""

import numpy as np
import pytest

import opfuse
from support import BF16, TYPE_NAMES, assert_close, fuse, model, normal, operators, run_stock, torch_gradients

HEAD, LOSS = "FusedLinearOnlineMaxSum", "FusedCrossEntropyLossWithMaxSum"
WIDE = {"MatMul", "Gemm", "LogSoftmax", "ReduceLogSumExp", "SoftmaxCrossEntropyLoss", "OnlineMaxSum"}
W, BIAS = normal(4, 11), normal(11)
WEIGHTS = {
    **{
        "w": W,
        "again": W,
        "narrow": W[:, :1].copy(),
        "warm": np.float32(2),
        "hot": np.float32(2),
        "table": W.T.copy(),
        "bias": BIAS,
        "left": W[:, :5].copy(),
        "right": W[:, 5:].copy(),
    },
    **{
        "low": BIAS[:5],
        "high": BIAS[5:],
        "zero": [0],
        "one": [1],
        "four": [4],
        "end": [2**62],
        "sizes": [4, 2],
    },
}
FEED = {"h": normal(6, 4), "t": np.array([0, 10, -1, 3, 7, 7]), "u": np.array([5, -11, 2, 3, 0, 9])}


def head(body, rows="N"):
    text = f"(float[{rows}, 4] h, int64[{rows}] t, int64[{rows}] u) => (float y) {{ {body} }}"
    used = text.replace("(", " ").replace(")", " ").replace(",", " ").split()
    return model(text, **{name: array for name, array in WEIGHTS.items() if name in used})


LOGITS = "p = MatMul(h, w) x = Add(p, bias)"
COLUMNS = "i = Unsqueeze(t, one) j = Unsqueeze(u, one)"
MEAN = "both = Add(a, c) y = ReduceMean<keepdims = 0>(both)"
TWO_LOSSES = {
    "two nodes": "a = SoftmaxCrossEntropyLoss(x, t) c = SoftmaxCrossEntropyLoss(x, u)",
    "the same labels": 'a = SoftmaxCrossEntropyLoss(x, t) c = SoftmaxCrossEntropyLoss<reduction = "none">(x, t)',
    "two picks": f"{COLUMNS} l = LogSoftmax(x) a = GatherElements<axis = 1>(l, i) c = GatherElements<axis = 1>(l, j)",
    "two likelihoods": "l = LogSoftmax(x) a = NegativeLogLikelihoodLoss(l, t) c = NegativeLogLikelihoodLoss(l, u)",
    "one logsumexp": f"""{COLUMNS} l = ReduceLogSumExp(x, one) e = GatherElements<axis = 1>(x, i)
        f = GatherElements<axis = 1>(x, j) a = Sub(l, e) c = Sub(l, f)""",
    "each with its own slice": """e = Slice(x, one, end) f = Slice(x, one, end) i = Slice(t, one, end)
        j = Slice(u, one, end) a = SoftmaxCrossEntropyLoss(e, i) c = SoftmaxCrossEntropyLoss(f, j)""",
}


@pytest.mark.parametrize("losses", TWO_LOSSES.values(), ids=TWO_LOSSES)
def test_two_losses_share_one_head(losses):
    found = operators(fuse(head(f"{LOGITS} {losses} {MEAN}"), FEED).model)
    assert (found[HEAD], found[LOSS], WIDE & set(found)) == (1, 2, set())


def test_a_second_label_out_of_range_stays_an_error():
    fused = opfuse.optimize(head(f"{LOGITS} {TWO_LOSSES['two nodes']} {MEAN}")).model
    with pytest.raises(Exception, match="out of data bounds"):
        opfuse.InferenceSession(fused).run(None, {**FEED, "u": np.full(6, 11)})


def test_two_losses_have_their_gradient_and_can_be_sharded(tmp_path):
    import torch

    def plain(w, bias):
        logits = torch.from_numpy(FEED["h"]).double() @ w + bias
        return sum(torch.nn.functional.cross_entropy(logits, torch.from_numpy(FEED[k] % 11)) for k in "tu")

    original = head(f"{LOGITS} {TWO_LOSSES['two nodes']} {MEAN}")
    backward = opfuse.grad(opfuse.optimize(original).model, "y", ["w", "bias"]).model
    assert "ArgMax" not in operators(backward)  # which would need all the logits
    gradients = run_stock(backward, FEED)[1:]
    for got, want in zip(gradients, torch_gradients(plain, W, BIAS), strict=True):
        assert_close(got, want)
    opfuse.shard(original, tmp_path, ranks=2)
    assert_close(opfuse.ShardedSession(tmp_path).run(None, FEED)[0], run_stock(original, FEED)[0])


def test_equal_temperatures_keep_their_own_gradients():
    losses = (
        "e = Div(x, warm) f = Div(x, hot) a = SoftmaxCrossEntropyLoss(e, t) c = SoftmaxCrossEntropyLoss(f, u)"
    )
    original = head(f"{LOGITS} {losses} {MEAN}")
    want, got = (
        run_stock(opfuse.grad(each, "y", ["warm", "hot"]).model, FEED)
        for each in (original, opfuse.optimize(original).model)
    )
    np.testing.assert_allclose(got, want, rtol=1e-5)


PARTS = (
    "i, j = Split(t, sizes) a = SoftmaxCrossEntropyLoss(e, i) c = SoftmaxCrossEntropyLoss(f, j) y = Add(a, c)"
)
WHOLE = "y = SoftmaxCrossEntropyLoss(x, t)"
HALVES = "g, k = Split(h, sizes)"
CHUNKS = {
    "split input": (f"{HALVES} e = MatMul(g, w) f = MatMul(k, w) {PARTS}", 2),
    "split logits": (f"{LOGITS} e, f = Split(x, sizes) {PARTS}", 2),
    "sliced logits": (f"{LOGITS} f = Slice(x, four, end) e = Slice(x, zero, four) {PARTS}", 2),
    "joined rows": (
        f"{HALVES} e = Gemm<transB = 1>(g, table, bias) f = Gemm<transB = 1>(k, table, bias) "
        f"x = Concat<axis = 0>(e, f) {WHOLE}",
        1,
    ),
    "stacked, with the weight stored twice": (
        "g, k = Split<num_outputs = 2>(h) p = MatMul(g, w) q = MatMul(k, again) e = Unsqueeze(p, zero) "
        f"f = Unsqueeze(q, zero) s = Concat<axis = 0>(e, f) x = Flatten<axis = 2>(s) {WHOLE}",
        1,
    ),
    "joined classes": (
        "p = MatMul(h, left) e = Add(p, low) q = MatMul(h, right) f = Add(high, q) "
        f"x = Concat<axis = -1>(e, f) {WHOLE}",
        1,
    ),
}


@pytest.mark.parametrize("rows", ["6", "N"])
@pytest.mark.parametrize(("body", "heads"), CHUNKS.values(), ids=CHUNKS)
def test_a_head_in_chunks(body, heads, rows):
    original = head(body, rows)
    fused = fuse(original, FEED).model
    assert (operators(fused)[HEAD], WIDE & set(operators(fused))) == (heads, set())
    assert sum(np.prod(each.dims) for each in fused.graph.initializer if len(each.dims) == 2) == W.size


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            f"""{LOGITS} e = Slice(x, zero, four) f = Slice(x, one, end) i = Slice(t, zero, four) j = Slice(t, one, end)
            a = SoftmaxCrossEntropyLoss(e, i) c = SoftmaxCrossEntropyLoss(f, j) y = Add(a, c)""",
            "needed in full",
        ),
        (
            f"{HALVES} e = MatMul(g, w) v = Neg(w) f = MatMul(k, v) x = Concat<axis = 0>(e, f) {WHOLE}",
            "share neither",
        ),
        (
            f"e = MatMul(h, left) f = MatMul(h, right) c = Concat<axis = 1>(e, f) x = Sigmoid(c) {WHOLE}",
            "cannot take",
        ),
        (
            "p = MatMul(h, narrow) e = Add(p, low) q = MatMul(h, right) f = Add(q, high) "
            f"x = Concat<axis = 1>(e, f) {WHOLE}",
            "plain linear layers",
        ),
    ],
    ids=["overlapping chunks", "other weights", "an activation", "a bias that widens"],
)
def test_chunks_that_would_cost_more_stay(body, reason):
    result = fuse(head(body), FEED)
    assert HEAD not in operators(result.model)
    assert reason in result.report.decisions()


@pytest.mark.parametrize("rest", [f"{TWO_LOSSES['two nodes']} {MEAN}", f"e, f = Split(x, sizes) {PARTS}"])
def test_a_tied_weight_keeps_both_its_gradients(rest):
    original = head(f"g = Gather(table, t) k = Add(h, g) x = MatMul(k, w) {rest}")
    fused = opfuse.optimize(original).model
    assert [each.name for each in fused.graph.initializer if len(each.dims) == 2] == ["table"]
    want, got = (run_stock(opfuse.grad(each, "y", ["w", "table"]).model, FEED) for each in (original, fused))
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_two_losses_in_sixteen_bits(dtype, opset):
    inputs = f"{TYPE_NAMES[dtype]}[N, 4] h, int64[N] t, int64[N] u"
    body = f"p = MatMul(h, w) x = Cast<to = 1>(p) {TWO_LOSSES['two nodes']} {MEAN}"
    original = model(f"({inputs}) => (float y) {{ {body} }}", opset, w=W.astype(dtype))
    feed = {**FEED, "h": FEED["h"].astype(dtype)}
    logits = feed["h"].astype(float) @ W.astype(dtype).astype(float)
    expected = sum(np.mean(np.log(np.exp(logits).sum(1)) - logits[range(6), FEED[k]]) for k in "tu")
    fused = opfuse.optimize(original).model
    assert operators(fused)[HEAD] == 1
    np.testing.assert_allclose(opfuse.InferenceSession(fused).run(None, feed)[0], expected, 1e-5)
