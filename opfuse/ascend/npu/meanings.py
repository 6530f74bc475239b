"""What Huawei's parser plugins make of each `NPU*` node, in standard nodes that ONNX Runtime runs.

It shares no code with what writes those nodes, nor with the operators' bodies, so comparing them proves something.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import onnx

from opfuse.ascend.npu.reading import FLOAT, FLOAT16, Reading, replace_nodes

_BFLOAT16 = onnx.TensorProto.BFLOAT16
_MASK_TYPES = onnx.TensorProto.BOOL, onnx.TensorProto.INT8, onnx.TensorProto.UINT8
_END = 2**62


def _normalise(n: Reading, x: str, gamma: str) -> list[str]:
    """No attribute is read: epsilon is always 1e-6."""
    shape, row = n.op("Shape", x), n.op("Shape", gamma)
    split = n.op("Neg", n.op("Shape", row))
    n.expect_equal(n.op("Slice", shape, split, [_END]), row, "gamma must have the shape of x's last axes")
    leading = n.op("Slice", shape, [0], split)
    squares = n.op("Mul", x, x)
    as_rows = n.op("Concat", leading, n.op("ReduceProd", row), axis=0)
    mean = n.reduce_last("ReduceMean", n.op("Reshape", squares, as_rows))
    rstd = n.op("Reciprocal", n.op("Sqrt", n.op("Add", mean, 1e-6)))
    rstd = n.op("Reshape", rstd, n.op("Concat", leading, n.op("Div", row, row), axis=0))
    return [n.narrow(n.op("Mul", n.op("Mul", x, rstd), gamma)), rstd]


def _rms_norm(n: Reading) -> list[str]:
    n.require(n.dtypes[1] in (n.dtypes[0], FLOAT), "gamma must have x's dtype or be float32")
    return _normalise(n, n.wide(0), n.wide(1))


def _add_rms_norm(n: Reading) -> list[str]:
    n.require(len(set(n.dtypes)) == 1, "its inputs must have one dtype")
    first, second = n.wide(0), n.wide(1)
    n.expect_equal(n.op("Shape", first), n.op("Shape", second), "x1 and x2 must have one shape")
    total = n.op("Add", first, second)
    return [*_normalise(n, total, n.wide(2)), n.narrow(total)]


def _rotation(n: Reading) -> list[str]:
    mode = n.attribute("mode", int)
    n.require(mode in range(4), f"there is no mode {mode}")
    n.require(len(set(n.dtypes)) == 1, "its inputs must have one dtype")
    x, cos, sin = map(n.wide, range(3))
    width = n.size(x, -1)
    n.expect_equal(n.op("Shape", cos), n.op("Shape", sin), "cos and sin must have one shape")
    n.expect_equal(n.rank(cos), n.rank(x), "cos and sin must have x's rank")
    n.expect_equal(n.size(cos, -1), width, "cos and sin must have x's full width")
    if mode == 3:
        evens_then_odds = (n.op("Range", start, width, 2) for start in (0, 1))
        x = n.op("Gather", x, n.op("Concat", *evens_then_odds, axis=0), axis=-1)
    # The row is cut into runs of this length, and each two runs (a, b) become (-b, a).
    run = 1 if mode == 1 else n.op("Div", width, 4 if mode == 2 else 2)
    places = n.op("Range", 0, width, 1)
    is_second = n.op("Mod", n.op("Div", places, run), 2)
    sign = n.op("Sub", n.op("Mul", is_second, 2), 1)
    partners = n.op("Gather", x, n.op("Sub", places, n.op("Mul", sign, run)), axis=-1)
    turned = n.op("Mul", partners, n.op("Cast", sign, to=FLOAT))
    return [n.narrow(n.op("Add", n.op("Mul", x, cos), n.op("Mul", turned, sin)))]


def _geglu(n: Reading) -> list[str]:
    """No attribute is read: the last axis is halved, and the right half gets the tanh form."""
    x = n.wide(0)
    middle = n.op("Div", n.op("Gather", n.op("Shape", x), [-1]), 2)
    left, right = n.op("Slice", x, [0], middle, [-1]), n.op("Slice", x, middle, [_END], [-1])
    n.expect_equal(n.size(left, -1), n.size(right, -1), "the last axis must be even")
    cubic = n.op("Add", right, n.op("Mul", n.op("Pow", right, 3.0), 0.044715))
    tanh = n.op("Tanh", n.op("Mul", cubic, (2 / np.pi) ** 0.5))
    gelu = n.op("Mul", right, n.op("Add", n.op("Mul", tanh, 0.5), 0.5))
    return [n.narrow(n.op("Mul", left, gelu)), n.narrow(gelu)]


def _as_bnsd(n: Reading, index: int, layout: str, heads: int) -> str:
    x = n.wide(index)
    n.expect_equal(n.rank(x), 3 if layout == "BSH" else 4, f"an operand's rank does not suit {layout}")
    if layout == "BSH":
        x = n.op("Reshape", x, [0, 0, heads, -1])
    if layout in ("BSH", "BSND"):
        x = n.op("Transpose", x, perm=[0, 2, 1, 3])
    n.expect_equal(n.size(x, 1), heads, f"an operand does not have {heads} heads")
    return x


def _hidden(n: Reading, scores: str, mode: int) -> str:
    """True for the keys that a query does not see."""
    n.require(n.dtypes[4] in _MASK_TYPES, "atten_mask must be bool, int8 or uint8")
    mask = n.op("Cast", n.node.input[4], to=onnx.TensorProto.BOOL)
    shape = n.op("Shape", mask)
    sides = n.op("Slice", shape, [-2], [_END])
    n.expect_all(n.op("Equal", n.op("Slice", shape, [1], [-2]), 1), "atten_mask cannot differ between heads")
    queries, keys = n.size(scores, 2), n.size(scores, 3)
    rows = n.op("Reshape", n.op("Range", 0, queries, 1), [-1, 1])
    if mode >= 3:
        rows = n.op("Add", rows, n.op("Sub", keys, queries))
    ahead = n.op("Sub", n.op("Range", 0, keys, 1), rows)
    too_early = n.op("Less", ahead, -n.attribute("pre_tokens", int, 0))
    off_band = n.op("Or", too_early, n.op("Greater", ahead, n.attribute("next_tokens", int, 0)))
    if mode >= 2:
        side = n.op("Range", 0, 2048, 1)
        triangle = n.op("Greater", side, n.op("Reshape", side, [-1, 1]))
        n.expect_equal(sides, [2048, 2048], f"sparse_mode {mode} needs a mask of 2048 x 2048")
        n.expect_all(n.op("Equal", mask, triangle), "the mask must be true strictly above its diagonal")
        return off_band if mode == 4 else n.op("Greater", ahead, 0)
    n.expect_equal(sides, n.op("Gather", n.op("Shape", scores), [2, 3]), "atten_mask must end in [Sq, Skv]")
    mask = n.op("Reshape", mask, n.op("Concat", [-1, 1], sides, axis=0))
    return mask if mode == 1 else n.op("Or", mask, off_band)


def _masked_weights(n: Reading, scores: str, mode: int, zeroes_hidden_rows: bool) -> str:
    """With a pse_shift the scores are float32, whatever inner_precise says."""
    n.require(n.dtypes[3] == n.dtypes[0], "pse_shift must have the query's dtype")
    shift = n.wide(3)
    given, needed = (n.op("Slice", n.op("Shape", each), [1], [_END]) for each in (shift, scores))
    n.expect_equal(given, needed, "pse_shift must be [B or 1, N, Sq, Skv]")
    hidden = _hidden(n, scores, mode)
    masked = n.op("Where", hidden, float(np.finfo(np.float32).min), n.op("Add", scores, shift))
    n.expect_equal(n.op("Shape", masked), n.op("Shape", scores), "a bias or mask has another batch size")
    is_row_hidden = n.op("Greater", n.reduce_last("ReduceMin", n.op("Cast", hidden, to=FLOAT)), 0.0)
    # NaN stands for a result that Huawei calls unreliable.
    return n.op(
        "Where", is_row_hidden, 0.0 if zeroes_hidden_rows else np.nan, n.op("Softmax", masked, axis=3)
    )


def _attention(n: Reading) -> list[str]:
    heads, layout = n.attribute("num_heads", int), n.attribute("input_layout", str)
    key_heads = n.attribute("num_key_value_heads", int, 0) or heads
    mode, precision = n.attribute("sparse_mode", int, 0), n.attribute("inner_precise", int, 1)
    has_mask = len(n.dtypes) > 3
    n.require(len(n.dtypes) <= 5, "opfuse does not know the meaning of its inputs after atten_mask")
    n.require(set(n.dtypes[:3]) in ({FLOAT16}, {_BFLOAT16}), "it takes only float16 or bfloat16")
    n.require(layout in ("BSH", "BSND", "BNSD", "BNSD_BSND"), f"there is no layout {layout!r}")
    n.require(min(heads, key_heads) > 0 and heads % key_heads == 0, "its key heads must divide its heads")
    n.require(mode in range(5) and precision in range(4), "its sparse_mode or inner_precise does not exist")
    n.require(has_mask or mode == 0, f"sparse_mode {mode} needs a mask")

    q, k, v = (_as_bnsd(n, index, layout, count) for index, count in enumerate((heads, key_heads, key_heads)))
    n.expect_equal(n.op("Shape", k), n.op("Shape", v), "key and value must have one shape")
    n.expect_equal(n.size(q, 0), n.size(k, 0), "query and key must have one batch size")
    groups = [head // (heads // key_heads) for head in range(heads)]
    k, v = n.op("Gather", k, groups, axis=1), n.op("Gather", v, groups, axis=1)
    products = n.op("MatMul", q, n.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = n.op("Mul", products, n.attribute("scale_value", float, 1.0))
    weights = (
        _masked_weights(n, scores, mode, precision >= 2) if has_mask else n.op("Softmax", scores, axis=3)
    )
    out = n.op("MatMul", weights, v)
    if layout != "BNSD":
        out = n.op("Transpose", out, perm=[0, 2, 1, 3])
    if layout == "BSH":
        out = n.op("Reshape", out, [0, 0, -1])
    return [n.narrow(out)]


class _Plugin(NamedTuple):
    meaning: Callable[[Reading], list[str]]
    input_counts: Collection[int]
    opsets: Collection[int] = range(11, 19)


_PLUGINS = {
    "NPURmsNorm": _Plugin(_rms_norm, [2]),
    "NPUAddRmsNorm": _Plugin(_add_rms_norm, [3]),
    "NPURotaryPositionEmbedding": _Plugin(_rotation, [3]),
    "NPUGeglu": _Plugin(_geglu, [1]),
    "NPUPromptFlashAttention": _Plugin(_attention, [3, 5, 7, 9, 12], [*range(11, 17), 19]),
}


def _meaning(n: Reading) -> list[str]:
    node = n.node
    n.require(node.op_type in _PLUGINS, "opfuse knows no plugin of that name")
    plugin = _PLUGINS[node.op_type]
    n.require(n.opset in plugin.opsets, f"its plugin is not registered for opset {n.opset}")
    n.require(len(node.input) in plugin.input_counts, f"its plugin does not take {len(node.input)} inputs")
    n.require(all(node.input), "its plugin takes no input with an empty name")
    n.require(n.dtypes[0] in (FLOAT, FLOAT16, _BFLOAT16), "it takes only float32, float16 or bfloat16")
    results = plugin.meaning(n)
    n.require(len(node.output) == len(results) and all(node.output), f"it needs {len(results)} named outputs")
    return results


def runnable(model: onnx.ModelProto) -> None:
    """Replace each `NPU*` node with its meaning. Raises OpfuseError for a node that its plugin refuses.

    Shapes that the chip refuses make the run fail, at a node whose name says why.
    """
    replace_nodes(model, _meaning)
