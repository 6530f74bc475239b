"""Gives the scores, and all that meets them, the operator's four axes: batch, heads, queries and keys."""

from __future__ import annotations

from dataclasses import dataclass

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.nonzero import Nonzero
from opfuse.core.patterns.axes import Piece, grouped


class UnprovenError(Exception):
    """An operand cannot be brought into the frame."""


def padded(shape: Shape, rank: int = 4) -> Shape:
    return (1,) * (rank - len(shape)) + shape


@dataclass(frozen=True)
class Frame:
    # The scores' shape in each stage: as the first product gives them, and after each Reshape.
    stages: list[Shape]
    # The four sizes.
    shape: Shape
    # The stage that has this very shape. What meets it needs no proof: the operator broadcasts the same way.
    own_stage: int | None
    # The runs in which there are scores. In the others, the result is empty or 0 however it is laid out.
    filled: Nonzero

    @staticmethod
    def of(stages: list[Shape], nonzero: Nonzero) -> Frame:
        filled = nonzero.also(size for shape in stages for size in shape)
        first = stages[0]
        for index, shape in enumerate(stages):
            if len(shape) == 4 and filled.shape(shape[-2:]) == filled.shape(first[-2:]):
                return Frame(stages, shape, index, filled)
        if len(first) <= 4:
            return Frame(stages, padded(first), 0, filled)
        return Frame(stages, (dims.product(first[:-3]), *first[-3:]), None, filled)

    @property
    def last_stage(self) -> int:
        return len(self.stages) - 1

    def resized(self, *shape: Dim) -> Frame:
        """The frame with other sizes, which give as many scores where there are any."""
        return Frame(self.stages, shape, None, self.filled)

    def keeps_rows(self, shape: Shape) -> bool:
        return self.filled.shape(shape[-1:]) == self.filled.shape(self.shape[3:])

    def keeps_matrices(self, shape: Shape) -> bool:
        """Whether a shape of the scores has as many matrices as the frame, of the same size."""
        mine, theirs = self.filled.shape(self.shape), self.filled.shape(shape)
        return mine[2:] == theirs[-2:] and dims.product(mine[:2]) == dims.product(theirs[:-2])

    def fit(self, shape: Shape, stage: int) -> tuple[Shape, Shape]:
        """For an operand of this shape: the shape to expand it to, and the four sizes to reshape that to.

        It is expanded only if it broadcasts along a part of the batch or the heads.
        """
        if stage == self.own_stage and len(shape) <= 4:
            return shape, padded(shape)
        scores = self.stages[stage]
        if len(shape) > len(scores) or not self.keeps_matrices(scores):
            raise UnprovenError
        shape = padded(shape, len(scores))
        plain, wholes, frame = map(self.filled.shape, (shape, scores, self.shape))
        groups = grouped(map(Piece, "BN", frame), wholes[:-2])
        if groups is None or any(size not in (1, whole) for size, whole in zip(plain, wholes, strict=True)):
            raise UnprovenError
        # The frame's axes that each of the stage's has a part of, and those along which the operand varies.
        names = [*({piece.name for piece in group} for group in groups), {"S"}, {"T"}]
        varies = set().union(*(some for some, size in zip(names, plain, strict=True) if size != 1))
        if {"B", "N"} in names and varies & {"B", "N"}:
            varies |= {"B", "N"}
        widened = [axis for axis, size in enumerate(plain) if size == 1 and names[axis] & varies]
        expanded = tuple(scores[axis] if axis in widened else size for axis, size in enumerate(shape))
        return expanded, tuple(self.shape[axis] if name in varies else 1 for axis, name in enumerate("BNST"))
