"""RowStatistics, LinearRowStatistics and its gradient, against float64."""

import numpy as np
import pytest

import opfuse
from opfuse.custom_ops import _statistics as statistics
from opfuse.custom_ops._statistics.arithmetic import IN_NUMPY
from support import BACKENDS, labels, model, normal, run_node

OUTPUTS = [np.float32] * 6 + [np.int64]
CAP = {"scale": 1.5, "softcap": 4.0}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def capped(raw, scale=1.0, softcap=0.0):
    z = raw.astype(np.float64) * scale
    return softcap * np.tanh(z / softcap) if softcap else z


def exact(z, target, weights=None):
    weights = np.ones(z.shape[1]) if weights is None else weights.astype(np.float64)
    s = z - z.max(1, keepdims=True)
    weighted = np.where(s == -np.inf, 0, np.exp(s) * s).sum(1)
    picked, total = s[range(len(s)), target], np.full(len(s), weights.sum())
    return z.max(1), np.exp(s).sum(1), picked, weighted, s @ weights, total, z.argmax(1)


def whole(classes):
    return {"vocab_start_index": 0, "vocab_end_index": classes}


def of_logits(backend, form, logits, target, weights=None, **options):
    """`form` is "rows", or the number of tokens for a head whose bias is the only row of logits."""
    if form == "rows":
        return run_node(backend, "RowStatistics", [logits[None], target[:1], weights], OUTPUTS, **options)
    zeros = np.zeros((form, 1), np.float32), np.zeros((len(logits), 1), np.float32)
    inputs = [*zeros, target[:1].repeat(form), logits, weights]
    results = run_node(backend, "LinearRowStatistics", inputs, OUTPUTS, **whole(len(logits)), **options)
    return [each[-1:] for each in results]


each_form = pytest.mark.parametrize(
    ("backend", "form"), [("native", "rows"), ("native", 1), ("native", 9), ("python", "rows")]
)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("classes", [1, 7, 2049, 16400])
def test_stored_logits(dtype, classes):
    logits, target, weights = normal(3, classes, dtype=dtype), labels(classes, 3), np.abs(normal(classes))
    results = run_node("native", "RowStatistics", [logits, target - classes, weights], OUTPUTS, **CAP)
    for got, want in zip(results, exact(capped(logits, **CAP), target, weights), strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("sizes", [(0, 3, 5), (1, 9, 1200), (5, 0, 3), (1091, 3, 800)])
def test_a_head_on_any_number_of_threads(sizes):
    rows, depth, classes = sizes
    hidden, weight, bias = normal(rows, depth), normal(classes, depth, seed=1) / 4, normal(classes, seed=2)
    target, weights = labels(classes, rows).astype(np.int32), np.abs(normal(classes, seed=3))
    inputs = [hidden, weight, target + 10, bias, weights]
    options = {"vocab_start_index": 10, "vocab_end_index": 10 + classes, **CAP}
    one, three = (run_node("native", "LinearRowStatistics", inputs, OUTPUTS, n, **options) for n in (1, 3))
    np.testing.assert_array_equal(one, three)
    *floats, argmax = exact(capped(hidden.astype(float) @ weight.T + bias, **CAP), target, weights)
    np.testing.assert_allclose(one, [*floats, argmax + 10], rtol=3e-6, atol=3e-6)


@each_form
@pytest.mark.parametrize(("offset", "lead"), [(0, 0), (-100, 0), (1e4, 0), (0, 16.6), (1e4, 22)])
def test_the_accuracy_of_loss_and_entropy(backend, form, offset, lead):
    logits, target = normal(50257) + np.float32(offset), np.array([30000])
    logits[target] += lead
    results = [each.astype(float) for each in of_logits(backend, form, logits, target)]
    got, want = (
        (np.log(total) - picked, statistics.entropy(IN_NUMPY, total, weighted))
        for _, total, picked, weighted, *_ in (results, exact(capped(logits[None]), target))
    )
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-6)


@each_form
def test_masked_classes(backend, form):
    logits, target = normal(5000), np.array([2600])
    logits[:2500] = logits[4999] = -np.inf
    want = exact(capped(logits[None]), target)
    np.testing.assert_allclose(of_logits(backend, form, logits, target), want, rtol=2e-6)
    assert np.isnan(of_logits(backend, form, logits, target, entropy_skips_masked=0)[3])
    nothing = of_logits(backend, form, np.full(5000, -np.inf, np.float32), target)
    np.testing.assert_array_equal(np.ravel(nothing), [-np.inf, 0, -np.inf, 0, -np.inf, 5000, 0])


