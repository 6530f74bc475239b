"""Gives the scores, and all that meets them, the operator's four axes: batch, heads, queries and keys."""

from __future__ import annotations

from dataclasses import dataclass

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.nonzero import Nonzero
from opfuse.core.patterns.axes import Piece, grouped


def padded(shape: Shape, rank: int = 4) -> Shape:
    return (1,) * (rank - len(shape)) + shape


@dataclass(frozen=True)
class Frame:
    # The scores' shapes, from the first product's on. Each is a stage.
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
        lengths = filled.shape(stages[0][-2:])
        for index, shape in enumerate(stages):
            if len(shape) == 4 and filled.shape(shape[-2:]) == lengths:
                return Frame(stages, shape, index, filled)
        first = stages[0]
        if len(first) <= 4:
            return Frame(stages, padded(first), 0, filled)
        return Frame(stages, (dims.product(first[:-3]), *first[-3:]), None, filled)

    def split(self, batch: Dim, heads: Dim) -> Frame:
        """The frame with batch and heads taken apart, where they share an axis."""
        return Frame(self.stages, (batch, heads, *self.shape[2:]), None, self.filled)

    def keeps_matrices(self, shape: Shape) -> bool:
        """Whether a shape of the scores has as many matrices as the frame, of the same size."""
        mine, theirs = self.filled.shape(self.shape), self.filled.shape(shape)
        return mine[2:] == theirs[-2:] and dims.product(mine[:2]) == dims.product(theirs[:-2])

    def fit(self, shape: Shape, stage: int) -> tuple[Shape, Shape] | None:
        """For an operand of this shape: the shape to expand it to, and the four sizes to reshape that to.

        It is expanded only if it broadcasts along a part of the batch or the heads.
        """
        if stage == self.own_stage:
            return (shape, padded(shape)) if len(shape) <= 4 else None
        scores = self.stages[stage]
        if len(shape) > len(scores) or not self.keeps_matrices(scores):
            return None
        shape = padded(shape, len(scores))
        plain, wholes = self.filled.shape(shape), self.filled.shape(scores)
        groups = grouped(map(Piece, "BN", self.filled.shape(self.shape[:2])), wholes[:-2])
        if groups is None or any(size not in (1, whole) for size, whole in zip(plain, wholes, strict=True)):
            return None
        names = [{piece.name for piece in group} for group in groups]
        present = {name for size, some in zip(plain, names, strict=False) if size != 1 for name in some}
        if any(some & present for some in names if len(some) > 1):
            present = {"B", "N"}
        expanded = [
            scores[axis] if some & present and plain[axis] == 1 else shape[axis]
            for axis, some in enumerate(names)
        ]
        has_axis = ["B" in present, "N" in present, plain[-2] != 1, plain[-1] != 1]
        is_full = [
            has or size == 1 for has, size in zip(has_axis, self.filled.shape(self.shape), strict=True)
        ]
        sizes = tuple(size if full else 1 for size, full in zip(self.shape, is_full, strict=True))
        return (*expanded, *shape[-2:]), sizes
