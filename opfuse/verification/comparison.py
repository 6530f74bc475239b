"""When two results count as the same."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.facts import BFLOAT16, FLOAT16, FLOAT32, Facts

# An element may be off by this share of its own size plus the output's typical size.
TOLERANCES = {ir.DataType.DOUBLE: 1e-9, FLOAT32: 1e-4, FLOAT16: 1e-2, BFLOAT16: 5e-2}


@dataclass(frozen=True)
class Difference:
    # The largest absolute difference.
    worst: float = 0.0
    # What is wrong, if the results are not the same.
    fault: str = ""
    # False if no finite number was compared, so that agreement shows nothing.
    informative: bool = True


def loosest_tolerance(dtypes: Iterable[ir.DataType | None]) -> float:
    return max((TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES), default=0.0)


def compare(expected: Any, actual: Any, least_tolerance: float = 0.0) -> Difference:
    """`least_tolerance` is for outputs that were computed in a narrower dtype than their own."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = (
            np.array([each[key] for key in expected], np.float32) for each in (expected, actual)
        )
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        parts = [compare(*pair, least_tolerance) for pair in zip(expected, actual, strict=True)]
        return max(
            parts, key=lambda part: (bool(part.fault), part.worst), default=Difference(informative=False)
        )
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        same = expected is None and actual is None
        return Difference(fault="" if same else "is of another kind or length", informative=False)
    before, after = Facts.of_array(expected), Facts.of_array(actual)
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        return Difference(np.inf, f"is {after}, not {before}")
    if before.dtype not in TOLERANCES:
        wrong = np.count_nonzero(expected != actual)
        fault = f"differs in {wrong} of {expected.size} elements" if wrong else ""
        return Difference(np.inf if wrong else 0.0, fault, expected.size > 0)

    wide = np.float64 if expected.itemsize == 8 else np.float32
    want, got = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    finite = np.isfinite(want)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return Difference(np.inf, "has NaN or infinity in other places")
    if not finite.any():
        return Difference(informative=False)
    with np.errstate(over="ignore"):
        error, size = np.abs(got[finite] - want[finite]), np.abs(want[finite])
    # The median ignores masks of -3e38, which would excuse any error.
    typical = np.median(size[size > 0]) if size.any() else 0.0
    allowed = max(TOLERANCES[before.dtype], least_tolerance) * (size + max(float(typical), 1e-2))
    worst = float(error.max())
    return Difference(worst, f"is off by up to {worst:.3g}" if (error > allowed).any() else "")
