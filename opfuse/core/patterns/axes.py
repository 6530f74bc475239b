"""Named axes, followed through Reshape, Transpose, Expand and Tile.

A tensor's elements are numbered by a list of pieces of the named axes, outermost first. A Reshape keeps that
list, and a Transpose reorders it. All of this holds only for a tensor that is not empty.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import shape_of
from opfuse.core.graph.nonzero import Nonzero
from opfuse.core.patterns import views


class Piece(NamedTuple):
    """`size` places along a named axis, `stride` apart."""

    name: str
    size: Dim
    stride: Dim = 1


def grouped(pieces: Iterable[Piece], shape: Shape) -> list[list[Piece]] | None:
    """The pieces that make up each axis of the shape. One that spans two axes is cut."""
    rest = [piece for piece in pieces if piece.size != 1]
    groups: list[list[Piece]] = []
    for size in shape:
        groups.append([])
        missing = size
        while missing != 1:
            if not rest:
                return None
            piece = rest.pop(0)
            if (quotient := dims.divide_exactly(missing, piece.size)) is not None:
                groups[-1].append(piece)
                missing = quotient
            elif (inner := dims.divide_exactly(piece.size, missing)) is not None:
                groups[-1].append(Piece(piece.name, missing, piece.stride * inner))
                rest.insert(0, Piece(piece.name, inner, piece.stride))
                missing = 1
            else:
                return None
    return None if rest else groups


def _joined(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    result: list[Piece] = []
    for piece in pieces:
        if result and result[-1].name == piece.name and result[-1].stride == piece.stride * piece.size:
            result[-1] = Piece(piece.name, result[-1].size * piece.size, piece.stride)
        elif piece.size != 1:
            result.append(piece)
    return tuple(result)


@dataclass(frozen=True)
class Axes:
    """Where the named axes lie in a value. A piece along which the value was only repeated later is left out."""

    value: ir.Value
    pieces: tuple[Piece, ...]
    nonzero: Nonzero

    @staticmethod
    def of(value: ir.Value, sizes: Mapping[str, Dim], nonzero: Nonzero) -> Axes:
        """`sizes` names the axes of the value, or of a Reshape of it."""
        nonzero = nonzero.also(sizes.values())
        return Axes(value, _joined(Piece(name, nonzero.size(size)) for name, size in sizes.items()), nonzero)

    @property
    def order(self) -> str:
        """The pieces' names. An axis of size 1 is not among them."""
        return "".join(piece.name for piece in self.pieces)

    def at(self, value: ir.Value) -> Axes:
        """The same axes in a value whose elements are in the same order."""
        return replace(self, value=value)

    def earlier(self) -> Axes | None:
        """The axes in the input of the node that made the value, if that only moves or repeats elements."""
        if (same := views.reshaped(self.value)) is not None:
            return self.at(same)
        node = graphs.producer(self.value, "Transpose", "Expand", "Tile")
        if node is None or (shape := self._shape(source := graphs.operand(node, 0))) is None:
            return None
        if node.op_type != "Transpose":
            return self._before_repeating(source, shape)
        order = views.permutation(node)
        return self._regrouped(source, self._shape(self.value), [order.index(axis) for axis in sorted(order)])

    def later(self, reader: ir.Node) -> Axes | None:
        """The axes in the result of a node that only moves the value's elements."""
        if not reader.outputs:
            return None
        result = reader.outputs[0]
        if views.reshaped(result) is self.value:
            return self.at(result)
        if not graphs.is_op(reader, "Transpose") or (shape := self._shape(self.value)) is None:
            return None
        return self._regrouped(result, shape, views.permutation(reader))

    def _shape(self, value: ir.Value) -> Shape | None:
        shape = shape_of(value)
        return None if shape is None else self.nonzero.shape(shape)

    def _before_repeating(self, source: ir.Value, before: Shape) -> Axes | None:
        after = self._shape(self.value)
        if after is None:
            return None
        # Each axis is a number of copies of the source's axis.
        split: list[Dim] = []
        for size, whole in zip((1,) * (len(after) - len(before)) + before, after, strict=True):
            if (copies := dims.divide_exactly(whole, size)) is None:
                return None
            split += [copies, size]
        return self._regrouped(source, tuple(split), range(1, len(split), 2))

    def _regrouped(self, value: ir.Value, shape: Shape | None, axes: Sequence[int]) -> Axes | None:
        groups = None if shape is None else grouped(self.pieces, shape)
        if groups is None:
            return None
        return Axes(value, _joined(itertools.chain(*(groups[axis] for axis in axes))), self.nonzero)
