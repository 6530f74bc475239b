import numpy as np
import onnx
import pytest

import opfuse
from opfuse.core.graph.facts import BFLOAT16, FLOAT16
from opfuse.core.io import blobs
from opfuse.models import sites
from support import BACKENDS, BF16, assert_close, declined, fuse, labels, model, normal, operators, run_stock

HEAD = "FusedLinearOnlineMaxSum"
TABLE = normal(11, 4)
WEIGHTS = {
    **{"w": TABLE.T.copy(), "table": TABLE, "bias": normal(11), "heat": np.float32(0.7)},
    **{"flat": [-1], "by_hidden": [-1, 4], "by_classes": [-1, 11], "first": [0], "second": [1]},
}
FEED = {"h": normal(2, 3, 4), "t": np.array([[0, -100, 10], [-1, 3, -11]])}


def head(body, inputs="", outputs="", labels_from="u = Identity(t)", **weights):
    text = f"""(float[B, S, 4] h, int64[B, S] t {inputs}) => (float[?] y {outputs}) {{ {body} {labels_from}
        rows = Reshape(x, by_classes) targets = Reshape(u, flat)
        y = SoftmaxCrossEntropyLoss<reduction = "none", ignore_index = -100>(rows, targets) }}"""
    used = text.replace("(", " ").replace(")", " ").replace(",", " ").split()
    return model(text, **{name: array for name, array in {**WEIGHTS, **weights}.items() if name in used})


def matrices(proto):
    return [tensor.name for tensor in proto.graph.initializer if len(tensor.dims) == 2]


@pytest.mark.parametrize(
    "body",
    [
        "x = MatMul(h, w)",
        "p = MatMul(h, w) x = Add(bias, p)",
        "tied = Transpose(table) x = MatMul(h, tied)",
        "r = Reshape(h, by_hidden) x = Gemm<transB = 1>(r, table, bias)",
        "r = Reshape(h, by_hidden) c = Transpose(r) x = Gemm<transA = 1, alpha = 0.5>(c, w, bias)",
        "p = MatMul(h, w) q = Add(p, bias) x = Div(q, heat)",
        "p = MatMul(h, w) q = Mul(heat, p) x = Add(q, bias)",
        "a = Transpose<perm = [1, 0, 2]>(h) p = MatMul(a, w) x = Transpose<perm = [1, 0, 2]>(p)",
    ],
)
def test_every_head(body):
    fused = fuse(head(body), FEED).model
    assert operators(fused)[HEAD] == 1
    assert not {"MatMul", "Gemm", "OnlineMaxSum"} & set(operators(fused))
    assert len(matrices(fused)) == 1


def test_logits_that_are_sliced_to_shift_the_labels():
    body = "p = MatMul(h, w) x = Slice(p, first, flat, second)"
    original = head(body, labels_from="u = Slice(t, second, end, second)", end=[2**62])
    assert operators(fuse(original, FEED).model)[HEAD] == 1


def test_a_z_loss_does_not_keep_the_logits():
    original = head("x = MatMul(h, w) z = ReduceLogSumExp(x, flat)", outputs=", float[B, S, 1] z")
    assert not {"MatMul", "ReduceLogSumExp"} & set(operators(fuse(original, FEED).model))


def test_rows_that_a_mask_selects():
    selection = "keep = Greater(t, first) where = NonZero(keep) at = Transpose(where)"
    original = head(f"p = MatMul(h, w) {selection} x = GatherND(p, at)", labels_from="u = GatherND(t, at)")
    assert operators(fuse(original, FEED).model)[HEAD] == 1


def test_labels_that_are_shaped_after_the_logits():
    body = "x = MatMul(h, w) size = Shape(x) grid = Slice(size, first, flat)"
    fused = fuse(head(body, outputs=", int64[3] size", labels_from="u = Reshape(t, grid)"), FEED).model
    assert "MatMul" not in operators(fused)


@pytest.mark.parametrize(("nudge", "kept"), [(0, ["table"]), (1e-6, ["table", "w/transposed"])])
def test_a_tied_weight_is_stored_once(nudge, kept):
    weight = TABLE.T.copy()
    weight[-1, -1] += nudge
    original = head("e = Gather(table, first) a = Add(h, e) x = MatMul(a, w)", w=weight)
    assert matrices(fuse(original, FEED).model) == kept


def test_a_weight_with_another_reader_is_not_stored_twice():
    original = head("x = MatMul(h, w) other = MatMul(h, w)", outputs=", float[B, S, 11] other")
    assert matrices(fuse(original, FEED).model) == ["w"]


