"""The original's answers on a range of inputs, which the rewritten version then has to match."""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from opfuse.errors import OpfuseError
from opfuse.runtime.memory import available_bytes
from opfuse.runtime.runner import RunError, UnfinishedError
from opfuse.verification.inputs import TRIALS, Feed, Inputs

Run = Callable[[Feed], dict[str, Any]]

_SIZES = 2
_MOST_VARIATIONS = 32
_SECONDS_FOR_VARIATIONS = 20


@dataclass(frozen=True, eq=False)
class Sample:
    feed: Feed
    expected: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in (*self.feed.values(), *self.expected.values()))


def generated(run: Run, inputs: Inputs) -> list[Sample]:
    """A sample for each of two sizes, or at least one. Raises RunError if the original takes none."""
    samples: dict[int, Sample] = {}
    failures: list[OpfuseError] = []
    for seed, trial in enumerate(TRIALS):
        if trial.size in samples or len(samples) == _SIZES:
            continue
        try:
            feed = inputs.generate(trial, seed)
            samples[trial.size] = Sample(feed, run(feed))
        except OpfuseError as error:
            failures.append(error)
            if isinstance(error, UnfinishedError):
                break
    if not samples:
        raise RunError(f"the original does not run on generated inputs, so pass real ones. {failures[0]}")
    return list(samples.values())


def accepted(run: Run, feeds: Iterable[Feed]) -> list[Sample]:
    """Samples of those feeds that the original takes, as far as time and memory allow."""
    samples: list[Sample] = []
    deadline, room = time.monotonic() + _SECONDS_FOR_VARIATIONS, available_bytes() // 8
    for feed in itertools.islice(feeds, _MOST_VARIATIONS):
        try:
            samples.append(Sample(feed, run(feed)))
            room -= samples[-1].nbytes
        except UnfinishedError:
            break
        except RunError:
            pass
        if room < 0 or time.monotonic() > deadline:
            break
    return samples
