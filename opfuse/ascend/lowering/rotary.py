"""ONNX Runtime's rotary position embedding."""

import onnx_ir as ir

from opfuse.ascend.lowering.forms import NoFormError, Results, need_dtype, need_shape, need_size
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs


def count_along(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    """0, 1, 2 and so on, for each place on an axis."""
    return b.Range(b.constant(0), length_of(b, x, axis), 1)


def length_of(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    return b.Gather(b.Shape(x), b.constant(axis))


def _lanes(b: Builder, x: ir.Value, start: int, stop: int, step: int = 1) -> ir.Value:
    return b.Slice(x, *(b.constant([each]) for each in (start, stop, 3, step)))


def _woven(b: Builder, even: ir.Value, odd: ir.Value, width: int) -> ir.Value:
    pairs = b.Concat(b.unsqueeze(even, [4]), b.unsqueeze(odd, [4]), axis=4)
    return b.Reshape(pairs, b.constant([0, 0, 0, width]))


def rotated(
    b: Builder,
    x: ir.Value,
    cos: ir.Value,
    sin: ir.Value,
    positions: ir.Value,
    is_interleaved: bool,
    heads_axis: int,
) -> ir.Value:
    """x has four axes, and `positions` two. The tables have an angle for each pair of lanes that turns."""
    half, head_size = need_size(cos, 1, "the tables' width"), need_size(x, 3, "the head size")
    width = 2 * half
    if width > head_size:
        raise NoFormError("the tables are wider than half a head")
    cos, sin = (
        b.unsqueeze(b.cast(b.Gather(each, positions), need_dtype(x)), [heads_axis]) for each in (cos, sin)
    )
    part = x if width == head_size else _lanes(b, x, 0, width)
    if is_interleaved:
        cos, sin = _woven(b, cos, cos, width), _woven(b, sin, sin, width)
        turned = _woven(b, b.Neg(_lanes(b, part, 1, width, 2)), _lanes(b, part, 0, width, 2), width)
    else:
        cos, sin = b.Concat(cos, cos, axis=3), b.Concat(sin, sin, axis=3)
        turned = b.Concat(b.Neg(_lanes(b, part, half, width)), _lanes(b, part, 0, half), axis=3)
    y = b.Add(b.Mul(part, cos), b.Mul(turned, sin))
    return y if width == head_size else b.Concat(y, _lanes(b, x, width, head_size), axis=3)


def rotary_embedding(b: Builder, node: ir.Node) -> Results:
    x, positions, cos, sin = (graphs.operand(node, index) for index in range(4))
    given = node.attributes
    if given.get_int("is_packed_batching") or given.get_float("scale", 1.0) != 1:
        raise NoFormError("it has packed batches or a scale")
    width = 2 * need_size(cos, 1, "the tables' width")
    if given.get_int("rotary_embedding_dim", 0) not in (0, width):
        raise NoFormError("the tables are wider than the lanes that turn")
    is_flat = len(need_shape(x)) == 3
    if len(need_shape(positions)) < 2:  # the first token's position
        positions = b.unsqueeze(b.Add(count_along(b, x, 1 if is_flat else 2), positions), [0])
    is_interleaved = bool(given.get_int("interleaved"))
    if not is_flat:
        return [rotated(b, x, cos, sin, positions, is_interleaved, heads_axis=1)]
    hidden = need_size(x, 2, "the hidden size")
    heads = given.get_int("num_heads") or hidden // max(width, 1)
    if not heads or hidden % heads:
        raise NoFormError("the hidden size is no multiple of the head size")
    x = b.Reshape(x, b.constant([0, 0, heads, hidden // heads]))
    y = rotated(b, x, cos, sin, positions, is_interleaved, heads_axis=2)
    return [b.Reshape(y, b.constant([0, 0, hidden]))]