def test_a_run_time_weight_is_not_transposed_in_every_run():
    original = head("x = MatMul(h, given)", inputs=", float[4, 11] given")
    fused = fuse(original, {**FEED, "given": normal(4, 11)}).model
    assert operators(fused)[HEAD] == 1
    assert HEAD not in operators(opfuse.optimize(fused, target="cpu").model)


@pytest.mark.parametrize("external", [False, True])
def test_a_large_weight_is_transposed_piece_by_piece(tmp_path, monkeypatch, external):
    monkeypatch.setattr(blobs, "CHUNK_BYTES", 1001)
    original = sites.head_and_loss(37, 601)
    weight = onnx.numpy_helper.to_array(original.graph.initializer[0])
    onnx.save(original, tmp_path / "in.onnx", save_as_external_data=external)
    opfuse.optimize(tmp_path / "in.onnx").save(tmp_path / "out.onnx")
    [stored] = [each for each in onnx.load(tmp_path / "out.onnx").graph.initializer if len(each.dims) == 2]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored), weight.T)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("label", [11, -12, 22, 2**40])
def test_a_label_out_of_range_stays_an_error(backend, label):
    session = opfuse.InferenceSession(opfuse.optimize(head("x = MatMul(h, w)")).model, backend=backend)
    with pytest.raises(Exception, match="label out of range"):
        session.run(None, {**FEED, "t": np.full((2, 3), label)})


@pytest.mark.parametrize("backend", BACKENDS)
def test_ignored_rows_and_no_rows(backend):
    original = sites.head_and_loss(4, 11)
    session = opfuse.InferenceSession(opfuse.optimize(original).model, backend=backend)
    hidden = normal(3, 4)
    hidden[1] = np.nan
    for targets in [1, -100, 2], [-100] * 3:
        feed = {"hidden": hidden, "labels": np.array(targets)}
        assert_close(session.run(None, feed)[0], run_stock(original, feed)[0])
    assert np.isnan(session.run(None, {"hidden": hidden[:0], "labels": labels(11, 0)})[0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "array_type"), [(FLOAT16, np.float16), (BFLOAT16, BF16)])
def test_sixteen_bits(backend, dtype, array_type):
    original = sites.head_and_loss(9, 30, dtype)
    feed = {"hidden": normal(5, 9, dtype=array_type), "labels": labels(30, 5)}
    logits = feed["hidden"].astype(float) @ onnx.numpy_helper.to_array(original.graph.initializer[0]).astype(
        float
    )
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(5), feed["labels"]])
    fused = opfuse.optimize(original, verify=False).model
    assert operators(fused)[HEAD] == 1
    np.testing.assert_allclose(
        opfuse.InferenceSession(fused, backend=backend).run(None, feed)[0], expected, 1e-5
    )


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (head("x = MatMul(h, w)", outputs=", float[B, S, 11] x"), "a graph output"),
        (head("x = MatMul(h, w) top = ArgMax(x)", outputs=", int64[1, S, 11] top"), "read by ArgMax"),
        (head("p = MatMul(h, w) x = Sigmoid(p)"), "pass through Sigmoid"),
        (head("p = MatMul(h, w) n = Cast<to = 10>(p) x = Cast<to = 1>(n)"), "pass through Cast"),
        (head("p = MatMul(h, w) x = Add(p, p)"), "pass through Add"),
        (head("p = MatMul(h, w) x = Div(heat, p)"), "pass through Div"),
        (head("x = MatMul(h, w)", w=normal(2, 4, 11)), "one matrix of weights"),
        (head("d = DequantizeLinear(w, heat) x = MatMul(h, d)", w=np.ones((4, 11), np.int8)), "quantised"),
    ],
)
def test_the_head_stays_with_a_reason(original, reason):
    report = opfuse.optimize(original, verify=False).report
    assert [fusion.rule for fusion in report.fused] == ["softmax-cross-entropy"]
    assert reason in " ".join(miss.reason for miss in report.declined if miss.rule == "lm-head")


def test_chips_take_only_sixteen_bit_heads_without_a_bias():
    def fused_for(original, target="Ascend910B3"):
        return HEAD in operators(opfuse.optimize(original, target=target, verify=False).model)

    biased = model(
        """(float16[N, 4] h, int64[N] t) => (float16 y) { x = Gemm(h, w, b) y = SoftmaxCrossEntropyLoss(x, t) }""",
        w=normal(4, 11, dtype=np.float16),
        b=normal(11, dtype=np.float16),
    )
    assert fused_for(sites.head_and_loss(4, 11, FLOAT16))
    assert fused_for(biased, "generic")
    assert not fused_for(biased)
    assert not fused_for(sites.head_and_loss(4, 11))
    assert not fused_for(sites.head_and_loss(65535, 2, FLOAT16))
    assert "has no" in declined(biased, target="Ascend310P3")
