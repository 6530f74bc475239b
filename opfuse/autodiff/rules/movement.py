"""Operators that only move, copy or pick elements."""

import onnx_ir as ir

from opfuse.autodiff.site import NoGradientError, Site, gradient_of, wide_dtype
from opfuse.core.building.adjoints import add_in_rows, filled, sum_over, sum_to
from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import INT64, dtype_of, known_shape
from opfuse.core.inference.call import normal_axis
from opfuse.core.patterns import views


def _size(b: Builder, value: ir.Value, axis: int) -> ir.Value:
    return Ruler(b, value).sizes(known_shape(value)[axis : axis + 1])


def _positions(b: Builder, count: ir.Value) -> ir.Value:
    return b.Range(b.constant(0), b.Reshape(count, b.constant([])), b.constant(1))


def _zeros(b: Builder, s: Site, shape: dims.Shape) -> ir.Value:
    return b.Expand(s.number(0), Ruler(b, s.own, s.dy).sizes(shape))


@gradient_of("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(b: Builder, s: Site) -> ir.Value:
    return b.reshape_like(s.dy, s.own)


@gradient_of("Transpose")
def _transpose(b: Builder, s: Site) -> ir.Value:
    order = views.permutation(s.node)
    return b.Transpose(s.dy, perm=[order.index(axis) for axis in range(len(order))]) if order else s.dy


@gradient_of("Expand")
def _expand(b: Builder, s: Site) -> ir.Value:
    return sum_to(b, s.dy, s.own)


@gradient_of("Tile")
def _tile(b: Builder, s: Site) -> ir.Value:
    pairs = b.Concat(b.unsqueeze(s.input(1), [1]), b.unsqueeze(b.Shape(s.own), [1]), axis=1)
    shape = tuple(dim for size in known_shape(s.own) for dim in (dims.unknown(), size))
    return sum_over(b, b.reshape(s.dy, b.as_vector(pairs), shape), list(range(0, 2 * s.rank, 2)))


@gradient_of("Trilu")
def _trilu(b: Builder, s: Site) -> ir.Value:
    return b.replay(s.node, s.dy)


@gradient_of("CumSum")
def _cumulative_sum(b: Builder, s: Site) -> ir.Value:
    exclusive, reverse = s.call.attribute("exclusive", 0), s.call.attribute("reverse", 0)
    return b.CumSum(s.dy, s.input(1), exclusive=exclusive, reverse=1 - reverse)


@gradient_of("Concat")
def _concat(b: Builder, s: Site) -> ir.Value:
    axis, start = s.axis(0), b.constant([0])
    for index in range(s.index):
        start = b.Add(start, _size(b, graphs.operand(s.node, index), axis))
    return b.Slice(s.dy, start, b.Add(start, _size(b, s.own, axis)), b.constant([axis]))


@gradient_of("Split")
def _split(b: Builder, s: Site) -> ir.Value:
    parts = zip(s.node.outputs, s.douts, strict=True)
    return b.Concat(*(dy or filled(b, 0, y, wide_dtype(s.own)) for y, dy in parts), axis=s.axis(0))


@gradient_of("Slice")
def _slice(b: Builder, s: Site) -> ir.Value:
    if b.opset < 11:
        raise NoGradientError("its gradient needs opset 11 or newer")
    count = known_shape(s.input(1))[0]
    axes = s.ints(3) or (range(count) if isinstance(count, int) else None)
    if axes is None:
        raise NoGradientError("the number of axes that it cuts is unknown")
    result = s.dy
    for place, axis in enumerate(normal_axis(each, s.rank) for each in axes):
        start, end, step = (
            each and b.Gather(each, b.constant([place])) for each in map(s.optional, (1, 2, 4))
        )
        size, kept = _size(b, s.own, axis), _size(b, s.dy, axis)
        taken = b.Slice(_positions(b, size), start, end, b.constant([0], dtype_of(s.input(1))), step)
        # Each position reads its own gradient, or else the zeros that are appended.
        source = b.ScatterElements(b.Expand(kept, size), taken, _positions(b, kept))
        padded = b.Pad(result, b.constant([0] * s.rank + [each == axis for each in range(s.rank)]))
        result = b.Gather(padded, source, axis=axis)
    return result


@gradient_of("Pad")
def _pad(b: Builder, s: Site) -> ir.Value:
    if s.index or s.call.attribute("mode", "constant") != "constant":
        return _by_replay(b, s)
    if b.opset < 11:
        return b.Pad(s.dy, pads=[-each for each in s.call.attribute("pads")])
    return b.Pad(s.dy, b.Neg(s.input(1)), None, s.optional(3))


@gradient_of("Gather")
def _gather(b: Builder, s: Site) -> ir.Value:
    axis, shape = s.axis(0), known_shape(s.own)
    picked = range(axis, axis + len(known_shape(s.input(1))))
    order = [*picked, *(each for each in range(len(known_shape(s.dy))) if each not in picked)]
    amounts = b.Flatten(b.Transpose(s.dy, perm=order) if axis else s.dy, axis=len(picked))
    rows = b.Mod(b.as_vector(b.cast(s.input(1), INT64)), _size(b, s.own, axis))
    table = _zeros(b, s, (shape[axis], *shape[:axis], *shape[axis + 1 :]))
    sums = b.reshape_like(add_in_rows(b, b.Flatten(table, axis=1), rows, amounts), table)
    return b.Transpose(sums, perm=[*range(1, axis + 1), 0, *range(axis + 1, s.rank)]) if axis else sums


@gradient_of("GatherElements")
def _gather_elements(b: Builder, s: Site) -> ir.Value:
    axis, shape = s.axis(0), known_shape(s.own)
    may_repeat = known_shape(s.input(1))[axis] != 1
    if may_repeat and b.opset < 16:
        raise NoGradientError("its gradient needs opset 16 or newer")
    reduction = {"reduction": "add"} if may_repeat else {}
    return b.ScatterElements(_zeros(b, s, shape), s.input(1), s.dy, axis=axis, **reduction)


@gradient_of("GatherND")
def _by_replay(b: Builder, s: Site) -> ir.Value:
    """The node, run on its elements' positions, says where each result came from."""
    if s.index:
        raise NoGradientError("only its first input has a gradient rule")
    positions = b.reshape_like(_positions(b, b.Size(s.own)), s.own)
    attributes = {name: attribute.value for name, attribute in s.node.attributes.items()}
    others = [s.optional(each) if each != 2 else None for each in range(1, len(s.node.inputs))]
    sources = b.as_vector(b.node("", s.node.op_type, [positions, *others], attributes).outputs[0])
    zeros = b.Flatten(_zeros(b, s, known_shape(s.own)), axis=s.rank)
    return b.reshape_like(add_in_rows(b, zeros, sources, b.unsqueeze(b.as_vector(s.dy), [1])), s.own)
