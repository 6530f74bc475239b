"""Conversion to float16, held against the float32 original with every float16 result really rounded."""

import numpy as np
import onnx
import pytest

from opfuse import optimizer
from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.core.io.blobs import FileRange
from opfuse.errors import OpfuseError
from opfuse.precision import as_on_a_chip, errors, to_float16
from opfuse.runtime.runner import Runner
from support import labels, model, normal, operators, run_stock

LOWEST = np.finfo(np.float32).min
FLOAT16 = onnx.TensorProto.FLOAT16


def f32(number):
    return np.array(number, np.float32)


def outputs(proto, feed):
    return dict(zip([each.name for each in proto.graph.output], run_stock(proto, feed), strict=True))


def on_a_chip(proto, feed):
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    as_on_a_chip(copy)
    return outputs(copy, feed)


def converted(original, measured, *unseen, fuse=False, tolerance=3e-3):
    """The checked result, and the reason for each kept node by its first output."""
    loaded = io.load(original)
    optimizer.rewrite(loaded, skip=["elementwise"]) if fuse else infer(loaded)
    kept = to_float16(loaded, [measured])
    proto = io.serialize(loaded).to_proto()
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.graph.input, proto.graph.output) == (original.graph.input, original.graph.output)
    for feed in measured, *unseen:
        for each in errors(outputs(original, feed), on_a_chip(proto, feed)):
            assert each.error <= tolerance, each
    return proto, {each.node: each.reason for each in kept}


def test_layers_become_float16_with_casts_only_at_the_ends():
    original = model(
        """(float[N, 8] x) => (float[N, 8] y, float[N, 8] h) {
            same = Cast<to=1>(x) h = MatMul(same, w) two = Constant<value_float=2.0>() r = Relu(h)
            s = Shape(r) ones = ConstantOfShape<value=float[1] {1}>(s) t = Add(r, ones) y = Mul(t, two) }""",
        w=normal(8, 8),
    )
    proto, kept = converted(original, {"x": normal(3, 8)})
    assert not kept
    assert operators(proto)["Cast"] == 3
    assert [each.data_type for each in proto.graph.initializer] == [FLOAT16]


def overflowing(dtype):
    nodes = f"a = Cast<to={dtype}>(x) b = Mul(a, a) c = Sqrt(b) d = Tanh(c) e = Mul(c, d) y = Cast<to=1>(e)"
    return model(f"(float[4] x) => (float[4] y) {{ {nodes} }}")


def test_an_overflow_is_kept_in_float32_and_the_check_would_catch_it():
    original, blind = overflowing(1), overflowing(FLOAT16)
    feed = {"x": f32([1, 2, 300, 400])}
    # Without `as_on_a_chip`, ONNX Runtime gives finite numbers here.
    assert errors(outputs(original, feed), on_a_chip(blind, feed))[0].error == np.inf
    _, kept = converted(original, feed)
    assert list(kept)[:2] == ["b", "c"]
    assert "d" not in kept
    assert "too large" in kept["b"]


def test_every_feed_counts_and_there_is_headroom():
    loaded = io.load(overflowing(1))
    infer(loaded)
    with pytest.raises(OpfuseError, match="needs inputs"):
        to_float16(loaded, [])
    feeds = [{"x": f32([1, 2, 3, size])} for size in (4, 150, 4)]
    assert [each.node for each in to_float16(loaded, feeds)][:2] == ["b", "c"]


