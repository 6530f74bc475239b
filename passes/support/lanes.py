"""Reads a value as a rearrangement of x's last axis, however it was cut up, negated, widened and joined.

A value's lanes say where each number of its rows comes from: k stands for x's k-th, counted from 1, and -k for its
negative. So the lanes of `concat(-x[..., 2:], x[..., :2])` are [-3, -4, 1, 2].
"""

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Array, facts_of, known_shape, shape_of
from opfuse.core.inference import constant_of
from opfuse.core.patterns import equality, views
from opfuse.core.patterns.settings import setting

_MOST_VALUES = 48
_MOST_LANES = 1 << 16
MOVES = "Slice", "Split", "Gather", "Concat", "Neg", "Mul", "Transpose"


class _Reader:
    def __init__(self, x: ir.Value, width: int) -> None:
        self._x, self._width = views.origin(x, views.widened), width
        self._leading = known_shape(x)[:-1]
        self._known: dict[ir.Value, Array | None] = {}

    def lanes(self, value: ir.Value) -> Array | None:
        if value not in self._known and len(self._known) < _MOST_VALUES:
            self._known[value] = None
            self._known[value] = self._work_out(value)
        return self._known.get(value)

    def _row(self, value: ir.Value) -> list[int] | None:
        """The sizes of the axes after x's leading ones, if the value has those."""
        shape, count = shape_of(value), len(self._leading)
        if shape is None or shape[:count] != self._leading:
            return None
        return dims.as_ints(shape[count:])

    def _work_out(self, value: ir.Value) -> Array | None:
        row, node = self._row(value), value.producer()
        if row is None or np.prod(row) > _MOST_LANES:
            return None
        if equality.same(value, self._x):
            return np.arange(1, self._width + 1)
        if source := views.carried(value):
            found = self.lanes(source)
        else:
            found = self._result_of(node, value) if node and graphs.is_op(node, *MOVES) else None
        return found.reshape(row) if found is not None and found.size == np.prod(row) else None

    def _axis(self, node: ir.Node, axis: object) -> int | None:
        """An axis of the node's first input as one of its lanes', which is negative if it is a leading one."""
        rank = len(known_shape(graphs.operand(node, 0)))
        return axis % rank - len(self._leading) if isinstance(axis, int) and -rank <= axis < rank else None

    def _result_of(self, node: ir.Node, value: ir.Value) -> Array | None:
        operands = [each for each in node.inputs if each is not None]
        if node.op_type == "Mul":
            return self._signed(*sorted(operands, key=lambda each: facts_of(each).constant))
        first = self.lanes(operands[0])
        if first is None:
            return None
        if node.op_type == "Neg":
            return -first
        if node.op_type == "Slice":
            return self._sliced(node, first)
        if node.op_type == "Transpose":
            order = [axis - len(self._leading) for axis in views.permutation(node)]
            keeps_rows = order[: len(self._leading)] == list(range(-len(self._leading), 0))
            return first.transpose(order[len(self._leading) :]) if keeps_rows else None
        axis = self._axis(node, setting(node, "axis"))
        if axis is None or axis < 0:
            return None
        if node.op_type == "Concat":
            parts = [part for each in operands if (part := self.lanes(each)) is not None]
            return np.concatenate(parts, axis) if len(parts) == len(operands) else None
        if node.op_type == "Split":
            sizes = [row[axis] for each in node.outputs if (row := self._row(each))]
            is_known = len(sizes) == len(node.outputs)
            return np.split(first, np.cumsum(sizes), axis)[value.index() or 0] if is_known else None
        indices, size = constant_of(operands[1]), first.shape[axis]
        is_valid = indices is not None and np.all((-size <= indices) & (indices < size))
        return np.asarray(first.take(indices, axis)) if indices is not None and is_valid else None

    def _signed(self, value: ir.Value, signs: ir.Value) -> Array | None:
        found = self.lanes(value) if facts_of(signs).constant else None
        numbers = None if found is None else constant_of(signs)
        if found is None or numbers is None or np.any(np.abs(numbers) != 1):
            return None
        if np.prod(numbers.shape[: max(numbers.ndim - found.ndim, 0)]) != 1:
            return None  # they differ from row to row
        return np.asarray(found * np.where(numbers > 0, 1, -1))

    def _sliced(self, node: ir.Node, found: Array) -> Array | None:
        starts, ends, axes, steps = (setting(node, name) for name in ("starts", "ends", "axes", "steps"))
        if starts is None or ends is None:
            return None
        if graphs.optional_operand(node, 3) is None:
            axes = axes or range(len(starts))
        if graphs.optional_operand(node, 4) is None:
            steps = [1] * len(starts)
        if axes is None or steps is None or not len(starts) == len(ends) == len(axes) == len(steps):
            return None
        for start, end, given, step in zip(starts, ends, axes, steps, strict=True):
            axis = self._axis(node, given)
            if axis is not None and axis < 0 and step == 1:
                continue  # it takes all of that axis, since the size stays
            if axis is None or axis < 0 or dims.as_ints([start, end, step]) is None or step == 0:
                return None
            found = found[(slice(None),) * axis + (slice(start, end, step),)]
        return found


def lanes_of(value: ir.Value, x: ir.Value) -> list[int] | None:
    """None unless the value is proven to be such a rearrangement, with x's rank and leading axes."""
    shape = shape_of(x)
    if not shape or not isinstance(shape[-1], int):
        return None
    found = _Reader(x, shape[-1]).lanes(value)
    return None if found is None or found.ndim != 1 else [int(each) for each in found]


def earlier(value: ir.Value) -> ir.Value | None:
    """Steps over a node that may only move lanes, to its first input."""
    node = graphs.producer(value, *MOVES)
    return views.reshaped(value) or (node.inputs[0] if node else None)
