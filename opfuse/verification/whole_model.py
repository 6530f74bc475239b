"""Runs both models on the same inputs and compares every output."""

import functools
import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opfuse.core import io, progress
from opfuse.core.graph import graphs
from opfuse.core.inference import interface
from opfuse.errors import BadInputsError, OpfuseError, counted
from opfuse.runtime.runner import RunError, Runner
from opfuse.verification import samples
from opfuse.verification.comparison import Difference, compare
from opfuse.verification.inputs import Feed, Inputs, with_other_weights
from opfuse.verification.pair import LOOP_SECONDS, Pair, on_backend
from opfuse.verification.samples import Run, Sample


@dataclass(frozen=True)
class Mismatch:
    message: str
    sample: Sample
    # Empty if the fused model did not run at all.
    output: str = ""
    difference: Difference = field(default_factory=Difference)


@dataclass
class Comparison:
    """What running both models showed."""

    inputs: str
    # How long a further run of either model may take, if it could go on for ever.
    patience: float | None
    # The worst error of each output that could be compared.
    errors: dict[str, float] = field(default_factory=dict)
    mismatches: list[Mismatch] = field(default_factory=list)
    # Why some output showed nothing.
    gap: str = ""


def _samples(pair: Pair, original: Runner, given: Feed | None) -> list[Sample]:
    started = time.monotonic()

    def vary(feeds: Iterable[Feed]) -> list[Sample]:
        # Other values can cost far more, as where they set a length.
        seconds = LOOP_SECONDS + 3 * (time.monotonic() - started)
        return samples.accepted(functools.partial(original.run, seconds=seconds), feeds)

    if given is not None:
        try:
            first = Sample(given, original.run(given))
        except RunError as error:
            raise BadInputsError(f"the original fails on these inputs. {error}") from error
        return [first, *vary(with_other_weights(pair.original, given))]
    required = interface.required_inputs(pair.original)
    inputs = Inputs(required, graphs.all_nodes(pair.original.graph), pair.fused.graph.inputs)
    usual = samples.generated(functools.partial(original.run, seconds=pair.patience), inputs)
    feed = usual[-1].feed
    others = itertools.chain(inputs.variations(feed), with_other_weights(pair.original, feed))
    return usual + vary(others)


def _is_empty(output: Any) -> bool:
    """Such an output has nothing to compare but its shape."""
    return output is None or (output.size if isinstance(output, np.ndarray) else len(output)) == 0


def compare_models(pair: Pair, given: Feed | None, stand_in: Run | None = None) -> Comparison:
    """Raises OpfuseError if the original is no yardstick. A `stand_in` runs in place of the fused model."""
    progress.step("Running the original")
    original = Runner.of(io.serialize(pair.source())) if callable(pair.source) else Runner(pair.source)
    started = time.monotonic()
    cases = _samples(pair, original, given)
    patience = pair.patience and pair.patience + 10 * (time.monotonic() - started)
    again = original.run(cases[0].feed, patience)
    del original  # one model in memory at a time
    steady = [name for name, value in cases[0].expected.items() if not compare(value, again[name]).fault]
    if not steady:
        raise OpfuseError("the original gives other results each time that it runs")

    progress.step("Running the fused model")
    found = Comparison(
        counted(len(cases), "generated input") if given is None else "the given inputs", patience
    )
    for backend in pair.backends:
        case = cases[0]
        try:
            run = stand_in or functools.partial(
                Runner.of(io.serialize(pair.stored), backend).run, seconds=patience
            )
            for case in cases:
                actual = run(case.feed)
                for name in steady:
                    difference = compare(case.expected[name], actual[name], pair.tolerances[name])
                    if difference.fault:
                        message = f"the fused model's output '{name}' {difference.fault}{on_backend(backend)}"
                        found.mismatches.append(Mismatch(message, case, name, difference))
                    elif difference.informative or _is_empty(actual[name]):
                        found.errors[name] = max(found.errors.get(name, 0.0), difference.worst)
            del run
        except RunError as error:
            message = f"the original runs but the fused model does not{on_backend(backend)}. {error}"
            found.mismatches.insert(0, Mismatch(message, case))
            break
    if len(steady) < len(again):
        found.gap = "the original gives other results each time that it runs"
    elif len(found.errors) < len(again):
        found.gap = "an output held no finite number"
    return found