@pytest.mark.parametrize("opset", [11, 18])
def test_rounding_is_float16s_own(opset):
    exact = np.arange(2**15 - 1024, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    edges = f32([65519.9, 65520, 1e38, np.inf, np.nan])
    x = np.concatenate([exact, ties, np.nextafter(ties, f32(0)), np.nextafter(ties, f32(np.inf)), edges])
    x = np.concatenate([x, -x])
    proto = model("(float[N] x) => (float[N] y) { h = Cast<to=10>(x) n = Neg(h) y = Cast<to=1>(n) }", opset)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(on_a_chip(proto, {"x": x})["y"], -x.astype(np.float16))


def test_rounding_reaches_into_functions_and_subgraphs():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "my": 1]>
        main (float16[1] x, bool c) => (float16[1] y) {
            y = If(c) <then_branch = a () => (float16[1] p) { p = my.Root(x) },
                       else_branch = b () => (float16[1] q) { q = Neg(x) }> }
        <domain: "my", opset_import: ["": 18]> Root (x) => (y) { s = Mul(x, x) y = Sqrt(s) }""")
    assert on_a_chip(proto, {"x": np.float16([300]), "c": np.array(True)})["y"] == np.inf


def test_a_norm_survives_rows_that_were_not_measured():
    original = model(
        """(float[N, 32] x) => (float[N, 32] y) {
            r = Relu(x) m = ReduceMean<axes=[1]>(r) d = Sub(r, m) p = Mul(d, d) v = ReduceMean<axes=[1]>(p)
            e = Add(v, epsilon) s = Sqrt(e) n = Div(d, s) y = Tanh(n) }""",
        13,
        epsilon=f32(1e-12),
    )
    unseen = [{"x": normal(2, 32) * size} for size in (0, 1e-3, 1e3)]
    proto, kept = converted(original, {"x": normal(2, 32)}, *unseen)
    assert list(kept) == list("mdpvesn")
    assert operators(proto)["Cast"] == 4


def test_an_epsilon_guards_its_division():
    original = model(
        "(float[4] x) => (float[4] y) { a = Abs(x) g = Max(a, epsilon) y = Div(x, g) }", epsilon=f32(1e-9)
    )
    _, kept = converted(original, {"x": f32([1, 2, 3, 4])}, {"x": f32([0, 1, 2, 3])})
    assert "epsilon" in kept["y"]


def test_a_small_divisor_stays():
    original = model("(float[2] x) => (float[2] y) { e = Exp(x) y = Log(e) }")
    assert "divisor" in converted(original, {"x": f32([-30, 1])})[1]["y"]


def test_a_small_difference_of_large_numbers_stays():
    original = model("(float[2] x) => (float[2] y) { d = Sub(x, mean) y = Tanh(d) }", mean=f32(1000))
    assert list(converted(original, {"x": f32([999.9, 1000.2])})[1]) == ["d"]


def test_large_logits_stay():
    original = model("(float[2] x) => (float[2] y) { y = Softmax(x) }")
    assert "logits" in converted(original, {"x": f32([3000, 3000.9])})[1]["y"]


def test_bits_are_read_from_float32():
    loaded = io.load(model("(float[2] x) => (int32[2] y) { y = BitCast<to=6>(x) }", 26))
    infer(loaded)
    assert [each.op_type for each in to_float16(loaded, [{"x": f32([1, 2])}])] == ["BitCast"]


def test_positions_and_angles_keep_their_digits():
    original = model(
        """(int64[N, 1] p, float[N, 1] t) => (float[N, 4] y, float[N, 1] z) {
            f = Cast<to=1>(p) a = MatMul(f, w) c = Cos(a) b = Mul(t, w) s = Sin(b) y = Add(c, s)
            g = Cast<to=1>(p) z = Sub(g, start) }""",
        w=f32([[1, 0.7, 0.3, 0.1]]),
        start=f32(5000),
    )
    late = {"p": np.array([[5001], [5003]]), "t": f32([[999.3], [4001.7]])}
    _, kept = converted(original, {"p": np.array([[0], [1]]), "t": f32([[0.5], [1]])}, late)
    assert "angle" in kept["b"]
    assert "integers" in kept["z"]


def test_operands_that_the_schema_fixes_stay():
    original = model(
        '(float[1, 1, 3, 3] x) => (float[1, 1, 4, 4] y) { r = Relu(x) y = Resize(r, "", scales) }',
        scales=f32([1, 1, 1.3334, 1.3334]),
    )
    assert not converted(original, {"x": normal(1, 1, 3, 3)})[1]


def test_a_subgraph_stays_float32_and_reads_what_it_did():
    original = model(
        """(float[N, 40] x, bool c) => (float[N, 40] y) {
            h = MatMul(x, w)
            y = If(c) <then_branch = a () => (float[N, 40] p) { p = MatMul(h, w) },
                       else_branch = b () => (float[N, 40] q) { q = Neg(h) }> }""",
        w=normal(40, 40),
    )
    feeds = [{"x": normal(rows, 40), "c": np.array(rows == 2)} for rows in (0, 2, 3)]
    proto, kept = converted(original, *feeds)
    assert list(kept) == ["y"]
    assert "subgraphs" in kept["y"]
    assert [each.data_type for each in proto.graph.initializer] == [FLOAT16]


def test_a_tied_weight_streams_and_is_stored_once(tmp_path, monkeypatch):
    original = model(
        """(int64[3] ids) => (float[3, 500] y) {
            e = Gather(table, ids) large = Mul(e, gain) y = Gemm<transB=1>(large, table) }""",
        table=normal(500, 64),
        gain=f32(1000),
    )
    onnx.save(original, tmp_path / "in.onnx", save_as_external_data=True, size_threshold=0)
    loaded, feed = io.load(tmp_path / "in.onnx"), {"ids": labels(500, 3)}
    expected = Runner(str(tmp_path / "in.onnx"))(feed)
    infer(loaded)
    monkeypatch.setattr("opfuse.core.io.blobs.CHUNK_BYTES", 4096)
    lengths, read = [], FileRange.read
    monkeypatch.setattr(FileRange, "read", lambda *place: lengths.append(place[2]) or read(*place))
    assert [each.op_type for each in to_float16(loaded, [feed])] == ["Gemm"]
    serialized = io.serialize(loaded)
    assert serialized.size() < 0.52 * 4 * 500 * 64
    as_on_a_chip(serialized.skeleton)
    assert errors(expected, Runner.of(serialized)(feed))[0].error < 2e-3
    assert max(lengths) <= 8192


def attention(masking, opset=18, **weights):
    return model(
        f"""(float[2, 2, 4, 16] q, float[2, 2, 4, 16] k, float[2, 2, 4, 16] v, float[2, 1, 1, 4] padding)
            => (float[2, 2, 4, 16] y) {{
            t = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, t) {masking}
            p = Softmax<axis=3>(m) y = MatMul(p, v) }}""",
        opset,
        **weights,
    )


def attention_feed(padding):
    feed = {name: normal(2, 2, 4, 16, seed=seed) / 2 for seed, name in enumerate("qkv")}
    return {**feed, "padding": f32(padding).reshape(2, 1, 1, 4)}


SEEN = np.tril(np.ones((4, 4), bool))
MASKINGS = {
    "padding": "b = Mul(padding, low) m = Add(s, b)",
    "selected": "h = Cast<to=9>(padding) b = Where(h, low, zero) m = Add(s, b)",
    "positions": "h = Cast<to=9>(padding) c = Where(h, low, zero) b = Add(c, positions) m = Add(s, b)",
    "two masks": "h = Cast<to=9>(padding) b = Where(h, low, zero) c = Where(seen, s, low) m = Add(c, b)",
    "causal": "h = Cast<to=9>(padding) b = Where(h, low, zero) c = Add(s, triangle) m = Add(c, b)",
}


@pytest.mark.parametrize(
    ("masking", "low"),
    [*((name, LOWEST) for name in MASKINGS), ("selected", -np.inf), ("causal", -1e9), ("padding", -1e4)],
)
def test_masked_attention_becomes_float16_with_the_same_hidden_rows(masking, low):
    weights = {"low": f32(low), "zero": f32(0), "positions": normal(2, 4, 4), "seen": SEEN}
    weights["triangle"] = f32(np.where(SEEN, 0, -np.inf))
    original = attention(MASKINGS[masking], **{k: v for k, v in weights.items() if k in MASKINGS[masking]})
    unpadded, padded = attention_feed([0] * 8), attention_feed([1, 1, 0, 0, 1, 1, 1, 1])
    proto, _ = converted(original, unpadded, padded, fuse=True)
    assert optimizer.rewrite(io.load(proto), "Ascend910B3").after["ai.opfuse::Attention"] == 1


def test_a_mask_that_is_an_input_may_hold_the_lowest_float():
    padded = attention_feed(f32([1, 1, 0, 0, 1, 1, 1, 1]) * LOWEST)
    converted(attention("m = Add(s, padding)", 11), attention_feed([0] * 8), padded, fuse=True)


def test_a_mask_among_standard_nodes_stays_until_its_softmax():
    original = attention(MASKINGS["padding"], low=f32(LOWEST))
    _, kept = converted(original, attention_feed([0] * 8), attention_feed([1, 1, 0, 0, 1, 1, 1, 1]))
    assert list(kept) == ["b", "m", "p"]


def test_the_head_becomes_float16_and_its_loss_stays():
    original = model(
        """(float[8, 16] x, int64[8] t) => (float y) {
            z = Gemm<transB=1>(x, w) y = SoftmaxCrossEntropyLoss<ignore_index=-100>(z, t) }""",
        w=normal(256, 16),
    )
    proto, _ = converted(original, {"x": normal(8, 16), "t": labels(256, 8)}, fuse=True)
    assert "ai.opfuse::FusedLinearOnlineMaxSum" in optimizer.rewrite(io.load(proto), "Ascend910B3").after


@pytest.mark.parametrize(
    ("expected", "actual", "error", "ok"),
    [
        (f32([100, 0]), f32([100, 1]), 0.01, True),
        (f32([-1e6, 1e5, 0]), f32([-1e6, 1e5, 1e4]), 0.01, True),
        (f32([1, LOWEST]), f32([1.5, LOWEST]), 0.5, False),
        (f32([1, np.nan, -np.inf]), f32([1, np.nan, -np.inf]), 0, True),
        (f32([1, 2]), f32([1, np.nan]), np.inf, False),
        (f32([1, np.inf]), f32([1, -np.inf]), np.inf, False),
        (f32([0, 0]), f32([0, 0.5]), 0.5, False),
        (f32([]), f32([]), 0, True),
        (f32(2), f32(3), 0.5, False),
        (f32([1, 1]), f32([1]), np.inf, False),
        (f32([1]), None, np.inf, False),
        (np.arange(100), np.arange(100).clip(1), 0.01, True),
        (np.arange(4), np.arange(4).clip(1), 0.25, False),
        ([f32([1]), f32([2])], [f32([1]), f32([3])], 0.5, False),
    ],
)
def test_errors(expected, actual, error, ok):
    [found] = errors({"y": expected}, {"y": actual})
    assert (found.name, found.error, found.ok) == ("y", pytest.approx(error), ok)
