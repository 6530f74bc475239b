"""A standard node as its gradient rule sees it."""

from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, dtype_of, known_shape
from opfuse.core.inference.call import Call, NotKnownError, normal_axis


class NoGradientError(Exception):
    """Why a rule cannot differentiate this node."""


def wide_dtype(value: ir.Value) -> ir.DataType | None:
    """Gradients of 16-bit values are carried in float32."""
    dtype = dtype_of(value)
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


class Site:
    """`index` is the input whose gradient is wanted. Every float value comes in its wide dtype."""

    def __init__(self, b: Builder, node: ir.Node, douts: list[ir.Value | None], index: int) -> None:
        self._b, self.node, self.douts, self.index = b, node, douts, index
        self.call = Call.of(node)

    def _widened(self, value: ir.Value) -> ir.Value:
        return self._b.cast(value, wide_dtype(value))

    def input(self, index: int) -> ir.Value:
        return self._widened(graphs.operand(self.node, index))

    def optional(self, index: int) -> ir.Value | None:
        return self.input(index) if self.call.has(index) else None

    @property
    def x(self) -> ir.Value:
        return self.input(0)

    @property
    def own(self) -> ir.Value:
        """The input whose gradient is wanted, as it is: for its shape."""
        return graphs.operand(self.node, self.index)

    @property
    def y(self) -> ir.Value:
        return self._widened(self.node.outputs[0])

    @property
    def dy(self) -> ir.Value:
        if self.douts[0] is None or any(self.douts[1:]):
            raise NoGradientError("only its first output has a gradient rule")
        return self.douts[0]

    @property
    def rank(self) -> int:
        return len(known_shape(graphs.operand(self.node, 0)))

    def axis(self, default: int) -> int:
        return normal_axis(self.call.attribute("axis", default), self.rank)

    def ints(self, index: int, attribute: str = "") -> list[int] | None:
        try:
            return self.call.ints(index, attribute)
        except NotKnownError:
            raise NoGradientError(f"its input {index} must be a constant") from None

    def number(self, number: float) -> ir.Value:
        return self._b.constant(number, wide_dtype(self.own))

    def setting(self, name: str, default: Any) -> ir.Value:
        """A float attribute as a scalar."""
        return self.number(self.call.attribute(name, default))


# Gives the gradient of `site.own`, or None where that is zero by the operator's definition.
GradientRule = Callable[[Builder, Site], ir.Value | None]
RULES: dict[str, GradientRule] = {}
_R = TypeVar("_R", bound=GradientRule)


def gradient_of(*op_types: str) -> Callable[[_R], _R]:
    def add(rule: _R) -> _R:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return add
