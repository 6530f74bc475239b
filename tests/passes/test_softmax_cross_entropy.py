import numpy as np
import pytest

import opfuse
from support import BACKENDS, TYPE_NAMES, declined, fuse, fused_nodes, labels, model, normal, operators


def loss_model(attributes="", extra=(), weighted=False, opset=18, dtype=np.float32, label_type=np.int64):
    rows, scores = ", ".join(["N", *extra]), TYPE_NAMES[dtype]
    return model(
        f"""({scores}[{", ".join(["N", "7", *extra])}] x, {TYPE_NAMES[label_type]}[{rows}] t)
            => ({scores}[{rows if "none" in attributes else ""}] y) {{
            y = SoftmaxCrossEntropyLoss{f"<{attributes}>" if attributes else ""}(x, t{", w" if weighted else ""})
        }}""".replace("[] y", " y"),
        opset,
        w=np.abs(normal(7)).astype(dtype),
    )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("ignore", [None, -100, 0])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("extra", "sizes", "opset"), [((), (), 12), (("H", "W"), (2, 3), 13), (("T",), (4,), 21)]
)
def test_every_form(reduction, ignore, weighted, extra, sizes, opset):
    attributes = f'reduction = "{reduction}"' + ("" if ignore is None else f", ignore_index = {ignore}")
    target = labels(7, 5, *sizes)
    target[1] = -1 if ignore is None else ignore
    feed = {"x": normal(5, 7, *sizes), "t": target}
    counts = operators(fuse(loss_model(attributes, extra, weighted, opset), feed).model)
    assert counts["OnlineMaxSum"] == counts["FusedCrossEntropyLossWithMaxSum"] == 1
    assert "SoftmaxCrossEntropyLoss" not in counts


def test_nan_in_an_ignored_row_and_all_rows_ignored():
    x = normal(3, 7)
    x[1] = np.nan
    feeds = {"x": x, "t": np.array([2, -100, 3])}, {"x": x, "t": np.full(3, -100)}
    assert fuse(loss_model("ignore_index = -100"), *feeds).report.fused


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_rows(opset, shape):
    fused = opfuse.optimize(loss_model('reduction = "none"', ["T"], opset=opset)).model
    feed = {"x": normal(shape[0], 7, shape[1]), "t": labels(7, *shape)}
    for backend in BACKENDS:
        assert opfuse.InferenceSession(fused, backend=backend).run(None, feed)[0].shape == shape


def test_float16_scores_and_int32_labels():
    original = loss_model("ignore_index = 4294967297", weighted=True, dtype=np.float16, label_type=np.int32)
    feed = {"x": normal(9, 7, dtype=np.float16), "t": np.arange(9, dtype=np.int32) % 7}
    assert fuse(original, feed, tolerance=5e-3).report.fused


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_label_out_of_range_stays_an_error(backend):
    session = opfuse.InferenceSession(
        opfuse.optimize(loss_model("ignore_index = -100")).model, backend=backend
    )
    with pytest.raises(Exception, match=r"(?i)out of range"):
        session.run(None, {"x": normal(2, 7), "t": np.array([0, 7])})


def test_reads_16_bit_logits_directly_and_undoes_a_transpose():
    original = model(
        """(float16[N, T, 7] h, int64[N, T] t) => (float y) {
            wide = Cast<to = 1>(h) x = Transpose<perm = [0, 2, 1]>(wide) y = SoftmaxCrossEntropyLoss(x, t) }"""
    )
    fused = fuse(original, {"h": normal(2, 3, 7, dtype=np.float16), "t": labels(7, 2, 3)}).model
    assert not {"Cast", "Transpose"} & set(operators(fused))


def test_a_narrowing_cast_is_kept():
    original = model(
        """(float[N, 7] h, int64[N] t) => (float y) {
            narrow = Cast<to = 16>(h) x = Cast<to = 1>(narrow) y = SoftmaxCrossEntropyLoss(x, t) }"""
    )
    assert fused_nodes(fuse(original, {"h": normal(4, 7), "t": labels(7, 4)}).model)[0].input[0] == "narrow"


def test_declines_when_log_probabilities_are_needed():
    graph = "(float[N, 7] x, int64[N] t) => (float y, float[N, 7] p) { y, p = SoftmaxCrossEntropyLoss(x, t) }"
    assert "needed in full" in declined(model(graph))


def test_declines_probabilities_as_labels():
    graph = "(float[N, 7] x, float[N, 7] t) => (float y) { y = SoftmaxCrossEntropyLoss(x, t) }"
    assert "not class indices" in declined(model(graph))
