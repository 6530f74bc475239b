"""ONNX Runtime's own operators in standard nodes. Its kernels give the expected values."""

import numpy as np
import onnx
import pytest
from lowered import after, assert_valid_and_gives, run_plain

import opfuse
from opfuse.ascend.lowering import contrib
from support import model, normal, operators


def built(nodes, outputs, feed, opset=17):
    """`outputs` is like `float[?,?] y`. The batch, which is 2 wherever it is first, is left open."""
    proto = model(f"() => ({outputs}) {{ {nodes} }}", opset)
    for name, array in feed.items():
        shape = ["batch", *array.shape[1:]] if array.shape[:1] == (2,) and name != "past" else array.shape
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
    return proto


def check(nodes, outputs, feed, opset=17, tolerance=2e-5):
    original = built(nodes, outputs, feed, opset)
    result, notes = after(contrib.expand, original)
    assert notes == []
    assert [each.domain for each in result.opset_import] == [""]
    assert_valid_and_gives(result, feed, run_plain(original, feed), tolerance)
    return result


def floats(**shapes):
    return {name: normal(*shape, seed=list(name.encode())) for name, shape in shapes.items()}


def ints(*rows):
    return np.array(rows, np.int32)


Y = "float[?,?,?] y"
CACHE = ", float[?,?,?,?] keys, float[?,?,?,?] values"
ROWS = floats(x=(2, 3, 8), skip=(2, 3, 8), gamma=(8,), beta=(8,), bias=(8,))


@pytest.mark.parametrize(
    "node",
    [
        "com.microsoft.Gelu(x)",
        "com.microsoft.BiasGelu(x, bias)",
        "com.microsoft.FastGelu(x, bias)",
        "com.microsoft.QuickGelu(x)",
        "com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, skip)",
        "com.microsoft.FusedMatMul<transBatchA = 1, transA = 1, transBatchB = 1>(x, skip)",
        "com.microsoft.SkipLayerNormalization(x, skip, gamma, beta, bias)",
        "SimplifiedLayerNormalization<axis = 1, epsilon = 0.1>(x, gamma)",
    ],
)
def test_an_operator_of_one_result_keeps_it(node):
    check(f"y = {node}", Y, ROWS, 18)


def test_a_fused_gemm_keeps_its_activation():
    node = 'FusedGemm<transB = 1, beta = 2.0, activation = "LeakyRelu", activation_alpha = 0.3>(a, w, c)'
    check(f"y = com.microsoft.{node}", "float[?,?] y", floats(a=(3, 4), w=(5, 4), c=(5,)))


def test_norms_keep_their_further_outputs():
    nodes = """a, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias)
               y, mean, inverse = LayerNormalization<epsilon = 0.01>(a, gamma, beta)"""
    check(nodes, ", ".join(f"float[?,?,?] {name}" for name in ("y", "total", "mean", "inverse")), ROWS, 14)


def test_a_float16_norm_does_not_overflow():
    feed = {name: (300 * each if name == "x" else each).astype(np.float16) for name, each in ROWS.items()}
    check("y = com.microsoft.SkipLayerNormalization(x, skip, gamma)", "float16[?,?,?] y", feed, 16, 5e-3)


EMBEDDING = {
    "ids": ints([1, 4, 2], [0, 3, 3]),
    "types": ints([0, 1, 1], [1, 0, 0]),
    "mask": ints([1, 1, 0], [1, 1, 1]),
    **floats(words=(5, 8), places=(6, 8), kinds=(3, 8), gamma=(8,), beta=(8,), w=(8, 24), shift=(24,)),
}


@pytest.mark.parametrize(
    "operands",
    ["types, words, places, kinds, gamma, beta, mask", '"", words, places, "", gamma, beta, "", types'],
)
def test_an_embedding_keeps_its_mask_index(operands):
    nodes = f"y, index, total = com.microsoft.EmbedLayerNormalization(ids, {operands})"
    check(nodes, f"{Y}, int32[?] index, float[?,?,?] total", EMBEDDING)


@pytest.mark.parametrize("opset", [11, 17])
def test_an_encoder_with_no_declared_shapes_expands_and_then_fuses(opset):
    nodes = """e, index = com.microsoft.EmbedLayerNormalization(ids, types, words, places, kinds, gamma, beta, mask)
               a = com.microsoft.Attention<num_heads = 2>(e, w, shift, index)
               r = Relu(a)
               n = com.microsoft.SkipSimplifiedLayerNormalization(r, e, gamma)
               y = com.microsoft.Attention<num_heads = 2>(n, w, shift, mask)"""
    result = check(nodes, Y, EMBEDDING, opset, 1e-4)
    if opset == 17:
        fused = operators(opfuse.optimize(result).model)
        assert fused["Attention"] == 2
        assert fused["RmsNorm"] + fused["AddRmsNorm"] == 1


