"""The standard Attention node of opset 23 and later, with the results that ONNX Runtime gives it."""

import math

import ml_dtypes
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import BOOL, FLOAT32, UINT8, dtype_of, known_shape, shape_of
from opfuse.core.patterns import settings
from opfuse.core.rules import Declined, Replacement, decline_unless_float
from opfuse.custom_ops.attention import ATTENTION
from opfuse.custom_ops.attention.body import transposed
from opfuse.custom_ops.attention.settings import LAYOUTS, STANDARD, permutation, permuted

_PADS_MASKS_SINCE = 24


def _unsupported(node: ir.Node) -> Declined | None:
    if any(map(graphs.is_used, node.outputs[3:])):
        return Declined("the node also gives its scores, so they would have to stay")
    if graphs.optional_operand(node, 6) is not None:
        return Declined("Attention takes no key length for each batch entry")
    if any(node.attributes.get_int(f"{side}_window_size", -1) != -1 for side in ("left", "right")):
        return Declined("Attention has no sliding window", "pass the window as a mask")
    if node.attributes.get_float("softcap", 0.0) < 0 or node.attributes.get_float("scale", 1.0) <= 0:
        return Declined("runtimes differ on a negative cap and on a scale that is not positive")
    if node.attributes.get_int("softmax_precision") == ir.DataType.DOUBLE:
        return Declined("the softmax is in float64")
    for role, index in ("the query", 0), ("the key", 1), ("the value", 2), ("the past", 4), ("the past", 5):
        value = graphs.optional_operand(node, index)
        if value and (declined := decline_unless_float(value, role)):
            return declined
    return None


