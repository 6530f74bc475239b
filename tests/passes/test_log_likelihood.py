import numpy as np
import pytest

import opfuse
from support import BACKENDS, declined, fuse, labels, model, normal, operators

WIDE = {"Exp", "LogSoftmax", "ReduceLogSumExp", "ReduceMax", "GatherElements", "GatherND"}
CONSTANTS = {"last": [-1], "first": [0], "second": [1], "zero": 0, "one": 1, "seven": 7, "two": [2]}

SHIFT = "m = ReduceMax(x, last) z = Sub(x, m) e = Exp(z) s = ReduceSum(e, last) l = Log(s)"
LOG_SOFTMAXES = [
    "w = LogSoftmax(x)",
    f"{SHIFT} w = Sub(z, l)",
    f"{SHIFT} lse = Add(m, l) w = Sub(x, lse)",
    "lse = ReduceLogSumExp(x, last) w = Sub(x, lse)",
    "m = ReduceMax(x, last) z = Sub(x, m) w = LogSoftmax(z)",
    "lse = ReduceLogSumExp(x, last) full = Shape(x) spread = Expand(lse, full) w = Sub(x, spread)",
    "f = Transpose(x) g = LogSoftmax<axis = 0>(f) w = Transpose(g)",
]
ROW_NUMBERS = "size = Shape(t) n = Squeeze(size, first) r = Range(zero, n, one)"
PICKS = [
    "c = Unsqueeze(t, last) k = GatherElements<axis = 1>(w, c) p = Squeeze(k, last)",
    "c = Unsqueeze(t, last) p = GatherND<batch_dims = 1>(w, c)",
    f"{ROW_NUMBERS} a = Unsqueeze(r, last) c = Unsqueeze(t, last) i = Concat<axis = 1>(a, c) p = GatherND(w, i)",
    f"{ROW_NUMBERS} a = Mul(r, seven) i = Add(t, a) flat = Reshape(w, last) p = Gather(flat, i)",
]
PICK, FLAT_PICK = PICKS[0], PICKS[3]


def graph(body, outputs="", opset=18, inputs="float[N, 7] x, int64[N] t", result="float[N]"):
    return model(f"({inputs}) => ({result} y {outputs}) {{ {body} }}", opset, **CONSTANTS)


def feeds():
    masked = normal(4, 7)
    masked[0, :5] = masked[1] = -np.inf
    masked[2, 3] = np.nan
    odd = {"x": normal(4, 7), "t": np.array([-1, 6, -7, 0])}
    return {"x": normal(5, 7), "t": labels(7, 5)}, odd, {"x": masked, "t": np.array([0, 1, 2, 3])}


def assert_whole(result):
    counts = operators(result.model)
    assert counts["OnlineMaxSum"] == counts["FusedCrossEntropyLossWithMaxSum"] == 1
    assert not WIDE & set(counts)


@pytest.mark.parametrize("log_softmax", LOG_SOFTMAXES)
@pytest.mark.parametrize("pick", PICKS)
def test_any_pick_from_any_log_softmax(log_softmax, pick):
    assert_whole(fuse(graph(f"{log_softmax} {pick} y = Neg(p)"), *feeds()))


@pytest.mark.parametrize("pick", PICKS)
@pytest.mark.parametrize(
    "body",
    [
        f"{SHIFT} w = Identity(z) PICK v = Squeeze(l, last) y = Sub(v, p)",
        f"{SHIFT} w = Identity(x) PICK lse = Add(l, m) v = Squeeze(lse, last) y = Sub(v, p)",
        f"{SHIFT} w = Identity(x) PICK h = Squeeze(m, last) d = Sub(h, p) v = Squeeze(l, last) y = Add(d, v)",
        "w = Identity(x) PICK v = ReduceLogSumExp<keepdims = 0>(x, last) y = Sub(p, v)",
        "w = Neg(x) PICK v = ReduceLogSumExp<keepdims = 0>(w, last) y = Sub(v, p)",
        "g = LogSoftmax(x) w = Neg(g) PICK y = Identity(p)",
    ],
)
def test_any_order_of_the_terms(body, pick):
    assert_whole(fuse(graph(body.replace("PICK", pick)), *feeds()[:2]))


@pytest.mark.parametrize("log_softmax", LOG_SOFTMAXES)
def test_negative_log_likelihood_loss(log_softmax):
    body = f"{log_softmax} y = NegativeLogLikelihoodLoss<ignore_index = 2>(w, t)"
    assert_whole(fuse(graph(body, result="float"), *feeds()[:2]))


@pytest.mark.parametrize("pick", PICKS[:3])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_label_out_of_range_stays_an_error(pick, backend):
    fused = opfuse.optimize(graph(f"w = LogSoftmax(x) {pick} y = Neg(p)")).model
    with pytest.raises(Exception, match=r"(?i)out of range"):
        opfuse.InferenceSession(fused, backend=backend).run(None, {"x": normal(2, 7), "t": np.array([7, 0])})


@pytest.mark.parametrize("log_softmax", LOG_SOFTMAXES[:4])
def test_a_flat_index_still_strays_into_other_rows(log_softmax):
    feed = {"x": 5 * normal(4, 7), "t": np.array([9, -3, 13, -22])}
    assert_whole(fuse(graph(f"{log_softmax} {FLAT_PICK} y = Neg(p)"), feed))


def test_a_z_loss_reads_the_same_statistics():
    body = (
        f"w = Identity(x) {PICK} v = ReduceLogSumExp<keepdims = 0>(x, last) y = Sub(v, p) extra = Mul(v, v)"
    )
    assert_whole(fuse(graph(body, ", float[N] extra"), feeds()[0]))


