"""Judges results by interval arithmetic: each step may be a little off, and that error is carried forward.

So the tolerance is wide exactly where the expression cancels or sits on a boundary, and tight elsewhere.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opfuse.chip_families import Family
from opfuse.core.expressions import FUNCTIONS, Expression, Step
from opfuse.core.expressions.functions import TRUTH
from opfuse.core.graph.facts import Array

_ULP = 2.0**-23
_SMALLEST_NORMAL = 2.0**-126
_LARGEST_SINE_ARGUMENT = 65504

_EXACT = {"Min", "Max", "Clip", "Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Relu", "Where"}
_EXACT |= {"ToFloat", "ToFloat16", "ToBFloat16"}
# On the chip these end in a difference of numbers near 1, so their error does not shrink with the result.
_ABSOLUTE = {"Sin", "Cos", "Tanh", "Erf", "Softplus", "HardSigmoid", "Elu", "Selu"}
# These are x times such a function.
_GATED = {"Gelu", "GeluTanh", "Mish", "HardSwish"}
# Where in the operands a zero makes a pole.
_POLES = {"Div": 1, "Reciprocal": 0, "Pow": 0}


@dataclass(frozen=True)
class Bounds:
    """What a right kernel may hold for a value. All three are NaN where it must be NaN."""

    nominal: Array
    low: Array
    high: Array
    # Where anything goes.
    is_open: Array

    @classmethod
    def exactly(cls, values: Array) -> "Bounds":
        return cls(values, values, values, np.zeros(values.shape, bool))

    @property
    def points(self) -> list[Array]:
        """Where a function that is monotonic on each side of zero has its extremes."""
        if self.low is self.high:
            return [self.low]
        if self.low.dtype == np.bool_ or not np.any((self.low < 0) & (self.high > 0)):
            return [self.low, self.high]
        return [self.low, self.high, np.clip(0, self.low, self.high)]


def _single(values: Array) -> Array:
    """Rounded to float32, and held in float64."""
    values = np.asarray(values)
    return values if values.dtype == np.bool_ else values.astype(np.float32).astype(np.float64)


def _error(step: Step, operands: Sequence[Bounds], result: Array) -> Array:
    """How far a right kernel may be from this result of the step."""
    function, x = step.function, operands[0]
    ulps = 8 if FUNCTIONS[function].is_costly and function not in ("Div", "Reciprocal", "Sqrt") else 2
    error = ulps * _ULP * np.abs(result) + _SMALLEST_NORMAL * (result != 0)
    if function == "Pow":
        error *= 1 + np.abs(np.log(np.abs(result))).clip(max=100)
    if function in _ABSOLUTE:
        settings = [each.nominal for each in operands[1:] if function != "HardSigmoid"]
        error += 4 * _ULP * np.abs(np.prod(settings))
    if function in _GATED:
        error += 4 * _ULP * np.abs(x.nominal)
    if function in _GATED or function in ("Sin", "Cos"):
        # These turn between the ends of an interval, and their curvature is below 2.
        error += np.fmin((x.high - x.low) ** 2 / 4, 2) * (x.high > x.low)
    return np.where(np.isfinite(result), np.nan_to_num(error), 0)


def _undefined(step: Step, operands: Sequence[Bounds], family: Family) -> Array:
    """Where the chip promises nothing, or the result hangs on the sign of a computed zero."""
    x = operands[0]
    size = np.maximum(np.abs(x.low), np.abs(x.high))
    undefined = np.zeros((), bool)
    if step.function in ("Sin", "Cos"):
        undefined = size > _LARGEST_SINE_ARGUMENT
    if step.function in ("Floor", "Ceil") and family is Family.INFERENCE:
        undefined = size >= 2**31
    if step.function in _POLES:
        pole = operands[_POLES[step.function]]
        undefined = (pole.low <= 0) & (pole.high >= 0) & (pole.low is not pole.high)
    if step.function == "Pow":
        power = operands[1]
        undefined = (undefined & (power.low < 0)) | ((x.low < 0) & (power.low < power.high))
    return undefined


def _inherited(step: Step, operands: Sequence[Bounds]) -> Array:
    if step.function == "Where":
        condition, a, b = operands
        return np.asarray(condition.is_open | (condition.high & a.is_open) | (~condition.low & b.is_open))
    return functools.reduce(np.logical_or, [each.is_open for each in operands])


def _step_bounds(step: Step, operands: Sequence[Bounds], family: Family) -> Bounds:
    function = FUNCTIONS[step.function]
    nominal = _single(function.compute(*(each.nominal for each in operands)))
    corners = itertools.product(*(each.points for each in operands))
    is_known = all(each.low is each.high for each in operands)
    results = [nominal] if is_known else [nominal, *(_single(function.compute(*each)) for each in corners)]
    low, high = functools.reduce(np.fmin, results), functools.reduce(np.fmax, results)
    is_open = _inherited(step, operands) | _undefined(step, operands, family)
    if function.gives == TRUTH:
        if step.function == "Equal":
            a, b = operands
            high = high | ((a.low <= b.high) & (b.low <= a.high))
        return Bounds(nominal, low.copy(), high, is_open)
    for each in results[1:]:
        is_open = is_open | (np.isnan(each) != np.isnan(nominal))
    if family is Family.INFERENCE:  # it saturates
        is_open = is_open | np.isinf(low) | np.isinf(high)
    if step.function not in _EXACT:
        low, high = _single(low - _error(step, operands, low)), _single(high + _error(step, operands, high))
    return Bounds(nominal, low.copy(), high, is_open)


def bounds(expression: Expression, name: str, inputs: dict[str, Array], family: Family) -> Bounds:
    """Of the value of this name, given the inputs that it depends on."""
    needed = expression.needed_for([name])
    values = {key: Bounds.exactly(_single(array)) for key, array in inputs.items()}
    for step in expression.steps:
        if step.name in needed:
            operands = [
                values[each] if isinstance(each, str) else Bounds.exactly(np.asarray(each))
                for each in step.operands
            ]
            values[step.name] = _step_bounds(step, operands, family)
    return values[name]


def wrong_elements(
    expression: Expression, output: int, arrays: Sequence[Array], got: Array, expected: Array, family: Family
) -> Array:
    """The flat indices at which no right kernel could have given `got`."""
    with np.errstate(all="ignore"):
        # A bool is judged by its byte, which must be 0 or 1.
        found = (got.view(np.uint8) if got.dtype == np.bool_ else got).astype(np.float32).ravel()
        wanted = expected.astype(np.float32).ravel()
        is_close = (found == wanted) | (np.abs(found - wanted) < 2 * _ULP * np.abs(wanted))
        suspects = np.flatnonzero(~is_close & ~(np.isnan(found) & np.isnan(wanted)))
        if not suspects.size:
            return suspects
        inputs = {
            expression.inputs[index].name: np.broadcast_to(arrays[index], got.shape).flat[suspects]
            for index in expression.sources[output]
        }
        allowed = bounds(expression, expression.outputs[output].name, inputs, family)
        low, high = (
            each.astype(np.float32).astype(got.dtype).astype(np.float32)
            for each in (allowed.low, allowed.high)
        )
        if family is Family.INFERENCE and got.dtype == np.float16:
            low, high = np.minimum(low, 65504), np.maximum(high, -65504)
        found = found[suspects]
        return np.asarray(suspects[~(allowed.is_open | ((low <= found) & (found <= high)))])
