"""A node as the inference rules see it: facts in, facts out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import Facts, facts_of


class NotKnownError(Exception):
    """A rule needs a fact that inference does not have."""


# What a rule raises on missing facts, or on a node that is not valid and could not run either.
GIVE_UP = (NotKnownError, ArithmeticError, LookupError, TypeError, ValueError)


@dataclass(slots=True)
class Call:
    op_type: str
    inputs: list[Facts | None]
    attributes: Mapping[str, ir.Attr]
    output_count: int = 1
    opset: int | None = None

    @staticmethod
    def of(node: ir.Node, attributes: Mapping[str, ir.Attr] | None = None) -> Call:
        inputs = [None if value is None else facts_of(value) for value in node.inputs]
        attributes = node.attributes if attributes is None else attributes
        return Call(node.op_type, inputs, attributes, len(node.outputs), node.version)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.attributes.get(name)
        return default if found is None else found.value

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int) -> Facts:
        facts = self.inputs[index]
        if facts is None:
            raise NotKnownError
        return facts

    def shape(self, index: int = 0) -> Shape:
        shape = self.input(index).shape
        if shape is None:
            raise NotKnownError
        return shape

    def dims(self, index: int, attribute: str = "") -> list[Dim] | None:
        """A list that old opsets give as an attribute and new ones as an input; None if it is neither."""
        if attribute in self.attributes:
            return list(self.attribute(attribute))
        if not self.has(index):
            return None
        elements = self.input(index).elements
        if elements is None or elements.dtype.kind not in "iuO":
            raise NotKnownError
        return list(elements.ravel().tolist())

    def ints(self, index: int, attribute: str = "") -> list[int] | None:
        found = self.dims(index, attribute)
        ints = dims.as_ints(found)
        if found is not None and ints is None:
            raise NotKnownError
        return ints

    def axis(self, default: int, rank: int) -> int:
        return normal_axis(self.attribute("axis", default), rank)

    def reduced_axes(self) -> list[int]:
        rank = len(self.shape())
        if axes := self.ints(1, "axes"):
            return sorted(normal_axis(axis, rank) for axis in axes)
        return [] if self.attribute("noop_with_empty_axes", 0) else list(range(rank))

    def slices(self) -> list[tuple[int, Dim, Dim, int]]:
        """Slice's (axis, start, end, step) for each axis that it cuts."""
        starts, ends = self.dims(1, "starts") or [], self.dims(2, "ends") or []
        axes = [normal_axis(axis, len(self.shape())) for axis in self.ints(3, "axes") or range(len(starts))]
        return list(zip(axes, starts, ends, self.ints(4) or [1] * len(starts), strict=True))


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is outside rank {rank}")
    return axis % rank