MASKS = {
    "lengths": ints(3, 5),
    "nothing seen": ints(0, 1),
    "left padding": ints([0, 0, 0, 1, 1], [0, 1, 1, 1, 1]),
    "flags for each query": np.random.default_rng(0).integers(0, 2, (2, 3, 5), np.int32),
}


@pytest.mark.parametrize(
    ("mask", "causal"),
    [("lengths", 1), ("nothing seen", 0), ("left padding", 1), ("flags for each query", 0)],
)
def test_masks_beside_a_past(mask, causal):
    feed = floats(
        x=(2, 3, 8), w=(8, 24), shift=(24,), past=(2, 2, 2, 2, 4), bias=(1, 2, 3, 5), old=(2, 2, 2, 4)
    )
    settings = f"<num_heads = 2, unidirectional = {causal}, mask_filter_value = -3.0, scale = 0.1>"
    nodes = f"""y, present = com.microsoft.Attention{settings}(x, w, shift, mask, past)
                z, keys, values = com.microsoft.MultiHeadAttention{settings}(x, x, y, shift, mask, bias, old, old)"""
    check(nodes, f"{Y}, float[?,?,?,?,?] present, float[?,?,?] z {CACHE}", {**feed, "mask": MASKS[mask]})


def test_attention_with_ends_and_starts_and_a_narrower_value():
    feed = {**floats(x=(3, 4, 8), w=(8, 20), shift=(20,)), "mask": ints(4, 3, 2, 0, 1, 1)}
    check(
        "y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 4]>(x, w, shift, mask)", Y, feed
    )


@pytest.mark.parametrize(("key", "queries", "causal"), [((2, 5, 8), 3, 1), ((2, 2, 5, 4), 1, 0)])
def test_cross_attention(key, queries, causal):
    node = f"MultiHeadAttention<num_heads = 2, unidirectional = {causal}>(q, k, v, shift)"
    check(f"y = com.microsoft.{node}", Y, floats(q=(2, queries, 8), k=key, v=key, shift=(24,)))


@pytest.mark.parametrize(
    ("shape", "settings", "positions", "interleaved"),
    [
        ((2, 3, 16), "", [[0, 1, 2], [5, 3, 4]], 0),
        ((2, 4, 3, 8), "", [2], 1),
        ((2, 3, 24), ", num_heads = 2, rotary_embedding_dim = 8", [1], 0),
    ],
)
def test_a_rotary_embedding_expands_and_then_fuses(shape, settings, positions, interleaved):
    feed = {**floats(x=shape, cos=(6, 4), sin=(6, 4)), "positions": np.array(positions, np.int64)}
    node = f"RotaryEmbedding<interleaved = {interleaved}{settings}>(x, positions, cos, sin)"
    result = check(f"y = com.microsoft.{node}", f"float[{','.join('?' * len(shape))}] y", feed)
    assert operators(opfuse.optimize(result).model)["RotaryPositionEmbedding"] == 1


@pytest.mark.parametrize(
    ("tokens", "room", "last"),
    [(3, 0, [2, 2]), (4, 0, [3, 1]), (3, 6, [2, 2]), (1, 4, [4, 2]), (1, 8, [4, 2]), (2, 3, [4])],
    ids=["prompt", "padded prompt", "prompt in a buffer", "step", "step in a buffer", "second prompt"],
)
def test_group_query_attention(tokens, room, last):
    batch = len(last)
    new, past = (batch, tokens, 32), (batch, 2, room, 16)
    feed = floats(q=(batch, tokens, 64), k=new, v=new, past_k=past, past_v=past, cos=(9, 8), sin=(9, 8))
    feed |= {"last": ints(*last), "total": np.array(max(last) + 1, np.int32)}
    settings = "do_rotary = 1, local_window_size = 3, softcap = 1.5"
    node = f"GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {settings}>"
    check(
        f"y, keys, values = com.microsoft.{node}(q, k, v, past_k, past_v, last, total, cos, sin)",
        Y + CACHE,
        feed,
    )


def test_a_subgraph_is_expanded():
    branch = "g () => (float[?,?,?] {0}) {{ {0} = com.microsoft.{1}(e) }}"
    nodes = f"""e = com.microsoft.FusedMatMul<transB = 1>(x, skip)
        y = If<then_branch = {branch.format("a", "Gelu")}, else_branch = {branch.format("b", "QuickGelu")}>(c)"""
    check(nodes, Y, {**ROWS, "c": np.array(True)})


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("y = com.microsoft.Attention<num_heads = 2, do_rotary = 1>(x, gamma, bias)", "`do_rotary`"),
        ("a, y = com.microsoft.SkipLayerNormalization(x, skip, gamma)", "output 1 is read"),
        ("y = com.microsoft.BiasSplitGelu(x, bias)", "no standard form"),
    ],
)
def test_what_has_no_form_stays_with_a_note(nodes, reason):
    original = built(nodes, Y, ROWS)
    result, [note] = after(contrib.expand, original)
    assert reason in note
    assert operators(result) == operators(original)
    assert result.opset_import == original.opset_import
