import numpy as np
import onnx
import pytest

import opfuse
from opfuse.ascend import npu
from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.core.operators.operator import DOMAIN, OPERATORS
from opfuse.hardware.chips import require_chip
from support import model, normal, operators, run_stock

A2, P310 = "Ascend910B3", "Ascend310P3"
HALF = np.float16
BSND = dict.fromkeys(("query_layout", "key_layout", "value_layout", "output_layout"), "BSND")


def fused(op_type, arrays, shapes=(), outputs=1, opset=16, **attributes):
    """One fused node of these arrays. `shapes` gives the first inputs named dimensions."""
    names = ["" if array is None else f"in{index}" for index, array in enumerate(arrays)]
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape)
        for index, (name, array) in enumerate(zip(names, arrays, strict=True))
        if name and (shape := shapes[index] if index < len(shapes) else array.shape)
    ]
    expected = OPERATORS[op_type](*arrays, **attributes)[:outputs]
    results = [
        onnx.helper.make_tensor_value_info(
            f"out{index}", onnx.helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
        )
        for index, array in enumerate(expected)
    ]
    node = onnx.helper.make_node(
        op_type, names, [each.name for each in results], "n", domain=DOMAIN, **attributes
    )
    imports = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid(DOMAIN, 1)]
    graph = onnx.helper.make_graph([node], "g", inputs, results)
    feed = {name: array for name, array in zip(names, arrays, strict=True) if name}
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=8), feed, expected


def built_in(proto, chip=A2, sizes=None, **options):
    loaded = io.load(proto)
    infer(loaded)
    sites = npu.prepare(loaded, require_chip(chip), sizes or {}, **options)
    written = io.serialize(loaded).to_proto()
    written.ClearField("functions")
    npu.rename(written)
    return written, sites


def run(written, feed):
    copy = onnx.ModelProto.FromString(written.SerializeToString())
    npu.runnable(copy)
    return run_stock(copy, feed)


def agrees(written, feed, expected):
    tolerance = 2e-3 if expected[0].dtype == HALF else 1e-5
    pairs = zip(run(written, feed), expected, strict=True)
    return all(
        got.shape == want.shape and np.allclose(got, want, tolerance, tolerance) for got, want in pairs
    )


def npu_node(written):
    [node] = [node for node in written.graph.node if node.op_type.startswith("NPU")]
    return node


def qkv(queries=3, keys=5, key_heads=4):
    shapes = (2, 4, queries, 16), (2, key_heads, keys, 16), (2, key_heads, keys, 16)
    return [normal(*shape, dtype=HALF, seed=seed) for seed, shape in enumerate(shapes)]


def visible():
    mask = normal(2, 1, 3, 5, seed=4) > 0
    mask[0, 0, 1] = False
    return mask


def padding(value):
    """It hides one row throughout, and the first key of another."""
    return np.where(visible(), 0, value).astype(HALF)


def small(dtype=np.float32, seed=0):
    """Small enough for epsilon to matter."""
    return (normal(2, 3, 16, seed=seed) * 1e-3).astype(dtype)


