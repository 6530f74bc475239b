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
    return elements is not None and elements.dtype != object and bool((elements == number).all())


def copied(value: ir.Value) -> ir.Value | None:
    """Steps over a node that changes nothing at all."""
    node = value.producer()
    if node is None or node.domain or not node.inputs or (first := node.inputs[0]) is None:
        return None
    if node.op_type == "Identity":
        return first
    dtype = dtype_of(value)
    if dtype is None or (dtype != dtype_of(first) and node.op_type != "Where"):
        return None
    if node.op_type in ("Cast", "CastLike"):
        return first

    source = None
    if node.op_type in (*RESHAPES, "Expand") or (node.op_type == "Concat" and len(node.inputs) == 1):
        source = first
    elif node.op_type == "Transpose":
        order = list(node.attributes.get_ints("perm") or ())
        source = first if order and order == sorted(order) else None
    elif node.op_type == "Where":
        source = node.inputs[1] if _is_all(first, 1) else node.inputs[2] if _is_all(first, 0) else None
    elif node.op_type in ("Mul", "Div", "Add", "Sub"):
        second = graphs.operand(node, 1)
        neutral = 1 if node.op_type in ("Mul", "Div") else 0
        # Adding a float zero turns -0 into 0.
        if neutral or dtype.is_integer():
            swapped = node.op_type in ("Mul", "Add") and _is_all(first, neutral)
            source = first if _is_all(second, neutral) else second if swapped else None
    return source if source is not None and shape_of(source) == shape_of(value) is not None else None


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
        others += max(graphs.use_count(current) - 1, 0)
        crowded_steps += others > _CROWD
        current = next((found for step in steps if (found := step(current)) is not None), None)


def origin(value: ir.Value, *steps: Step) -> ir.Value:
    *_, last = trail(value, *steps)
    return last


def aliases(value: ir.Value, step: Step) -> list[ir.Value]:
    """The value, and every later one from which the step leads back to it."""
    found = [value]
    for each in found:
        found.extend(out for node in each.consumers() for out in node.outputs if step(out) is each)
    return found


def carried(value: ir.Value) -> ir.Value | None:
    """Steps over a node that keeps the numbers and their order, in any shape or a wider dtype."""
    return reshaped(value) or widened(value)
