"""A model in another opset. The original's results in ONNX Runtime are the expected values."""

import numpy as np
import onnx
import pytest
from lowered import after, assert_valid_and_gives, run_plain

import opfuse
from opfuse.ascend.lowering import opsets
from opfuse.core import io
from opfuse.core.graph.facts import facts_of
from opfuse.core.inference import infer
from support import model, normal, operators

X = normal(2, 4, 5, 7)
FOUR = "(float[n,4,5,w] x) => (float[?,?,?,?] y)"
WEIGHTS = {
    "last": np.array([-1]),
    "none": np.array([], np.int64),
    "axes": np.array([3, -3]),
    "pads": np.array([1, 2, 0, 3]),
    "factors": np.float32([1.5, 2]),
    "growth": np.float32([1, 1, 1.5, 2.5]),
    "loss": np.float32([1, 1, 0.7, 0.4]),
    "sizes": np.array([9, 3]),
    "gamma": normal(7),
    "channels": normal(4),
    "theta": normal(2, 2, 3),
}

needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx is older")


def built(nodes, opset, signature=FOUR):
    weights = {name: each for name, each in WEIGHTS.items() if name in nodes}
    return model(f"{signature} {{ {nodes} }}", opset, **weights)


def check(original, opset, feed, expected=None, tolerance=1e-5):
    result, notes = after(opsets.convert, original, opset)
    assert (notes, result.opset_import[0].version) == ([], opset)
    result.ir_version = 8
    assert_valid_and_gives(result, feed, expected or run_plain(original, feed), tolerance)
    return result


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (18, "y = ReduceMean(x, axes)"),
        (18, "y = ReduceL2(x, none)"),
        (18, "y = ReduceSumSquare<noop_with_empty_axes = 1>(x)"),
        (20, "b = Less(x, gamma) r = ReduceMax(b, last) y = Cast<to = 1, saturate = 1>(r)"),
        (18, "a, b, y = Split<axis = 2, num_outputs = 3>(x)"),
        (18, "a, b, y = Split<axis = -1, num_outputs = 3>(x)"),
        (18, 'y = Pad<mode = "edge">(x, pads, "", axes)'),
        (19, 't = Transpose<perm = [0, 1, 3, 2]>(x) y = Pad<mode = "wrap">(t, pads, "", axes)'),
        (19, 'y = Resize<axes = [3, 2], mode = "linear">(x, "", factors)'),
        (19, 'y = Resize<axes = [3, 2]>(x, "", "", sizes)'),
        (20, 's = Shape(x) g = AffineGrid(theta, s) y = GridSample<mode = "cubic">(x, g)'),
        (
            22,
            "y = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, dilations = [1, 1]>(x)",
        ),
        (20, 'a = Gelu(x) b = Gelu<approximate = "tanh">(a) y = Mish(b)'),
        (24, "y = Swish<alpha = 0.5>(x)"),
        (21, "y = GroupNormalization<num_groups = 2>(x, channels, channels)"),
        (23, "y = RMSNormalization<axis = 2, epsilon = 0.1>(x, gamma)"),
        (17, "a, m, i = LayerNormalization(x, gamma, gamma) y = Sum(a, m, i)"),
        (23, "y = Attention<is_causal = 1, softcap = 2.0>(x, x, x)"),
    ],
)
def test_a_newer_node_keeps_its_result(opset, nodes):
    check(built(nodes, opset), 16, {"x": X})


@needs_opset_29
def test_a_gemm_of_higher_rank_keeps_its_result():
    weights, bias = normal(3, 7), normal(3)
    original = model(f"{FOUR} {{ y = Gemm<transB = 1, alpha = 2.0>(x, w, c) }}", 29, w=weights, c=bias)
    check(original, 17, {"x": X}, [2 * X @ weights.T + bias])


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "a = Clip<min = -0.5>(x) y = Slice<starts = [1], ends = [3], axes = [1]>(a)"),
        (7, "a = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(x) y, i = TopK<k = 2>(a)"),
        (7, "y = Upsample<scales = [1.0, 1.0, 1.5, 2.5]>(x)"),
        (9, 'y = Upsample<mode = "linear">(x, growth)'),
        (10, "y = Resize(x, growth)"),
        (10, "y = Resize(x, loss)"),
    ],
)
def test_an_older_node_keeps_its_result(opset, nodes):
    check(built(nodes, opset), 11, {"x": X})