GAMMA = normal(16, seed=7)
ROTATED = [normal(2, 2, 3, 32), normal(1, 1, 3, 32, seed=1), normal(1, 1, 3, 32, seed=2)]
LOWEST = np.finfo(HALF).min
CALLS = {
    "plain": ("Attention", qkv(), {"scale": 0.25}),
    "bias": ("Attention", [*qkv(), normal(2, 1, 1, 5, dtype=HALF)], {"scale": 0.25, "output_layout": "BSND"}),
    "mask": ("Attention", [*qkv(key_heads=2), None, visible()], {"nan_to_zero": True, "heads_per_key": 2}),
    "causal": ("Attention", qkv(4, 4), {"causal": "top_left", **BSND}),
    "cached": ("Attention", qkv(), {"causal": "bottom_right", "opset": 11}),
    "lowest": ("Attention", [*qkv(), padding(LOWEST)], {"scale": 0.25, "nan_to_zero": True}),
    "lowest, causal": ("Attention", [*qkv(), padding(LOWEST)], {"nan_to_zero": True, "causal": "top_left"}),
    "infinite": ("Attention", [*qkv(), padding(-np.inf)], {"nan_to_zero": True}),
    "band": (
        "PromptFlashAttention",
        [*(x.reshape(2, -1, 64) for x in qkv()), None, np.zeros((3, 5), np.uint8)],
        {"num_heads": 4, "pre_tokens": 2**32, "next_tokens": 1},
    ),
    "norm": ("RmsNorm", [small(), GAMMA], {"outputs": 2, "opset": 18}),
    "two axes": ("RmsNorm", [small(HALF), normal(3, 16)], {"outputs": 2, "opset": 11}),
    "epsilon": ("RmsNorm", [small(), GAMMA], {"epsilon": 1e-5, "outputs": 2}),
    "tiny": ("RmsNorm", [small(HALF) / 300, GAMMA.astype(HALF) * 3000], {"epsilon": 1e-4}),
    "sum": ("AddRmsNorm", [small(), small(seed=1), GAMMA], {"outputs": 3}),
    "halves": ("RotaryPositionEmbedding", ROTATED, {}),
    "pairs": ("RotaryPositionEmbedding", ROTATED, {"mode": 1}),
    "right": ("GeGluV2", [normal(3, 8)], {"dim": 1}),
    "left": ("GeGluV2", [normal(3, 8)], {"activate_left": 1, "outputs": 2, "opset": 18}),
    "apart": ("GeGluV2", [normal(3, 4), normal(3, 4, seed=1)], {"activate_left": 1}),
}


def case(name, chip=A2):
    op_type, arrays, options = CALLS[name]
    proto, feed, expected = fused(op_type, arrays, **options)
    written, [site] = built_in(proto, chip)
    assert site.npu_type == npu_node(written).op_type
    return written, feed, expected


@pytest.mark.parametrize("name", CALLS)
def test_a_node_means_to_the_plugin_what_it_meant(name):
    assert agrees(*case(name))


def test_halves_that_were_just_joined_are_not_split_again():
    assert operators(case("apart")[0]) == {"Concat": 1, "NPUGeglu": 1}


@pytest.mark.parametrize(
    ("chip", "outputs", "epsilon", "npu_type"),
    [(P310, 1, 1e-6, "NPUAddRmsNorm"), (P310, 2, 1e-6, "NPURmsNorm"), (A2, 3, 1e-5, "NPURmsNorm")],
)
def test_the_sum_is_apart_where_the_plugin_would_be_wrong(chip, outputs, epsilon, npu_type):
    proto, feed, expected = fused(*CALLS["sum"][:2], outputs=outputs, epsilon=epsilon)
    written, _ = built_in(proto, chip)
    assert npu_node(written).op_type == npu_type
    assert agrees(written, feed, expected)


@pytest.mark.parametrize(
    ("op_type", "arrays", "attributes", "chip", "reason"),
    [
        ("RmsNorm", [small(), GAMMA], {"epsilon": 1e-12}, A2, "could overflow"),
        ("RmsNorm", [small(), GAMMA], {}, "Ascend310B1", "has no RmsNorm"),
        ("GeGluV2", [normal(4, 8)], {"approximate": 0}, A2, "only the tanh form"),
        ("GeGluV2", [normal(4, 8)], {"dim": 0}, A2, "only the last axis"),
        ("SwiGlu", [normal(4, 8)], {}, A2, "no parser plugin"),
        ("Attention", qkv(16, 16), {"causal": "top_left"}, P310, "which a 310P refuses"),
        ("Attention", [x.astype(np.float32) for x in qkv()], {}, A2, "for float32"),
    ],
)
def test_a_site_stays_standard_and_says_why(op_type, arrays, attributes, chip, reason):
    proto, feed, expected = fused(op_type, arrays, **attributes)
    written, [site] = built_in(proto, chip)
    assert (site.node, site.operator, site.npu_type) == ("n", op_type, None)
    assert reason in site.reason
    onnx.checker.check_model(written)
    assert agrees(written, feed, expected)


