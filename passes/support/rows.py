"""Logits as rows of classes, whatever shape they come in.

Rows are numbered in row-major order over all the other axes. A tensor with one number per row is taken
in that order too, so reshaping it changes nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import dtype_of, known_shape, shape_of
from opfuse.core.inference.call import GIVE_UP, Call
from opfuse.core.patterns import views


@dataclass(frozen=True)
class Rows:
    # Its rank is known.
    value: ir.Value
    axis: int

    @staticmethod
    def of(value: ir.Value, axis: int) -> Rows | None:
        rank = len(shape_of(value) or ())
        return Rows(value, axis % rank) if -rank <= axis < rank else None

    @staticmethod
    def reduced_by(node: ir.Node) -> Rows | None:
        """The input of a reduction over one axis."""
        try:
            axes = Call.of(node).reduced_axes()
        except GIVE_UP:
            return None
        return Rows(graphs.operand(node, 0), axes[0]) if len(axes) == 1 else None

    @property
    def shape(self) -> Shape:
        return known_shape(self.value)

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
                case "Gather":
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

    def aliases(self) -> list[Rows]:
        """These rows, and every later view of them."""
        found = [self]
        for each in found:
            for node in each.value.consumers():
                rank = len(shape_of(node.outputs[0]) or ()) if node.outputs and node.graph else 0
                later = (Rows(node.outputs[0], axis) for axis in range(rank))
                found.extend(view for view in later if view.earlier() == each)
        return found

    def as_matrix(self, b: Builder) -> ir.Value:
        """[rows, classes] in the narrowest exact dtype, moving data only if no earlier view is laid out so."""
        trail = list(self.trail())
        laid_out = [each for each in trail if each.axis == len(each.shape) - 1]
        if laid_out:
            narrowest = [each for each in laid_out if dtype_of(each.value) == dtype_of(laid_out[-1].value)]
            return b.as_matrix(next((each for each in narrowest if len(each.shape) == 2), laid_out[-1]).value)
        first = trail[-1]
        order = [*(axis for axis in range(len(first.shape)) if axis != first.axis), first.axis]
        return b.as_matrix(b.Transpose(first.value, perm=order))


def as_vector(b: Builder, value: ir.Value) -> ir.Value:
    """A value with one number per row as [rows], without a reshape if it came from such a vector."""
    vectors = (each for each in views.trail(value, views.reshaped) if len(shape_of(each) or ()) == 1)
    return b.as_vector(next(vectors, value))
