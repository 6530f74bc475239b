"""Compares the speed of two models, and says how sure the result is.

Two sessions of one model differ for as long as they live, by where their memory and threads lie, and runs
that are close in time are alike. So the independent sample is not a run but a round, with fresh sessions.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opfuse.runtime.ratios import Ratio

Job = Callable[[], object]
# Makes a fresh session, and gives the job that runs it once.
Opener = Callable[[], Job]
Clock = Callable[[], float]

_ROUND_SECONDS = 0.1
# Shorter runs are timed several at a time.
_TURN_SECONDS = 1e-3
# Fewer rounds may agree by luck, and stopping on that would make the interval too narrow.
_PAIRS_TO_STOP_EARLY = 6
_NARROW, _USEFUL = 1.01, 1.1


@dataclass(frozen=True)
class Timing:
    # Seconds a run: the geometric mean of the rounds' medians.
    before: float
    after: float
    speed: Ratio
    rounds: int

    @property
    def is_narrow(self) -> bool:
        return self.speed.high <= _NARROW * self.speed.value


def _seconds_a_run(job: Job, runs: int, clock: Clock) -> float:
    start = clock()
    for _ in range(runs):
        job()
    return (clock() - start) / runs


def _round(openers: Sequence[Opener], seconds: float, clock: Clock) -> list[float]:
    """Each job's median time. They take turns, so that a busy machine slows them alike."""
    start = clock()
    jobs = [opener() for opener in openers]
    for _ in range(2):  # the second run is the first to use a planned block of memory
        slowest = max(_seconds_a_run(job, 1, clock) for job in jobs)
    runs = math.ceil(_TURN_SECONDS / slowest)
    # Sessions that were slow to get ready are worth a longer look.
    deadline = clock() + max(seconds, (clock() - start) / 2)
    turns: list[list[float]] = []
    while not turns or clock() < deadline:
        turns.append([_seconds_a_run(job, runs, clock) for job in jobs])
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _summary(forward: Sequence[Sequence[float]], backward: Sequence[Sequence[float]]) -> Timing:
    """Both hold rounds as (before, after). What going first is worth cancels between them."""
    speed = Ratio.between(
        [math.sqrt(before / after) for before, after in forward],
        [math.sqrt(after / before) for before, after in backward],
    )
    before, after = map(statistics.geometric_mean, zip(*forward, *backward, strict=True))
    return Timing(before, after, speed, 2 * len(forward))


def compare_speed(before: Opener, after: Opener, seconds: float, clock: Clock = time.perf_counter) -> Timing:
    """Goes on until the interval is narrow or time is up, and never looks at which side is ahead."""
    deadline, each = clock() + seconds, min(seconds, _ROUND_SECONDS)
    forward, backward = [], []
    while True:
        forward.append(_round([before, after], each, clock))
        backward.append(_round([after, before], each, clock)[::-1])
        if len(forward) == 1:
            continue
        timing = _summary(forward, backward)
        # A third pair is worth being late for: it more than halves a wide interval.
        will_do = len(forward) > 2 or timing.speed.high <= _USEFUL * timing.speed.value
        if (will_do and clock() >= deadline) or (timing.is_narrow and len(forward) >= _PAIRS_TO_STOP_EARLY):
            return timing
