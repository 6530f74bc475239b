"""Records vector calls, and hides which of them have a form with a scalar."""

import math
from dataclasses import dataclass

from opfuse.core.operators.operands import require
from opfuse.hardware.vector.program import FLOAT, MASK, Call, Value
from opfuse.hardware.vector.units import Unit

Number = Value | float

_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ"}


@dataclass(eq=False)
class Truth:
    """In the forms that it has needed so far. Select takes a mask, and logic takes the floats 0 and 1."""

    mask: Value | None = None
    # Whether the mask has a 1 where this is false. No comparison is another's opposite, because of NaN.
    is_inverted: bool = False
    number: Value | None = None


class Arithmetic:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.calls: list[Call] = []
        self.part = ""

    def call(
        self, function: str, *operands: Number, gives: str = FLOAT, mode: str = "", tmp: int | None = None
    ) -> Value:
        self.calls.append(Call(function, Value(gives), operands, self.part, mode, tmp))
        return self.calls[-1].result

    def library(self, function: str, *operands: Number, tmp: int) -> Value:
        require(self.unit.has_library, f"Ascend C has no {function}")
        return self.call(function, *operands, tmp=tmp)

    def tensor(self, x: Number) -> Value:
        return x if isinstance(x, Value) else self.call("Duplicate", x)

    def cast(self, x: Value, gives: str, rounding: str = "NONE") -> Value:
        return self.call("Cast", x, gives=gives, mode=f"RoundMode::CAST_{rounding}")

    def _commutative(self, function: str, a: Number, b: Number) -> Value:
        if not isinstance(a, Value):
            a, b = b, a
        return self.call(function if isinstance(b, Value) else f"{function}s", self.tensor(a), b)

    def add(self, a: Number, b: Number) -> Value:
        return self._commutative("Add", a, b)

    def mul(self, a: Number, b: Number) -> Value:
        return self._commutative("Mul", a, b)

    def min(self, a: Number, b: Number) -> Value:
        return self._commutative("Min", a, b)

    def max(self, a: Number, b: Number) -> Value:
        return self._commutative("Max", a, b)

    def clip(self, x: Number, low: Number, high: Number) -> Value:
        return self.min(self.max(x, low), high)

    def sub(self, a: Number, b: Number) -> Value:
        if not isinstance(b, Value):
            return self.add(a, -b)
        return self.call("Sub", a, b) if isinstance(a, Value) else self.add(self.mul(b, -1.0), a)

    def div(self, a: Number, b: Number) -> Value:
        """Only a power of two has an exact reciprocal, and the call Reciprocal is too coarse."""
        if not isinstance(b, Value) and abs(math.frexp(b)[0]) == 0.5 and 2**-126 <= abs(b) <= 2**126:
            return self.mul(a, 1 / b)
        return self.call("Div", self.tensor(a), self.tensor(b))

    def abs(self, x: Value) -> Value:
        return self.call("Abs", x)

    def exp(self, x: Value) -> Value:
        return self.call("Exp", x)

    def compare(self, a: Number, relation: str, b: Number) -> Truth:
        if not isinstance(a, Value):
            a, relation, b = b, _MIRRORED[relation], a
        function = "Compare" if isinstance(b, Value) else "CompareScalar"
        return Truth(self.call(function, self.tensor(a), b, gives=MASK, mode=f"CMPMODE::{relation}"))

    def where(self, truth: Truth, a: Number, b: Number) -> Value:
        if truth.mask is None:
            truth.mask, truth.is_inverted = self.compare(self.number(truth), "GT", 0.0).mask, False
        assert truth.mask is not None
        if truth.is_inverted:
            a, b = b, a
        mode = f"SELMODE::VSEL_TENSOR_{'TENSOR' if isinstance(b, Value) else 'SCALAR'}_MODE"
        return self.call("Select", truth.mask, self.tensor(a), b, mode=mode)

    def number(self, truth: Truth) -> Value:
        truth.number = truth.number or self.where(truth, 1.0, 0.0)
        return truth.number

    def opposite(self, truth: Truth) -> Truth:
        if truth.mask is None:
            return Truth(number=self.sub(1.0, self.number(truth)))
        return Truth(truth.mask, not truth.is_inverted)