def _with_heads(b: Builder, x: ir.Value, heads: int) -> ir.Value | None:
    """x with four axes, if its heads and their size are constants."""
    shape = known_shape(x)
    if len(shape) == 4:
        return x if dims.static_size(shape[1::2]) else None
    if len(shape) != 3 or not isinstance(shape[2], int) or not shape[2] or heads < 1 or shape[2] % heads:
        return None
    return b.Reshape(x, b.constant([0, 0, heads, shape[2] // heads]))


def _bias_and_rows(b: Builder, mask: ir.Value, dtype: ir.DataType) -> tuple[ir.Value, ir.Value]:
    """What is added to the scores, and the rows that see a key. The lowest float hides one, as -inf does."""
    if dtype_of(mask) == BOOL:
        bias, visible = b.Where(mask, b.constant(0, FLOAT32), -math.inf), mask
    else:
        lowest = float(ml_dtypes.finfo(dtype.numpy()).min)  # type: ignore[no-untyped-call]
        bias, visible = mask, b.Not(b.LessOrEqual(b.cast(mask, FLOAT32), lowest))
    rank = len(known_shape(mask))
    rows = b.reduce("ReduceMax", b.cast(visible, UINT8), [rank - 1], keep=True)
    return b.cast(bias, dtype), b.unsqueeze(b.cast(rows, BOOL), range(4 - rank))


def _unfit_mask(node: ir.Node, mask: ir.Value, keys: dims.Dim, opset: int) -> Declined | None:
    shape = shape_of(mask)
    if not shape or len(shape) > 4 or dtype_of(mask) not in (BOOL, dtype_of(graphs.operand(node, 0))):
        return Declined("the mask's rank is unknown, or its dtype is neither bool nor that of the query")
    if node.attributes.get_int("is_causal"):
        return Declined("with both a mask and is_causal, Attention cannot tell which rows must be 0")
    if opset >= _PADS_MASKS_SINCE and shape[-1] != keys:
        return Declined("the mask is not proven to be as long as the keys", "fix the input sizes with --dim")
    return None


def _transposed_layout(transpose: ir.Node | None, is_before: bool) -> str | None:
    """The layout on the far side of a Transpose from or to the standard one, if the operator has it."""
    if transpose is None or not graphs.is_op(transpose, "Transpose"):
        return None
    order = settings.setting(transpose, "perm")
    for layout in LAYOUTS:
        if order == (permutation(layout, STANDARD) if is_before else permutation(STANDARD, layout)):
            return layout
    return None


def _source(x: ir.Value, layout: str) -> tuple[ir.Value, str]:
    """An operand before its Transpose, and its layout there."""
    transpose = x.producer() if layout == STANDARD else None
    earlier = _transposed_layout(transpose, is_before=True)
    return (graphs.operand(transpose, 0), earlier) if transpose and earlier else (x, layout)


def _target(y: ir.Value, layout: str) -> tuple[ir.Value, str]:
    """The result after its Transpose, and its layout there."""
    if layout != STANDARD or y.is_graph_output() or graphs.use_count(y) != 1:
        return y, layout
    reader = next(graphs.readers(y))
    later = _transposed_layout(reader, is_before=False)
    return (reader.outputs[0], later) if later and reader.graph is y.graph else (y, layout)


def take_over(b: Builder, node: ir.Node) -> Replacement | Declined:
    if declined := _unsupported(node):
        return declined
    given = node.attributes
    query = _with_heads(b, graphs.operand(node, 0), given.get_int("q_num_heads") or 0)
    key, value = (_with_heads(b, graphs.operand(node, i), given.get_int("kv_num_heads") or 0) for i in (1, 2))
    ranks = {len(known_shape(graphs.operand(node, index))) for index in range(3)}
    if query is None or key is None or value is None or len(ranks) != 1:
        return Declined("the number of heads or their size is not a constant")
    layout = cache_layout = STANDARD if ranks == {4} else "BSND"
    _, heads, queries, head_size = permuted(known_shape(query), layout, STANDARD)
    _, key_heads, new_keys, value_size = permuted(known_shape(value), layout, STANDARD)
    assert isinstance(head_size, int)
    mask, past_key, past_value = (graphs.optional_operand(node, index) for index in (3, 4, 5))

    if past_key or any(map(graphs.is_used, node.outputs[1:])):
        key, value = (transposed(b, each, layout, STANDARD) for each in (key, value))
        cache_layout = STANDARD
    if past_key and past_value:
        key, value = b.Concat(past_key, key, axis=2), b.Concat(past_value, value, axis=2)
    causal = "none"
    if given.get_int("is_causal"):
        if past_key and queries != new_keys:
            return Declined("the causal mask follows a past, and new keys and queries may differ in number")
        causal = "bottom_right" if past_key else "top_left"
    bias = rows = None
    dtype = dtype_of(query) or FLOAT32
    if mask:
        if declined := _unfit_mask(node, mask, known_shape(key)[cache_layout.index("S")], b.opset):
            return declined
        bias, rows = _bias_and_rows(b, mask, dtype)

    q, query_layout = _source(query, layout)
    k, key_layout = _source(key, cache_layout)
    v, value_layout = _source(value, cache_layout)
    result, output_layout = _target(node.outputs[0], layout)
    [y] = b.fused(
        ATTENTION,
        *(q, k, v, bias, rows),
        scale=given.get_float("scale") or head_size**-0.5,
        softcap=given.get_float("softcap", 0.0),
        mask_value=0.0 if rows else -math.inf,
        causal=causal,
        heads_per_key=dims.divide(heads, key_heads),
        query_layout=query_layout,
        key_layout=key_layout,
        value_layout=value_layout,
        output_layout=output_layout,
    )
    if rows:
        # A row that sees no key is 0. `nan_to_zero` would also hide a NaN in the other rows.
        y = b.Mul(y, b.cast(transposed(b, rows, STANDARD, output_layout), dtype))
    if ranks == {3}:
        y = b.Reshape(y, b.constant(dims.as_ints([0, 0, heads * value_size]) or []))
    pairs = zip([result, *node.outputs[1:]], (y, key, value), strict=False)
    return {old: new for old, new in pairs if graphs.is_used(old)} or {result: y}