def test_an_offset_of_ten_million_costs_no_precision():
    x, t = np.round(4 * normal(5, 7)) + np.float32(1e7), labels(7, 5)
    body = f"w = Identity(x) {PICK} v = ReduceLogSumExp<keepdims = 0>(x, last) y = Sub(v, p)"
    centred = x.astype(np.float64) - 1e7
    expected = np.log(np.exp(centred).sum(1)) - centred[range(5), t]
    for backend in BACKENDS:
        session = opfuse.InferenceSession(opfuse.optimize(graph(body)).model, backend=backend)
        np.testing.assert_allclose(session.run(None, {"x": x, "t": t})[0], expected, atol=2e-6)


def test_a_flat_index_over_two_axes():
    body = """w = LogSoftmax(x) flat = Reshape(w, last) a = Add(t, steps) i = Add(a, batches) y = Gather(flat, i)"""
    offsets = {"steps": [[0, 7, 14]], "batches": [[0], [21]]}
    original = model(
        f"(float[2, 3, 7] x, int64[2, 3] t) => (float[2, 3] y) {{ {body} }}", last=[-1], **offsets
    )
    assert_whole(fuse(original, {"x": normal(2, 3, 7), "t": labels(7, 2, 3) - 1}))


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    "shifted",
    [
        "h = Slice(x, first, last, second) w = LogSoftmax(h)",
        "h = LogSoftmax(x) w = Slice(h, first, last, second)",
    ],
)
def test_shifted_sequences(opset, shifted):
    body = f"""{shifted} u = Slice(t, second, end, second)
        c = Unsqueeze(u, last) k = GatherElements<axis = 2>(w, c) y = Squeeze(k, last)"""
    original = model(
        f"(float[B, S, 7] x, int64[B, S] t) => (float[B, ?] y) {{ {body} }}", opset, end=[2**62], **CONSTANTS
    )
    assert_whole(fuse(original, *({"x": normal(2, n, 7), "t": labels(7, 2, n)} for n in (4, 2))))


@pytest.mark.parametrize(("order", "is_loss"), [("a, b", True), ("b, a", False)])
def test_an_unrolled_loop_over_the_batch(order, is_loss):
    body = f"""x0 = Slice(x, first, second, first) x1 = Slice(x, second, two, first)
        a = ReduceLogSumExp(x0, last) b = ReduceLogSumExp(x1, last) lse = Concat<axis = 0>({order})
        c = Unsqueeze(t, last) k = GatherElements<axis = 2>(x, c) y = Sub(k, lse)"""
    original = graph(body, inputs="float[2, S, 7] x, int64[2, S] t", result="float[2, S, 1]")
    assert bool(fuse(original, {"x": normal(2, 3, 7), "t": labels(7, 2, 3)}).report.fused) == is_loss


def test_no_rows_in_opset_11():
    body = "w = LogSoftmax<axis = 2>(x) y = GatherElements<axis = 2>(w, t)"
    original = graph(body, opset=11, inputs="float[B, S, 7] x, int64[B, S, 1] t", result="float[B, S, 1]")
    assert_whole(fuse(original, {"x": normal(2, 0, 7), "t": labels(7, 2, 0, 1)}))


def test_a_shape_of_the_log_probabilities_does_not_need_them():
    body = """w = LogSoftmax(x) size = Shape<end = 1>(w) column = Concat<axis = 0>(size, second)
        c = Reshape(t, column) k = GatherElements<axis = 1>(w, c) y = Squeeze(k, last)"""
    assert_whole(fuse(graph(body), feeds()[0]))


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (graph(f"w = LogSoftmax(x) {PICK} y = Neg(p)", ", float[N, 7] w"), "needed in full"),
        (
            graph(f"w = LogSoftmax(x) {PICK} a = ReduceMin<keepdims = 0>(w, last) y = Add(p, a)"),
            "ReduceMin",
        ),
        (graph(f"w = LogSoftmax(x) {PICK} y = Neg(p)", inputs="float[N, 7] x, int64[M] t"), "same rows"),
        (graph(f"w = LogSoftmax(x) {PICK} y = Neg(p)", inputs="double[N, 7] x, int64[N] t"), "float64"),
        (
            graph(
                "w = LogSoftmax(x) y = GatherElements<axis = 2>(w, t)",
                opset=12,
                inputs="float[N, 3, 7] x, int64[N, 3, 1] t",
            ),
            "spans several axes",
        ),
    ],
)
def test_declines_with_a_reason(original, reason):
    assert reason in declined(original)


@pytest.mark.parametrize(
    "body",
    [
        f"w = LogSoftmax<axis = 0>(x) {PICK} y = Neg(p)",
        f"w = Identity(x) {PICK} v = ReduceLogSumExp(x, last) y = Sub(v, p)",
        f"w = Relu(x) {PICK} v = ReduceLogSumExp<keepdims = 0>(x, last) y = Sub(v, p)",
        f"w = Identity(x) {PICK} v = ReduceLogSumExp<keepdims = 0>(x, last) y = Add(v, p)",
        f"w = LogSoftmax(x) {PICKS[2].replace('(a, c)', '(c, a)')} y = Neg(p)",
        f"w = Identity(x) {PICK} e = Exp(x) s = ReduceSum<keepdims = 0>(e, last) l = Log(s) y = Sub(l, p)",
    ],
)
def test_lookalikes_stay(body):
    declined(graph(body, inputs="float[7, 7] x, int64[7] t", result="float[]"))