def test_a_layer_norm_is_spelled_out_only_below_17_and_then_sums_in_float32():
    text = "(float16[n,7] x) => (float16[n,7] y) { y = LayerNormalization(x, g, g) }"
    original, feed = (
        model(text, 20, g=normal(7, dtype=np.float16)),
        {"x": 300 * normal(3, 7, dtype=np.float16)},
    )
    assert operators(check(original, 17, feed)) == {"LayerNormalization": 1}
    spelled = [node.op_type for node in check(original, 16, feed, tolerance=2e-3).graph.node]
    nine = ["ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"]
    assert [each for each in spelled if each != "Cast"] == nine


@pytest.mark.parametrize("taken", [True, False])
def test_subgraphs_are_lowered(taken):
    nodes = """g = Gelu(x)
        y = If<then_branch = a () => (float[?,?,?,?] p) { p = ReduceMax(g, last) },
               else_branch = b () => (float[?,?,?,?] q) { q = Mish(g) }>(c)"""
    original = built(nodes, 21, FOUR.replace(" x)", " x, bool c)"))
    check(original, 17, {"x": X, "c": np.array(taken)})


def test_names_facts_and_fused_nodes_are_kept():
    original = built(
        "m = Mul(x, gamma) a = Add(m, gamma) y = ReduceMean(a, last)", 20, FOUR.replace("w]", "7]")
    )
    original.graph.node[2].name = "pool"
    loaded = io.load(opfuse.optimize(original).model)
    loaded.functions.clear()
    infer(loaded)
    assert opsets.convert(loaded, 17) == []
    assert [(node.domain, node.op_type) for node in loaded.graph] == [
        ("ai.opfuse", "Scale"),
        ("", "ReduceMean"),
    ]
    assert loaded.graph[1].name == "pool"
    assert "last" not in loaded.graph.initializers
    assert str(facts_of(loaded.graph.outputs[0])) == "float32[n, 4, 5, 1]"


@pytest.mark.parametrize(
    ("nodes", "lowest", "reason"),
    [
        (
            "i = Cast<to = 6>(g) b = BitwiseNot(i) y = Cast<to = 1>(b)",
            18,
            "BitwiseNot 'b': opset 17 has no such",
        ),
        ("i = ArgMax(g) m = ReduceMax<keepdims = 1>(g, i1) y = Neg(m)", 18, "`axes` is not a constant"),
        ('y = Resize<mode = "linear", antialias = 1>(g, "", loss)', 18, "`antialias`"),
        ('i = ArgMax(g) u = Cast<to = 1>(i) y = ScatterElements<reduction = "max">(g, i, u)', 18, "`max`"),
        ("y = AveragePool<kernel_shape = [2, 2], dilations = [2, 1]>(g)", 19, "`dilations`"),
        ("b = Cast<to = 17>(g) y = Cast<to = 1>(b)", 19, "float8e4m3fn"),
        ("y = MaxPool<kernel_shape = [1, 1], strides = [3, 3], ceil_mode = 1>(g)", 22, "last window"),
    ],
)
def test_a_node_with_no_form_holds_the_model_at_the_lowest_opset_that_works(nodes, lowest, reason):
    original = built(f"g = Gelu(x) {nodes}", 22, FOUR.replace(" x)", " x, int64[1] i1)"))
    result, notes = after(opsets.convert, original, 17)
    assert result.opset_import[0].version == lowest
    assert reason in notes[0]
    assert f"at opset {lowest}, not 17" in notes[0]
    feed = {"x": X, "i1": np.array([1])}
    assert_valid_and_gives(result, feed, run_plain(original, feed))
    assert ("Gelu" in operators(result)) == (lowest >= 20)


@needs_opset_29
@pytest.mark.parametrize("scatter", ["ScatterElements", "ScatterND"])
def test_a_choice_of_a_later_opset_is_not_relabelled(scatter):
    nodes = f'i = ArgMax(x) u = Cast<to = 1>(i) y = {scatter}<reduction = "mean">(x, i, u)'
    result, [note] = after(opsets.convert, built(nodes, 29), 17)
    assert result.opset_import[0].version == 29
    assert "`mean`" in note
