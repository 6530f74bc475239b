"""Masks whose contents are proven: one number everywhere, or one on each side of a diagonal."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import BOOL, INT64, dtype_of, facts_of, known_shape, shape_of
from opfuse.core.inference.constants import constant_of
from opfuse.core.patterns import views
from opfuse.passes.support.attention.frames import padded

_MOST_DEPTH = 12
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{"Equal": operator.eq, "Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or},
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Where": np.where},
    **dict.fromkeys(("Cast", "CastLike", "Expand", "Identity"), lambda x: x),
}


class Triangle(NamedTuple):
    """Element [..., i, j] is `sides[0]` where j - i <= `offset`, and `sides[1]` elsewhere."""

    sides: np.typing.NDArray[Any]
    # None if the sides are equal.
    offset: Dim | None = None


def _integer(value: ir.Value | None) -> Dim | None:
    elements = None if value is None else facts_of(value).elements
    if value is None or elements is None or elements.size != 1 or dtype_of(value) != INT64:
        return None
    number: Dim = elements.item()
    return number


def _first_position(value: ir.Value, axis: int, lengths: Shape) -> Dim | None:
    """The first number of a value that counts up along this one of the last two axes, and has no other."""
    shape = (1, 1, *(shape_of(value) or ()))
    if dtype_of(value) != INT64 or shape[axis] != lengths[axis] or dims.product(shape) != lengths[axis]:
        return None
    start: Dim = 0
    for _ in range(_MOST_DEPTH):
        value = views.origin(value, views.reshaped)
        if node := graphs.producer(value, "Range"):
            first = _integer(node.inputs[0])
            return start + first if first is not None and _integer(node.inputs[2]) == 1 else None
        if (node := graphs.producer(value, "Add")) is None or (shift := _integer(node.inputs[1])) is None:
            break
        start, value = start + shift, graphs.operand(node, 0)
    return None


def _compared_positions(node: ir.Node, lengths: Shape) -> Triangle | None:
    left, right = graphs.operand(node, 0), graphs.operand(node, 1)
    if node.op_type == "GreaterOrEqual" and (bound := _integer(right)) is not None:
        # Transformers writes a mask that hides nothing as `position >= 0`.
        firsts = (_first_position(left, axis, lengths) for axis in (-2, -1))
        if any(first is not None and dims.is_nonnegative(first - bound) for first in firsts):
            return Triangle(np.array([True, True]))
    for row, column, sign in (left, right, -1), (right, left, 1):
        first_row, first_column = _first_position(row, -2, lengths), _first_position(column, -1, lengths)
        if first_row is not None and first_column is not None:
            before, on, after = (_COMPARISONS[node.op_type](sign * lead, 0) for lead in (-1, 0, 1))
            return Triangle(np.array([before, after]), first_row - first_column - int(on != before))
    return None


def _cut(trilu: ir.Node, whole: Triangle | None) -> Triangle | None:
    given = graphs.optional_operand(trilu, 1)
    diagonal = 0 if given is None else _integer(given)
    if whole is None or whole.offset is not None or diagonal is None:
        return None
    is_upper = bool(trilu.attributes.get_int("upper", 1))
    kept = np.where([not is_upper, is_upper], whole.sides, np.zeros_like(whole.sides))
    return Triangle(kept, diagonal - is_upper)


def _stored(value: ir.Value, lengths: Shape) -> Triangle | None:
    array = constant_of(value) if known_shape(value)[-2:] == lengths else None
    if array is None or not array.size:
        return None
    first_row = array.reshape(-1, array.shape[-1])[0]
    found = Triangle(first_row[[0, -1]], int(np.sum(first_row == first_row[0])) - 1)
    expected = np.where(np.tri(*array.shape[-2:], found.offset, dtype=bool), *found.sides)  # type: ignore[call-overload]
    return found if np.all(array == expected) else None


def triangle(value: ir.Value, lengths: Shape, depth: int = _MOST_DEPTH) -> Triangle | None:
    """The value's contents, once it is broadcast to these numbers of rows and columns."""
    node, dtype, shape = value.producer(), dtype_of(value), shape_of(value)
    if dtype is None or shape is None:
        return None
    if (number := views.filling(value)) is not None:
        return Triangle(np.full(2, number, dtype.numpy()))
    if node is None or node.domain or not depth or node.op_type == "Constant":
        return _stored(value, lengths)
    if node.op_type in _COMPARISONS and (found := _compared_positions(node, lengths)):
        return found
    if node.op_type == "Trilu" and shape[-2:] == lengths:
        return _cut(node, triangle(graphs.operand(node, 0), lengths, depth - 1))
    if (source := views.reshaped(value)) and (shape_of(source) or ())[-2:] == shape[-2:]:
        return triangle(source, lengths, depth - 1)
    return _combined(node, dtype, lengths, depth - 1) if node.op_type in _ELEMENTWISE else None


def _combined(node: ir.Node, dtype: ir.DataType, lengths: Shape, depth: int) -> Triangle | None:
    operands: list[Triangle] = []
    for index in range(1 if node.op_type in ("CastLike", "Expand") else len(node.inputs)):
        # Sharing the depth among the operands that need it keeps the search small.
        left = depth // 2 if any(each.offset is not None for each in operands) else depth
        if (found := triangle(graphs.operand(node, index), lengths, left)) is None:
            return None
        operands.append(found)
    offsets = {each.offset for each in operands} - {None}
    if len(offsets) > 1 or not (dtype == BOOL or dtype.is_floating_point()):
        return None
    with np.errstate(all="ignore"):
        sides = _ELEMENTWISE[node.op_type](*(each.sides for each in operands)).astype(dtype.numpy())
    return Triangle(sides, next(iter(offsets), None))


def widens(shape: Shape, scores: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(scores), strict=False)
    return len(shape) > len(scores) or any(size not in (1, whole) for size, whole in pairs)


def _on_scores(value: ir.Value, scores: Shape) -> Triangle | None:
    if len(scores) < 2 or widens(known_shape(value), scores):
        return None
    return triangle(value, scores[-2:])


def filling(value: ir.Value, scores: Shape) -> float | None:
    """The one number in a value that does not widen the scores."""
    found = _on_scores(value, scores)
    return float(found.sides[0]) if found and found.offset is None else None


def causal_corner(bias: ir.Value, scores: Shape) -> str | None:
    """The operator's `causal` setting, if adding the bias does the same."""
    found = _on_scores(bias, scores)
    if found is None or found.offset is None or found.sides.tolist() != [0, -math.inf]:
        return None
    return {scores[-1] - scores[-2]: "bottom_right", 0: "top_left"}.get(found.offset)


def before_expanding(value: ir.Value, scores: Shape) -> ir.Value:
    """The value before an Expand that only does what broadcasting with the scores would."""
    expand = graphs.producer(views.origin(value, views.copied), "Expand")
    if expand is None or (before := shape_of(source := graphs.operand(expand, 0))) is None:
        return value
    after = known_shape(value)
    added = tuple(
        1 if old == new else new for old, new in zip(padded(before, len(after)), after, strict=True)
    )
    return value if widens(added, scores) else source