@each_form
@pytest.mark.parametrize(("nan", "argmax"), [([], 770), ([0], 0), ([768, 2048], 770)])
def test_ties_and_nan_go_as_in_onnx_runtime(backend, form, nan, argmax):
    logits = normal(17000)
    logits[[770, 771, 2050, 16999]], logits[nan] = 9, np.nan
    results = of_logits(backend, form, logits, np.array([1]))
    assert results[6] == argmax
    assert list(np.isnan(results[:5]).ravel()) == [bool(nan)] * 5


def test_shards_merge_even_if_one_is_masked():
    logits, target, weights = normal(6, 12), labels(8, 6) + 4, np.abs(normal(12))
    logits[0, :4], logits[1, [5, 9]] = -np.inf, 7
    starts = 0, 4, 8
    shards = [
        opfuse.ops.row_statistics(logits[:, i : i + 4], target, weights[i : i + 4], i, i + 4) for i in starts
    ]
    *values, argmaxes = map(np.stack, zip(*shards, strict=True))
    owned = np.stack([target // 4 * 4 == i for i in starts])
    merged = statistics.merged(IN_NUMPY, values, owned, statistics.ALL_STATISTICS)
    argmax = statistics.merged_argmax(IN_NUMPY, values[0], argmaxes)
    np.testing.assert_allclose(
        [*merged, argmax], exact(capped(logits), target, weights), rtol=2e-6, atol=1e-6
    )


def gradient_operands(rows, depth, classes, dtype=np.float32):
    hidden, weight = normal(rows, depth, dtype=dtype), (normal(classes, depth, seed=1) / 4).astype(dtype)
    bias, weights = normal(classes, seed=2, dtype=dtype), normal(classes, seed=3)
    z = capped(hidden.astype(float) @ weight.astype(float).T + bias.astype(float), **CAP)
    largest = z.max(1).astype(np.float32), z.argmax(1)
    return z, [hidden, weight, labels(classes, rows), *largest, *normal(5, rows, seed=4), bias, weights]


@pytest.mark.parametrize("sizes", [(0, 2, 3), (1, 5, 400), (775, 3, 2310)])
def test_the_gradient_kernel(sizes):
    z, inputs = gradient_operands(*sizes)
    hidden, weight, target, maximum, argmax, total, weighted, of_sum, predicted, largest, _, weights = inputs
    # Indices that are no class have no column.
    target[1::5], argmax[2::5], argmax[3::5] = -1, np.iinfo(np.int64).max, np.iinfo(np.int64).min
    s, classes = z - maximum[:, None], np.arange(sizes[2])
    of_z = np.exp(s) * (total[:, None] + weighted[:, None] * (1 + s)) + np.outer(of_sum, weights)
    of_z += (target[:, None] == classes) * predicted[:, None] + (argmax[:, None] == classes) * largest[
        :, None
    ]
    of_raw = of_z * CAP["scale"] * (1 - (z / CAP["softcap"]) ** 2)
    one, three = (
        run_node("native", "LinearRowStatisticsGrad", inputs, [np.float32] * 3, n, **whole(1 << 40), **CAP)
        for n in (1, 3)
    )
    for got, same, want in zip(one, three, (of_raw @ weight, of_raw.T @ hidden, of_raw.sum(0)), strict=True):
        np.testing.assert_array_equal(got, same)
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-6 * np.abs(want).max(initial=0))


NODES = {
    "LinearRowStatistics": "m, t, p, e, l, n, a = ai.opfuse.LinearRowStatistics"
    "<vocab_start_index=0, vocab_end_index=7>(x, w, y, b, c)",
    "RowStatistics": "z = Gemm<transB=1>(x, w, b) m, t, p, e, l, n, a = ai.opfuse.RowStatistics(z, y, c)",
}


def entropy_and_loss(node):
    """The sum of entropy, loss and maximum over the rows to keep."""
    return model(
        "(float[5, 3] x, float[7, 3] w, float[7] b, float[7] c, int64[5] y, bool[5] keep) => (float out) {"
        f"{node} log = Log(t) mean = Div(e, t) h = Sub(log, mean) nll = Sub(log, p) all = Sum(h, nll, m)"
        " kept = Where(keep, all, zero) out = ReduceSum<keepdims=0>(kept) }",
        zero=np.float32(0),
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op_type", NODES)
def test_gradients_with_masked_classes(backend, op_type):
    feed = {"x": normal(5, 3), "w": normal(7, 3), "b": normal(7), "c": normal(7), "y": labels(5, 5)}
    feed["b"][5:], feed["keep"] = -np.inf, np.arange(5) > 0
    x, w = feed["x"].astype(float), feed["w"].astype(float)
    z = (x @ w.T + feed["b"])[:, :5]
    log_p = z - np.logaddexp.reduce(z, 1, keepdims=True)
    p, of_z = np.exp(log_p), np.zeros((5, 7))
    of_z[:, :5] = (
        -p * (log_p - (p * log_p).sum(1, keepdims=True)) + p - np.eye(5)[feed["y"]] + np.eye(5)[z.argmax(1)]
    )
    of_z[0] = 0
    backward = opfuse.grad(entropy_and_loss(NODES[op_type]), "out", ["x", "w", "b"]).model
    results = opfuse.InferenceSession(backward, backend=backend).run(None, feed)
    for got, want in zip(results[1:], (of_z @ w, of_z.T @ x, of_z.sum(0)), strict=True):
        np.testing.assert_allclose(got, want, atol=3e-6)
    if op_type == "LinearRowStatistics":
        assert "Gemm" not in {node.op_type for node in backward.graph.node}


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_ignored_row_may_hold_nan(backend):
    _, inputs = gradient_operands(6, 3, 7)
    for coefficients in inputs[5:10]:
        coefficients[2] = 0
    run = ("LinearRowStatisticsGrad", inputs, [np.float32] * 3)
    want = run_node(backend, *run, **whole(7), **CAP)
    inputs[0][2] = inputs[3][2] = np.nan
    for got, same in zip(run_node(backend, *run, **whole(7), **CAP), want, strict=True):
        np.testing.assert_array_equal(got, same)


@pytest.mark.parametrize("op_type", NODES)
def test_the_class_weights_gradient_beside_an_ignored_nan(op_type):
    forward = model(
        "(float[5, 3] x, float[7, 3] w, float[7] b, float[7] c, int64[5] y, bool[5] keep) => (float[5] out) {"
        f"{NODES[op_type]} all = Sum(m, t, p, e, l, n) out = Where(keep, all, zero) }}",
        zero=np.float32(0),
    )
    feed = {"x": normal(5, 3), "w": normal(7, 3), "b": normal(7), "c": normal(7), "y": labels(7, 5)}
    feed["x"][0], feed["keep"] = np.nan, np.arange(5) > 0
    _, of_x, of_b, of_c = opfuse.InferenceSession(opfuse.grad(forward, "out", ["x", "b", "c"]).model).run(
        None, feed
    )
    z = feed["x"][1:] @ feed["w"].T + feed["b"]
    np.testing.assert_allclose(of_c, (z - z.max(1, keepdims=True) + 1).sum(0), atol=1e-5)
    assert not of_x[0].any()
    # Only the maximum of each kept row moves when all logits do.
    assert of_b.sum() == pytest.approx(4, abs=1e-5)


CALLS = {
    "RowStatistics": ([normal(4, 7), labels(7, 4), normal(7)], OUTPUTS),
    "LinearRowStatistics": ([normal(4, 3), normal(7, 3), labels(7, 4), normal(7), normal(7)], OUTPUTS),
    "LinearRowStatisticsGrad": (gradient_operands(4, 3, 7)[1], [np.float32] * 3),
}


@pytest.mark.parametrize("op_type", CALLS)
def test_the_library_refuses_each_short_operand(op_type):
    inputs, outputs = CALLS[op_type]
    for index, operand in enumerate(inputs):
        short = [*inputs[:index], operand[:-1], *inputs[index + 1 :]]
        with pytest.raises(Exception, match="has shape"):
            run_node("library", op_type, short, outputs, **whole(7))


@pytest.mark.parametrize("op_type", CALLS)
def test_the_library_refuses_narrow_class_weights(op_type):
    (*inputs, weights), outputs = CALLS[op_type]
    with pytest.raises(Exception, match="float16"):
        run_node("library", op_type, [*inputs, weights.astype(np.float16)], outputs, **whole(7))


@pytest.mark.parametrize("backend", ["library", "python"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0.0}, "scale must be finite"),
        ({"scale": np.nan}, "scale must be finite"),
        ({"softcap": -1.0}, "softcap must be 0, or positive"),
        ({"softcap": np.inf}, "softcap must be 0, or positive"),
        ({"scale": 1e30, "softcap": 1e-30}, "beyond float32's range"),
        ({}, "label 7 in row 0 is out of range"),
    ],
)
def test_bad_options_and_labels(backend, options, message):
    with pytest.raises(Exception, match=message):
        run_node(backend, "RowStatistics", [normal(1, 7), np.array([7])], OUTPUTS, **options)
