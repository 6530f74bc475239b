"""ONNX Runtime's three attention operators, with the results of its CPU kernels."""

import math
from collections.abc import Collection, Sequence

import ml_dtypes
import onnx_ir as ir

from opfuse.ascend.lowering.forms import NoFormError, Results, need_dtype, need_shape, need_size, operands
from opfuse.ascend.lowering.rotary import count_along, length_of, rotated
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import INT64

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def _require_only(node: ir.Node, input_count: int, attributes: Collection[str]) -> None:
    """These operators gain options with each release. One that is not known here must be off."""
    for index, value in enumerate(node.inputs[input_count:], input_count):
        if value is not None:
            raise NoFormError(f"its input {index} has no standard form here")
    for name, attribute in node.attributes.items():
        if name not in attributes and attribute.value not in (0, "NONE"):
            raise NoFormError(f"its attribute `{name}` has no standard form here")


def _parts(b: Builder, x: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
    if b.opset < 13:
        return b.node("", "Split", [x], {"axis": axis, "split": list(sizes)}, len(sizes)).outputs
    return b.node("", "Split", [x, b.constant(sizes)], {"axis": axis}, len(sizes)).outputs


def _by_heads(b: Builder, x: ir.Value, heads: int) -> ir.Value:
    """From [batch, tokens, hidden] to [batch, heads, tokens, head size]."""
    if len(need_shape(x)) != 3:
        raise NoFormError("its operands are packed")
    hidden = need_size(x, 2, "the hidden size")
    if heads < 1 or hidden % heads:
        raise NoFormError("the hidden size is no multiple of the number of heads")
    return b.Transpose(b.Reshape(x, b.constant([0, 0, heads, hidden // heads])), perm=_SWAP_HEADS_AND_TOKENS)


def _lowest(x: ir.Value) -> float:
    return float(ml_dtypes.finfo(need_dtype(x).numpy()).min)  # type: ignore[no-untyped-call]


def _scores(b: Builder, node: ir.Node, query: ir.Value, key: ir.Value) -> ir.Value:
    scale = node.attributes.get_float("scale") or need_size(query, 3, "the head size") ** -0.5
    # The scale goes first, since a 16-bit product might overflow without it.
    return b.MatMul(b.Mul(query, scale), b.Transpose(key, perm=[0, 1, 3, 2]))


def _weighted(b: Builder, scores: ir.Value, value: ir.Value, heads: int) -> ir.Value:
    mixed = b.Transpose(b.MatMul(b.Softmax(scores, axis=3), value), perm=_SWAP_HEADS_AND_TOKENS)
    return b.Reshape(mixed, b.constant([0, 0, heads * need_size(value, 3, "the head size")]))


def _padding(b: Builder, mask: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """Which keys may be seen, with four axes."""
    shape, batch = need_shape(mask), need_shape(query)[0]
    if len(shape) in (2, 3):
        return b.unsqueeze(b.Greater(mask, 0), [1, 2] if len(shape) == 2 else [1])
    places, bounds = count_along(b, key, 2), b.cast(mask, INT64)
    if shape == (batch,):
        return b.Less(places, b.unsqueeze(bounds, [1, 2, 3]))
    if shape == (2 * batch,):
        rows = b.Reshape(bounds, b.constant([2, -1, 1, 1, 1]))
        ends, starts = (b.Gather(rows, b.constant(index)) for index in range(2))
        return b.And(b.Less(places, ends), b.Not(b.Less(places, starts)))
    raise NoFormError("its mask is not proven to hold lengths, ends and starts, or a flag for each key")


def _is_ahead(b: Builder, query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value:
    """The keys that come after each query. The last query sees them all, however many there are."""
    rows = b.unsqueeze(count_along(b, query, 2), [1])
    own_places = rows if past is None else b.Add(rows, length_of(b, past, 2))
    is_ahead = b.Greater(count_along(b, key, 2), own_places)
    earlier = 0 if past is None else need_shape(past)[2]
    if need_shape(key)[2] == earlier + need_shape(query)[2]:
        return is_ahead
    return b.And(is_ahead, b.Less(rows, b.Sub(length_of(b, query, 2), 1)))


def _attend(
    b: Builder,
    node: ir.Node,
    heads: Sequence[ir.Value],
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: ir.Value | None,
) -> ir.Value:
    """Attention and MultiHeadAttention. `heads` holds the query, and the key and value with their past."""
    query, key, value = heads
    scores = _scores(b, node, query, key)
    if bias is not None:
        scores = b.Add(scores, bias)
    hidden = max(node.attributes.get_float("mask_filter_value", -10000.0), _lowest(query))
    penalty = b.like(0, query)
    if mask is not None:
        penalty = b.Where(_padding(b, mask, query, key), penalty, hidden)
    if is_causal := node.attributes.get_int("unidirectional"):
        penalty = b.Where(_is_ahead(b, query, key, past), b.like(_lowest(query), query), penalty)
    if mask is not None or is_causal:
        scores = b.Add(scores, penalty)
    return _weighted(b, scores, value, node.attributes.get_int("num_heads", 0))


def attention(b: Builder, node: ir.Node) -> Results:
    _require_only(node, 6, ("num_heads", "scale", "mask_filter_value", "qkv_hidden_sizes", "unidirectional"))
    x, weights = graphs.operand(node, 0), graphs.operand(node, 1)
    shift, mask, past, bias = operands(node, 6)[2:]
    sizes = (
        node.attributes.get_ints("qkv_hidden_sizes") or [need_size(weights, 1, "the hidden size") // 3] * 3
    )
    packed = b.MatMul(x, weights)
    if shift is not None:
        packed = b.Add(packed, shift)
    heads = node.attributes.get_int("num_heads", 0)
    query, key, value = (_by_heads(b, each, heads) for each in _parts(b, packed, sizes, 2))
    past_key = None
    if past is not None:
        past_key, past_value = (b.Gather(past, b.constant(index)) for index in range(2))
        key, value = b.Concat(past_key, key, axis=2), b.Concat(past_value, value, axis=2)
    present = b.Concat(b.unsqueeze(key, [0]), b.unsqueeze(value, [0]), axis=0)
    return [_attend(b, node, [query, key, value], mask, bias, past_key), present]


def multi_head_attention(b: Builder, node: ir.Node) -> Results:
    _require_only(node, 8, ("num_heads", "scale", "mask_filter_value", "unidirectional"))
    query, key, value, shift, mask, bias, past_key, past_value = operands(node, 8)
    if query is None or key is None or value is None:
        raise NoFormError("its operands are packed")
    heads = node.attributes.get_int("num_heads", 0)
    # A key and value that are already split into heads come from a cache, and have had their bias.
    is_cached = len(need_shape(key)) == 4
    if is_cached and (past_key or any(map(graphs.is_used, node.outputs[1:]))):
        raise NoFormError("its key comes from a cache, and it has a cache of its own too")
    if shift is not None:
        hidden = need_size(query, 2, "the hidden size")
        shifts = _parts(b, shift, [hidden, hidden, need_size(shift, 0, "the bias's size") - 2 * hidden], 0)
        query = b.Add(query, shifts[0])
        if not is_cached:
            key, value = b.Add(key, shifts[1]), b.Add(value, shifts[2])
    query = _by_heads(b, query, heads)
    if not is_cached:
        key, value = _by_heads(b, key, heads), _by_heads(b, value, heads)
    if past_key and past_value:
        key, value = b.Concat(past_key, key, axis=2), b.Concat(past_value, value, axis=2)
    return [_attend(b, node, [query, key, value], mask, bias, past_key), key, value]


def _cache(b: Builder, past: ir.Value | None, new: ir.Value, starts: ir.Value, places: ir.Value) -> ir.Value:
    """For each batch entry: the past up to its start, the new tokens, and then zeros."""
    if past is None:
        return new
    offsets = b.Sub(b.unsqueeze(places, [1]), starts)
    old_count, new_count = length_of(b, past, 2), length_of(b, new, 2)
    is_filled = b.Less(offsets, new_count)
    sources = b.Where(b.Less(offsets, 0), b.Add(offsets, starts), b.Add(offsets, old_count))
    _, heads, _, head_size = need_shape(new)
    sources = b.Expand(b.Where(is_filled, sources, 0), b.constant(dims.as_ints([heads, 1, head_size]) or []))
    return b.Where(is_filled, b.GatherElements(b.Concat(past, new, axis=2), sources, axis=2), 0)


def _repeated(b: Builder, x: ir.Value, key_heads: int, times: int) -> ir.Value:
    if times == 1:
        return x
    copies = b.Expand(b.unsqueeze(x, [2]), b.constant([times, 1, 1]))
    return b.Reshape(copies, b.constant([0, key_heads * times, -1, need_size(x, 3, "the head size")]))


def group_query_attention(b: Builder, node: ir.Node) -> Results:
    known = "num_heads", "kv_num_heads", "scale", "softcap", "do_rotary", "rotary_interleaved"
    _require_only(node, 9, (*known, "local_window_size", "smooth_softmax", "causal"))
    given = node.attributes
    if given.get_int("smooth_softmax") == 1 or not given.get_int("causal", 1):
        raise NoFormError("its softmax is smooth, or it is not causal")
    heads, key_heads = given.get_int("num_heads", 0), given.get_int("kv_num_heads", 0)
    if key_heads < 1 or heads % key_heads:
        raise NoFormError("the number of heads is no multiple of the key's")
    query, last, total = (graphs.operand(node, index) for index in (0, 5, 6))
    _, key, value, past_key, past_value, _, _, cos, sin = operands(node, 9)
    if key is None or value is None:
        size = need_size(query, 2, "the hidden size") // (heads + 2 * key_heads)
        query, key, value = _parts(b, query, [heads * size, key_heads * size, key_heads * size], 2)
    query, key, value = (
        _by_heads(b, query, heads),
        _by_heads(b, key, key_heads),
        _by_heads(b, value, key_heads),
    )

    # Each batch entry's new tokens end at its last position, except in a first prompt, which may be padded.
    count, total = length_of(b, query, 2), b.Reshape(b.cast(total, INT64), b.constant([]))
    lengths = b.Add(b.Reshape(b.cast(last, INT64), b.constant([-1, 1])), 1)
    starts = b.Where(b.Equal(count, total), b.constant(0), b.Sub(lengths, count))
    positions = b.Add(starts, count_along(b, query, 2))
    if given.get_int("do_rotary") and cos and sin:
        is_interleaved = bool(given.get_int("rotary_interleaved"))
        query, key = (rotated(b, each, cos, sin, positions, is_interleaved, 1) for each in (query, key))
    if past_key is not None:
        room = length_of(b, past_key, 2)
        total = b.Where(b.Less(total, room), room, total)
    places, starts = b.Range(b.constant(0), total, 1), b.unsqueeze(starts, [2, 3])
    key, value = _cache(b, past_key, key, starts, places), _cache(b, past_value, value, starts, places)

    scores = _scores(b, node, query, _repeated(b, key, key_heads, heads // key_heads))
    if (cap := given.get_float("softcap", 0.0)) > 0:
        scores = b.Mul(b.Tanh(b.Div(scores, cap)), cap)
    ends = b.unsqueeze(b.Add(positions, 1), [1, 3])
    lengths = b.unsqueeze(lengths, [2, 3])
    ends = b.Where(b.Less(ends, lengths), ends, lengths)
    places = count_along(b, key, 2)
    is_seen = b.Less(places, ends)
    if (window := given.get_int("local_window_size", -1)) >= 0:
        is_seen = b.And(is_seen, b.Not(b.Less(places, b.Sub(ends, window))))
    scores = b.Add(scores, b.Where(is_seen, b.like(0, query), -math.inf))
    return [_weighted(b, scores, _repeated(b, value, key_heads, heads // key_heads), heads), key, value]
