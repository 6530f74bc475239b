"""A ratio of two measurements, with the interval that their scatter leaves for it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# More than the promised 19 in 20, since stopping early and a busy machine each use up a part.
CONFIDENCE = 0.99


def _chance_within(angle: float, freedom: int) -> float:
    """That Student's t, for an even `freedom`, lies within sqrt(freedom) * tan(angle) of 0."""
    total, term = 0.0, math.sin(angle)
    for index in range(2, freedom + 2, 2):
        total += term
        term *= math.cos(angle) ** 2 * (index - 1) / index
    return total


def _students_t(freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if _chance_within(middle, freedom) < CONFIDENCE else (low, middle)
    return math.sqrt(freedom) * math.tan(high)


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float

    @staticmethod
    def between(above: Sequence[float], below: Sequence[float]) -> "Ratio":
        """Of the geometric means of two independent samples, which have the same size of 2 or more."""
        tops, bottoms = ([math.log(each) for each in sample] for sample in (above, below))
        centre = statistics.fmean(tops) - statistics.fmean(bottoms)
        error = math.sqrt((statistics.variance(tops) + statistics.variance(bottoms)) / len(tops))
        margin = _students_t(2 * len(tops) - 2) * error
        return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))

    @property
    def percents(self) -> tuple[int, int]:
        """The interval as it is shown: rounded outwards."""
        return math.floor(100 * self.low), math.ceil(100 * self.high)

    @property
    def is_measurable(self) -> bool:
        low, high = self.percents
        return not low <= 100 <= high