def test_a_mask_and_zeros_follow_the_sizes_of_a_run():
    arrays = [*qkv(), None, visible()[0, 0]]
    shapes = [("B", 4, "Q", 16), ("B", 4, "K", 16), ("B", 4, "K", 16), None, ("Q", "K")]
    proto, feed, expected = fused("Attention", arrays, shapes, nan_to_zero=True)
    written, [site] = built_in(proto, A2, dict.fromkeys("BQK", (1, 8)))
    assert site.npu_type == npu.ATTENTION
    assert agrees(written, feed, expected)


def test_fused_onnx_has_a_plugin_where_huawei_has_none(tmp_path):
    original = model("""(float[2, 8] x, float[4] s, float[4] t) => (float[2, 4] y) {
        gated = ai.opfuse.SwiGlu(x)
        y = ai.opfuse.Scale(gated, s, t) }""")
    opfuse.export_atc(original, tmp_path, A2)
    folder = tmp_path / "whole_model"
    written = onnx.load(folder / "fused.onnx")
    assert operators(written) == {"SwiGlu": 1, "Scale": 1}
    for name in operators(written):
        key = f"ai.onnx::{written.opset_import[0].version}::{name}"
        assert key in (folder / f"{name.lower()}_plugin.cc").read_text()


def test_attention_can_be_left_out():
    written, [site] = built_in(fused("Attention", qkv())[0], with_attention=False)
    assert "opset 16" in site.reason
    assert npu.ATTENTION not in operators(written)


@pytest.mark.parametrize(
    ("chip", "causal", "sizes", "reason"),
    [
        (P310, "none", {"B": (1, 128), "S": (1, 512)}, ""),
        (P310, "none", {"B": (1, 129), "S": 4}, "at B=129, S=4, a limit may not hold"),
        (P310, "none", {"B": {4, 256, 8}, "S": {4, 16}}, "at B=256"),
        (A2, "none", {"S": (1, 512)}, "without an upper bound on B"),
        (A2, "none", {"B": 2, "S": (0, 512)}, "may be empty"),
        (A2, "top_left", {"B": 2, "S": (1, 2896)}, ""),
        (A2, "top_left", {"B": 2, "S": (1, 2897)}, "over 64 MiB"),
    ],
)
def test_limits_hold_at_every_size(chip, causal, sizes, reason):
    proto, _, _ = fused("Attention", qkv(4, 4), [("B", 4, "S", 16)] * 3, causal=causal)
    written, [site] = built_in(proto, chip, sizes)
    assert reason in site.reason
    assert site.npu_type == (None if reason else npu.ATTENTION)
    assert operators(written)[npu.ATTENTION] == (not reason)


@pytest.mark.parametrize("hidden", [LOWEST, -np.inf])
def test_an_sdpa_export_keeps_its_result_where_a_whole_row_is_hidden(hidden):
    original = model("""(float16[2, 4, 3, 16] q, float16[2, 4, 5, 16] k, float16[2, 4, 5, 16] v,
        float16[2, 1, 3, 5] bias)
        => (float16[2, 4, 3, 16] y) <float16 zero = {0}> {
        turned = Transpose<perm = [0, 1, 3, 2]>(k)
        products = MatMul(q, turned)
        scores = Add(products, bias)
        weights = Softmax<axis = -1>(scores)
        is_nan = IsNaN(weights)
        cleared = Where(is_nan, zero, weights)
        y = MatMul(cleared, v) }""")
    original.opset_import[0].version = 16
    feed = dict(zip(("q", "k", "v", "bias"), [*qkv(), padding(hidden)], strict=True))
    written, [site] = built_in(opfuse.optimize(original, target=A2, verify=False).model)
    assert site.npu_type == npu.ATTENTION
    expected = run_stock(original, feed)
    assert expected[0][0, :, 1].any() == (hidden == LOWEST)
    assert agrees(written, feed, expected)


