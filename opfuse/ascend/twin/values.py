"""Inputs that keep most of an expression's results finite, with special values among them."""

import math
from collections.abc import Sequence

import numpy as np

from opfuse.core.expressions import Expression
from opfuse.core.graph.facts import BOOL, FLOAT_TYPES, Array

# The ranges that an input's ordinary values may come from. The first that does well is taken.
_RANGES = (-4, 4), (0.1, 4), (-0.95, 0.95), (0.05, 0.95), (1.1, 6), (-4, -0.1), (8, 100), (0.001, 0.02)
_SPECIAL = (
    0,
    -0.0,
    1,
    -1,
    2,
    3,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    1e-4,
    20,
    -20,
    100,
    -100,
    math.inf,
    -math.inf,
    math.nan,
)
_TRIAL_SIZE = 256
# One odd value in a small input, such as a gain, would hide too much of the result.
_LEAST_FOR_ODD_VALUES = 16


class Values:
    def __init__(self, expression: Expression) -> None:
        self._expression = expression
        self._rng = np.random.default_rng(0)
        operands = [each for step in expression.steps for each in step.operands]
        self._literals = [each for each in operands if isinstance(each, float) and math.isfinite(each)]
        self._ranges: list[tuple[float, float]] = [_RANGES[0]] * len(expression.inputs)
        self._choose_ranges()

    def _choose_ranges(self) -> None:
        count = len(self._ranges)
        best = self._finite_share(self._ranges)
        for changed in [range(count), *([index] for index in range(count))]:
            for candidate in _RANGES:
                if best > 0.9:
                    return
                ranges = [candidate if index in changed else each for index, each in enumerate(self._ranges)]
                if (share := self._finite_share(ranges)) > best + 0.08:
                    best, self._ranges = share, ranges

    def _finite_share(self, ranges: Sequence[tuple[float, float]]) -> float:
        arrays = [
            self._typed(index, self._rng.uniform(*each, _TRIAL_SIZE)) for index, each in enumerate(ranges)
        ]
        return float(
            np.mean([np.isfinite(each.astype(np.float32)) for each in self._expression.evaluate(arrays)])
        )

    def _typed(self, index: int, values: Array) -> Array:
        dtype = self._expression.inputs[index].dtype
        if dtype == BOOL:
            return self._rng.random(values.shape) < 0.5
        if dtype not in FLOAT_TYPES:
            limits = np.iinfo(dtype.numpy())
            values = np.clip(
                np.rint(np.nan_to_num(values)), max(limits.min, -(2**30)), min(limits.max, 2**30)
            )
        with np.errstate(over="ignore"):
            return values.astype(np.float32).astype(dtype.numpy())

    def _odd(self, count: int) -> Array:
        """Special values, the literals and their surroundings, and magnitudes from small to large."""
        rng = self._rng
        signs = rng.choice([-1, 1], count)
        kinds = [
            rng.choice([*_SPECIAL, *self._literals], count),
            rng.choice([1, *self._literals], count) * rng.uniform(0.5, 2, count) * signs,
            10 ** rng.uniform(-3, 3, count) * signs,
            # Few enough that two inputs are often equal.
            rng.integers(-2, 3, count),
        ]
        return np.asarray(np.choose(rng.integers(len(kinds), size=count), kinds))

    def draw(self, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        arrays = []
        for index, shape in enumerate(shapes):
            size = math.prod(shape)
            values = self._rng.uniform(*self._ranges[index], size)
            if size >= _LEAST_FOR_ODD_VALUES:
                count = min(size // 5, 20_000)
                values[self._rng.integers(size, size=count)] = self._odd(count)
            arrays.append(self._typed(index, values).reshape(shape))
        return arrays
