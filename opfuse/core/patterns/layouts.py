"""A tensor as rows along one axis, followed through any reshapes and transposes that keep them together.

Rows are numbered in row-major order over all the other axes. A tensor with one number per row is taken
in that order too, so reshaping it changes nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import known_shape, shape_of
from opfuse.core.inference.call import GIVE_UP, Call
from opfuse.core.patterns import equality, views

# Exporters write this or more for an open end.
_TO_THE_END = 2**31 - 1


@dataclass(frozen=True)
class Rows:
    # Its rank is known.
    value: ir.Value
    axis: int

    @staticmethod
    def of(value: ir.Value, axis: int) -> Rows | None:
        rank = len(shape_of(value) or ())
        return Rows(value, axis % rank) if -rank <= axis < rank else None

    @property
    def shape(self) -> Shape:
        return known_shape(self.value)

    @property
    def from_end(self) -> int:
        return self.axis - len(self.shape)

    @property
    def classes(self) -> Dim:
        return self.shape[self.axis]

    @property
    def count(self) -> Dim:
        return dims.product(self.column_shape)

    @property
    def column_shape(self) -> Shape:
        return (*self.shape[: self.axis], 1, *self.shape[self.axis + 1 :])

    def padded(self, operand: ir.Value) -> Shape | None:
        """An operand's shape as broadcasting sees it."""
        shape = shape_of(operand)
        return None if shape is None else (1,) * (len(self.shape) - len(shape)) + shape

    def has_column(self, operand: ir.Value) -> bool:
        """Whether the operand holds one number per row, and broadcasts along the row."""
        return self.padded(operand) == self.column_shape

    def column(self, operand: ir.Value) -> ir.Value | None:
        """The one number per row that an operand holds, also if it was expanded to full size."""
        expand = graphs.producer(views.origin(operand, views.copied), "Expand")
        candidates = [operand, graphs.operand(expand, 0)] if expand else [operand]
        return next(filter(self.has_column, candidates), None)

    def chosen_by(self, node: ir.Node) -> bool:
        """Whether a node that reads these rows only drops, repeats or reorders whole ones, along the last axis."""
        last, call = len(self.shape) - 1, Call.of(node)
        with contextlib.suppress(*GIVE_UP):
            match node.op_type if self.axis == last else None:
                case "Slice":
                    return all(axis != last for axis, *_ in call.slices())
                case "Gather" | "Split":
                    return call.axis(0, last + 1) != last
                case "GatherND":
                    return call.shape(1)[-1] in range(last - call.attribute("batch_dims", 0) + 1)
                case "Transpose":
                    return views.permutation(node)[last] == last
        return False

    def operand(self, value: ir.Value) -> Rows | None:
        """The full-size operand of the elementwise node that made these rows."""
        return Rows(value, self.axis) if shape_of(value) == self.shape else None

    def earlier(self) -> Rows | None:
        """The same rows before a reshape, a widening Cast, or a Transpose that keeps their order."""
        transpose = graphs.producer(self.value, "Transpose")
        source = graphs.operand(transpose, 0) if transpose else views.carried(self.value)
        shape = None if source is None else shape_of(source)
        if source is None or shape is None:
            return None
        if transpose:
            order = views.permutation(transpose)
            others = [axis for axis in order if axis != order[self.axis] and shape[axis] != 1]
            return Rows(source, order[self.axis]) if others == sorted(others) else None
        candidates = (Rows(source, axis) for axis in reversed(range(len(shape))))
        return next((each for each in candidates if each._layout() == self._layout()), None)

    def _layout(self) -> Shape:
        return dims.product(self.shape[: self.axis]), self.classes, dims.product(self.shape[self.axis + 1 :])

    def trail(self) -> Iterator[Rows]:
        current: Rows | None = self
        while current is not None:
            yield current
            current = current.earlier()

    def origin(self) -> Rows:
        *_, last = self.trail()
        return last

    def is_same(self, other: Rows) -> bool:
        mine, theirs = self.origin(), other.origin()
        return mine.axis == theirs.axis and equality.same(mine.value, theirs.value)

    def readers(self) -> Iterator[ir.Node]:
        """The nodes that read these numbers in any shape, or an equal copy of them. The graph must stay as it is."""
        for twin in equality.twins(self.origin().value):
            for value in views.aliases(twin, views.moved):
                yield from (node for node in graphs.readers(value) if node.graph is not None and node.outputs)

    def run_along(self, node: ir.Node) -> tuple[int, Dim, Dim] | None:
        """If the node cut these rows out of a larger tensor as one run: the axis, and the run's start and end."""
        call = Call.of(node)
        with contextlib.suppress(*GIVE_UP):
            if node.op_type == "Slice":
                [(axis, start, end, step)] = call.slices()
                if step != 1 or not dims.is_nonnegative(start):
                    return None
                size = call.shape()[axis]
                first = dims.minimum(start, size)
                if not dims.is_nonnegative(end):
                    return axis, first, first + self.shape[axis]
                return (
                    axis,
                    first,
                    size if isinstance(end, int) and end >= _TO_THE_END else dims.minimum(end, size),
                )
            axis = call.axis(0, len(call.shape()))
            if node.op_type == "Gather":
                [index] = call.ints(1) or []
                return axis, index, index + 1
            earlier = [(shape_of(each) or ())[axis] for each in node.outputs[: self.value.index()]]
            return axis, sum(earlier), sum(earlier) + self.shape[axis]
        return None