def test_nodes_in_subgraphs_and_in_a_row():
    proto = model("""(bool c, float[2, 3, 16] x, float[16] g) => (float[2, 3, 16] y) {
        y = If(c) <then_branch = t () => (float[2, 3, 16] b) {
                       a = ai.opfuse.RmsNorm(x, g)
                       b = ai.opfuse.RmsNorm(a, g) },
                   else_branch = e () => (float[2, 3, 16] d) { d = Identity(x) }> }""")
    written, sites = built_in(proto)
    assert [site.npu_type for site in sites] == ["NPURmsNorm"] * 2
    for branch in written.graph.node[0].attribute:
        branch.g.ClearField("value_info")
    norm = OPERATORS["RmsNorm"]
    expected = norm(norm(small(), GAMMA)[0], GAMMA)[:1]
    assert agrees(written, {"c": np.array(True), "x": small(), "g": GAMMA}, expected)


def attributes(**changes):
    """None takes one away."""

    def change(written, node):
        kept = [each for each in node.attribute if each.name not in changes]
        node.ClearField("attribute")
        node.attribute.extend(kept)
        node.attribute.extend(onnx.helper.make_attribute(k, v) for k, v in changes.items() if v is not None)

    return change


def passed_through(index, op_type, **given):
    def change(written, node):
        place = list(written.graph.node).index(node)
        source, node.input[index] = node.input[index], "changed"
        written.graph.node.insert(place, onnx.helper.make_node(op_type, [source], ["changed"], **given))

    return change


def both(first, second):
    return lambda written, node: (first(written, node), second(written, node))


def reads(index, name):
    return lambda _, node: node.input.__setitem__(index, name)


@pytest.mark.parametrize(
    ("name", "trap"),
    [
        ("plain", attributes(scale_value=None)),
        ("plain", attributes(scale_value="0.25")),
        ("bias", attributes(sparse_mode=0, pre_tokens=None)),
        ("bias", attributes(sparse_mode=0, next_tokens=None)),
        ("bias", attributes(sparse_mode=0, next_tokens=2**32)),
        ("mask", passed_through(4, "Not")),
        ("mask", attributes(inner_precise=None)),
        ("cached", attributes(sparse_mode=2)),
        ("epsilon", both(reads(0, "in0"), attributes(epsilon=1e-5))),
        ("left", both(reads(0, "in0"), attributes(activate_left=1))),
        ("pairs", attributes(mode=0)),
    ],
)
def test_a_trap_changes_the_result(name, trap):
    written, feed, expected = case(name)
    trap(written, npu_node(written))
    assert not agrees(written, feed, expected)


def test_attributes_that_a_plugin_ignores_change_nothing():
    for name in "norm", "right":
        written, feed, expected = case(name)
        attributes(epsilon=0.5, dim=0, approximate=0, activate_left=1)(written, npu_node(written))
        assert agrees(written, feed, expected)


@pytest.mark.parametrize(
    ("name", "trap", "reason"),
    [
        ("bias", lambda _, node: node.input.pop(), "does not take 4 inputs"),
        ("mask", reads(3, ""), "empty name"),
        ("plain", lambda written, _: setattr(written.opset_import[0], "version", 17), "opset 17"),
        ("plain", attributes(num_heads=4.0), "int attribute num_heads"),
        ("plain", attributes(input_layout=None), "attribute input_layout"),
        ("plain", attributes(sparse_mode=2), "needs a mask"),
        ("plain", passed_through(0, "Cast", to=1), "only float16 or bfloat16"),
        ("halves", attributes(mode=None), "attribute mode"),
        ("right", lambda _, node: node.output.pop(), "2 named outputs"),
        ("right", lambda _, node: setattr(node, "op_type", "NPUGeGlu"), "no plugin of that name"),
        ("bias", reads(3, "in3"), "pse_shift must be"),
        ("mask", attributes(sparse_mode=2), "2048|Incompatible dimensions"),
        ("mask", attributes(num_key_value_heads=None), "does not have 4 heads"),
        ("cached", passed_through(4, "Not"), "strictly above"),
    ],
)
def test_a_trap_is_refused(name, trap, reason):
    written, feed, _ = case(name)
    trap(written, npu_node(written))
    with pytest.raises(Exception, match=reason):
        run(written, feed)
