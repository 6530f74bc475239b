"""When two results count as the same."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, Array, Facts
from opfuse.errors import OpfuseError

# An element may be off by this share of its own size plus the result's typical size.
TOLERANCES = {ir.DataType.DOUBLE: 1e-9, FLOAT32: 1e-4, FLOAT16: 4e-3, BFLOAT16: 3e-2}
_MOST_SAMPLED = 1 << 16


def narrowest(dtypes: Iterable[ir.DataType | None]) -> ir.DataType | None:
    """The float type that rounds most, if there is any."""
    floats = [dtype for dtype in dtypes if dtype is not None and dtype in TOLERANCES]
    return max(floats, key=TOLERANCES.__getitem__, default=None)


def _limits(dtype: ir.DataType) -> Any:
    return ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]


def rounding_step(dtype: ir.DataType) -> float:
    """The distance from 1 to the next number."""
    return float(_limits(dtype).eps)


def typical_size(array: Array) -> float:
    """The median size of the finite numbers, leaving out zeros and masks such as -1e9."""
    flat = array.reshape(-1)
    if flat.size > _MOST_SAMPLED:
        flat = flat[np.random.default_rng(0).integers(0, flat.size, _MOST_SAMPLED)]
    sizes = np.unique(np.abs(flat.astype(np.float64)))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not sizes.size:
        return 0.0
    # Where most elements are masked, the median is a mask too.
    low, median = np.quantile(sizes, [0.1, 0.5], method="lower")
    return float(min(median, 100 * low))


@dataclass(frozen=True)
class Tolerance:
    """What a result may be off by. `rtol` and `atol` are the user's, and replace the usual terms."""

    rtol: float | None = None
    atol: float | None = None
    # The narrowest float type that the result passed through, if that is not its own.
    through: ir.DataType | None = None

    def __post_init__(self) -> None:
        for name, value in ("rtol", self.rtol), ("atol", self.atol):
            if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
                raise OpfuseError(f"{name} must be a finite number of 0 or more, not {value!r}")

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def passing_through(self, dtype: ir.DataType | None) -> "Tolerance":
        return replace(self, through=dtype)

    def allowed(self, expected: Array, dtype: ir.DataType) -> Array:
        """The error that each element of a float result may have."""
        dtype = narrowest([dtype, self.through]) or dtype
        relative = TOLERANCES[dtype] if self.rtol is None else self.rtol
        absolute = self.atol
        if absolute is None:
            limits = _limits(dtype)
            # Near 0, float16 has a fixed step, and kernels may flush the other types.
            underflow = 2 * limits.smallest_subnormal if dtype == FLOAT16 else limits.tiny
            absolute = relative * typical_size(expected) + float(underflow)
        return np.asarray(relative * np.abs(expected) + absolute)


@dataclass(frozen=True)
class Difference:
    # The largest absolute difference; infinite where there is no such number.
    worst: float = 0.0
    # What is wrong, if the results are not the same.
    fault: str = ""
    # False if no finite number was compared, so that agreement shows nothing.
    informative: bool = True
    # How many elements differ in kind and not by degree: integers, strings, NaN. Infinite for another shape.
    count: float = 0

    def is_within(self, others: Sequence["Difference"], factor: float) -> bool:
        """Whether it is at most `factor` times the largest of the others, in size and in count."""
        worst = max((each.worst for each in others), default=0.0)
        count = max((each.count for each in others), default=0)
        return self.worst <= factor * worst and self.count <= factor * count


USUAL = Tolerance()


def compare(
    expected: Any, actual: Any, tolerance: Tolerance = USUAL, slack: Array | None = None
) -> Difference:
    """Compares tensors, sequences, maps or absent optionals. `slack` adds to each element's tolerance."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        keys = list(expected)
        expected = np.array([expected[key] for key in keys], np.float32)
        actual = np.array([actual[key] for key in keys], np.float32)
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        parts = [compare(want, got, tolerance) for want, got in zip(expected, actual, strict=True)]
        return Difference(
            max((part.worst for part in parts), default=0.0),
            next((part.fault for part in parts if part.fault), ""),
            any(part.informative for part in parts),
            sum(part.count for part in parts),
        )
    if expected is None and actual is None:
        return Difference(informative=False)
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return Difference(np.inf, "is of another kind or length", count=np.inf)
    before, after = Facts.of_array(expected), Facts.of_array(actual)
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        return Difference(np.inf, f"is {after}, not {before}", count=np.inf)
    if before.dtype is not None and before.dtype in TOLERANCES:
        return _compare_floats(expected, actual, before.dtype, tolerance, slack)
    return _compare_exactly(expected, actual, tolerance)


def differing(expected: Array, actual: Array, tolerance: Tolerance) -> Array:
    """Which elements of two tensors of one shape are not the same."""
    dtype = Facts.of_array(expected).dtype
    if dtype is None or dtype not in TOLERANCES:
        return np.asarray(expected != actual)
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(all="ignore"):
        is_close = np.isfinite(want) & (np.abs(got - want) <= tolerance.allowed(want, dtype))
    return np.asarray(~(is_close | (want == got) | (np.isnan(want) & np.isnan(got))))


def _compare_exactly(expected: Array, actual: Array, tolerance: Tolerance) -> Difference:
    differs = (expected != actual) & ((expected == expected) | (actual == actual))  # 8-bit floats have NaN
    if not differs.any():
        return Difference(informative=expected.size > 0)
    worst = np.inf
    if expected.dtype.kind in "iu":
        worst = float(np.abs(expected[differs].astype(object) - actual[differs].astype(object)).max())
    if worst <= (tolerance.atol or 0):
        return Difference(worst)
    count = int(np.count_nonzero(differs))
    return Difference(worst, f"differs in {count} of {expected.size} elements", count=count)


def _compare_floats(
    expected: Array, actual: Array, dtype: ir.DataType, tolerance: Tolerance, slack: Array | None
) -> Difference:
    wide = np.float64 if expected.itemsize == 8 else np.float32
    want, got = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    finite = np.isfinite(want)
    is_special = ~finite | ~np.isfinite(got)
    if count := int(np.count_nonzero(is_special & (want != got) & ~(np.isnan(want) & np.isnan(got)))):
        return Difference(np.inf, "has NaN or infinity in other places", count=count)
    if not finite.any():
        return Difference(informative=False)
    with np.errstate(over="ignore"):
        error = np.abs(got[finite] - want[finite])
        allowed = tolerance.allowed(want[finite], dtype)
        if slack is not None:
            allowed += slack[finite]
    worst = float(error.max())
    return Difference(worst, f"is off by up to {worst:.3g}" if (error > allowed).any() else "")
