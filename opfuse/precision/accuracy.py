"""How far a float16 model's outputs are from the original's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opfuse.core.graph.facts import Array

# A float may be off by this share of the output's largest size.
FLOAT_TOLERANCE = 0.02
# This share of integers, booleans or strings may differ, since rounding decides a near tie either way.
DISCRETE_TOLERANCE = 0.05
_HIGHEST_MASK = -1e4
_MASK_GAP = 100


@dataclass(frozen=True)
class OutputError:
    name: str
    # Infinite for another shape or dtype, and for NaN or infinity in other places.
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def _float_error(expected: Array, actual: Array) -> float:
    want, got = (each.astype(np.promote_types(each.dtype, np.float32)) for each in (expected, actual))
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return math.inf
    want, got = want[finite], got[finite]
    sizes = np.abs(want)
    # A mask such as -1e9 would excuse any error in the other elements, so it is a measure only for itself.
    unmasked = float(sizes[want > _HIGHEST_MASK].max(initial=0))
    size = float(sizes[sizes / _MASK_GAP <= unmasked].max(initial=0))
    with np.errstate(over="ignore"):
        return float((np.abs(got - want) / np.maximum(sizes, size or 1)).max(initial=0))


def _error(name: str, expected: Any, actual: Any) -> OutputError:
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = (np.array([each[key] for key in expected]) for each in (expected, actual))
    exact = OutputError(name, 0.0, FLOAT_TOLERANCE)
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        parts = [_error(name, want, got) for want, got in zip(expected, actual, strict=True)]
        return max(parts, key=lambda part: part.error / part.tolerance, default=exact)
    if expected is None and actual is None:
        return exact
    are_arrays = isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
    if not are_arrays or (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return OutputError(name, math.inf, FLOAT_TOLERANCE)
    if expected.dtype.kind == "f" or expected.dtype == ml_dtypes.bfloat16:
        return OutputError(name, _float_error(expected, actual), FLOAT_TOLERANCE)
    differing = int(np.count_nonzero(expected != actual))
    return OutputError(name, differing / max(expected.size, 1), DISCRETE_TOLERANCE)


def errors(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> list[OutputError]:
    """The error of each expected output. Both arguments hold one run's outputs by name."""
    return [_error(name, want, actual.get(name)) for name, want in expected.items()]
