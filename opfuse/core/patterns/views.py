"""Nodes that pass a tensor on: unchanged, in another shape, or in a wider dtype."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT32,
    INT64,
    dtype_of,
    facts_of,
    known_shape,
    shape_of,
)
from opfuse.core.inference.shapes import RESHAPES
from opfuse.errors import OpfuseError

# From a value to the one it passes on, or None if its producer does more than that.
Step = Callable[[ir.Value], ir.Value | None]

_CROWD = 16
_MAY_COPY = {
    *RESHAPES,
    "Identity",
    "Cast",
    "CastLike",
    "Expand",
    "Concat",
    "Transpose",
    "Where",
    "Mul",
    "Div",
    "Add",
    "Sub",
}
_INTEGERS = {each for each in ir.DataType if each.is_integer()}
_WIDENINGS = {(FLOAT16, FLOAT32), (BFLOAT16, FLOAT32), (INT32, INT64)}


def scalar(value: ir.Value | None) -> float | None:
    """The number that a one-element constant holds."""
    elements = None if value is None else facts_of(value).elements
    if elements is None or elements.size != 1 or elements.dtype == object:
        return None
    number: float = elements.item()
    return number


def permutation(transpose: ir.Node) -> list[int]:
    """A Transpose's `perm`, checked against its input's rank, which must be known."""
    axes = range(len(known_shape(graphs.operand(transpose, 0))))
    order = list(transpose.attributes.get_ints("perm") or reversed(axes))
    if sorted(order) != list(axes):
        raise OpfuseError(
            f"{graphs.describe(transpose)}: perm {order} does not fit an input of rank {len(axes)}"
        )
    return order


def _is_all(value: ir.Value, number: int) -> bool:
    elements = facts_of(value).elements
    return elements is not None and set(elements.ravel().tolist()) <= {number}


def _copy_candidate(node: ir.Node) -> ir.Value | None:
    """The operand whose numbers the node keeps, if it also keeps the dtype and the shape."""
    first = graphs.operand(node, 0)
    match node.op_type:
        case "Mul" | "Div" | "Add" | "Sub":
            second, neutral = graphs.operand(node, 1), int(node.op_type in ("Mul", "Div"))
            if not neutral and dtype_of(first) not in _INTEGERS:
                return None  # adding a float zero turns -0 into 0
            if _is_all(second, neutral):
                return first
            return second if node.op_type in ("Mul", "Add") and _is_all(first, neutral) else None
        case "Where" if _is_all(first, 1):
            return node.inputs[1]
        case "Where":
            return node.inputs[2] if _is_all(first, 0) else None
        case "Transpose":
            order = list(node.attributes.get_ints("perm") or ())
            return first if order and order == sorted(order) else None
        case "Concat":
            return first if len(node.inputs) == 1 else None
    return first


def copied(value: ir.Value) -> ir.Value | None:
    """Steps over a node that changes nothing at all."""
    node = value.producer()
    if node is None or node.op_type not in _MAY_COPY or node.domain:
        return None
    source = _copy_candidate(node)
    if source is None or node.op_type == "Identity":
        return source
    before, after = facts_of(source), facts_of(value)
    keeps_shape = node.op_type in ("Cast", "CastLike") or before.shape == after.shape is not None
    return source if keeps_shape and before.dtype == after.dtype is not None else None


def reshaped(value: ir.Value) -> ir.Value | None:
    """Steps over a node that keeps the elements and their order."""
    node = graphs.producer(value, *RESHAPES, "Transpose", "Gather")
    if node is None:
        return copied(value)
    source = graphs.operand(node, 0)
    if node.op_type in RESHAPES:
        return source
    if (shape := shape_of(source)) is None:
        return copied(value)
    if node.op_type == "Transpose":
        moved = [axis for axis in permutation(node) if shape[axis] != 1]
        return source if moved == sorted(moved) else None
    index, axis = graphs.operand(node, 1), node.attributes.get_int("axis", 0)
    takes_all = -len(shape) <= axis < len(shape) and shape[axis] == 1 and scalar(index) in (0, -1)
    return source if takes_all else None


def widened(value: ir.Value) -> ir.Value | None:
    """Steps over a copy, or a Cast that loses nothing. A narrowing Cast rounds, so it stays."""
    node = graphs.producer(value, "Cast", "CastLike")
    if node and (dtype_of(graphs.operand(node, 0)), dtype_of(value)) in _WIDENINGS:
        return node.inputs[0]
    return copied(value)


def trail(value: ir.Value, *steps: Step) -> Iterator[ir.Value]:
    """The value, and each earlier one that any of the steps leads to.

    Once a crowd of other readers has joined the way, it soon ends: each of them may walk the rest too.
    """
    current: ir.Value | None = value
    others = crowded_steps = 0
    while current is not None and crowded_steps <= _CROWD:
        yield current
        later = current
        for step in steps:
            if (current := step(later)) is not None:
                break
        else:
            return
        others += max(graphs.use_count(later) - 1, 0)
        crowded_steps += others > _CROWD


def origin(value: ir.Value, *steps: Step) -> ir.Value:
    *_, last = trail(value, *steps)
    return last


def aliases(value: ir.Value, step: Step) -> Iterator[ir.Value]:
    """The value, and every later one from which the step leads back to it. Each is found only when asked for."""

    def later(source: ir.Value) -> Iterator[ir.Value]:
        readers = (node for node in graphs.readers(source) if node.graph is not None)
        return (out for node in readers for out in node.outputs if step(out) is source)

    stack = [iter([value])]
    while stack:
        found = next(stack[-1], None)
        if found is None:
            stack.pop()
        else:
            yield found
            stack.append(later(found))


def carried(value: ir.Value) -> ir.Value | None:
    """Steps over a node that keeps the numbers and their order, in any shape or a wider dtype."""
    return reshaped(value) or widened(value)


def moved(value: ir.Value) -> ir.Value | None:
    """Steps over a node that keeps the numbers, in any order."""
    transpose = graphs.producer(value, "Transpose")
    return transpose.inputs[0] if transpose else carried(value)


def filling(value: ir.Value) -> float | None:
    """The one number that a tensor of any size is full of."""
    source = origin(value, reshaped)
    if node := graphs.producer(source, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return 0 if fill is None else float(fill.numpy().item())
    node = graphs.producer(source, "Expand")
    return scalar(node.inputs[0] if node else source)
