"""Runs both models on the same inputs and compares every output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opfuse.core import interface, io, progress
from opfuse.core.facts import Array
from opfuse.core.operator import fused_nodes
from opfuse.errors import BadInputsError, CheckFailedError, OpfuseError, counted
from opfuse.runtime.runner import RunError, Runner
from opfuse.verification.comparison import compare, loosest_tolerance
from opfuse.verification.inputs import TRIALS, generate

Feed = Mapping[str, Array]
_SAMPLES = 2


class MismatchError(CheckFailedError):
    def __init__(self, message: str, feed: Feed | None = None) -> None:
        super().__init__(message)
        self.feed = feed


@dataclass(frozen=True)
class Agreement:
    samples: int
    # The worst error of each output that held a finite number.
    errors: dict[str, float]
    is_complete: bool

    def inputs(self, given: Feed | None) -> str:
        return "the given inputs" if given is not None else counted(self.samples, "generated input")


def _samples(original: Runner, fused: ir.Model) -> list[tuple[Feed, dict[str, Any]]]:
    samples: dict[int, tuple[Feed, dict[str, Any]]] = {}
    failure: OpfuseError | None = None
    for seed, trial in enumerate(TRIALS):
        if trial.size not in samples and len(samples) < _SAMPLES:
            try:
                feed = generate(interface.required_inputs(fused), trial, seed)
                samples[trial.size] = feed, original(feed)
            except OpfuseError as error:
                failure = failure or error
    if not samples:
        raise RunError(f"the original does not run on generated inputs, so pass real ones. {failure}")
    return list(samples.values())


def _given_sample(original: Runner, feed: Feed) -> tuple[Feed, dict[str, Any]]:
    try:
        return feed, original(feed)
    except RunError as error:
        raise BadInputsError(f"the original fails on these inputs. {error}") from error


def _least_tolerance(model: ir.Model) -> float:
    dtypes = {facts.dtype for fused in fused_nodes(model.graph) for facts in fused.input_facts if facts}
    return loosest_tolerance(dtypes)


def compare_models(
    source: io.ModelSource,
    fused: ir.Model,
    given: Feed | None,
    backends: Sequence[str],
    stand_in: Callable[[Feed], dict[str, Any]] | None = None,
) -> Agreement:
    """Raises MismatchError if an output differs, and another OpfuseError if the original is no yardstick.

    A `stand_in` runs in place of the fused model.
    """
    progress.step("Running the original")
    original = Runner(source)
    samples = _samples(original, fused) if given is None else [_given_sample(original, given)]
    again = original(samples[0][0])
    del original  # one model in memory at a time
    if any(compare(value, again[name]).fault for name, value in samples[0][1].items()):
        raise OpfuseError("the original gives other results each time that it runs")

    progress.step("Running the fused model")
    tolerance = _least_tolerance(fused)
    errors: dict[str, float] = {}
    for backend in backends:
        where = {"python": " on the python back end", "portable": " in stock ONNX Runtime"}.get(backend, "")
        try:
            result = stand_in or Runner.of(io.serialize(fused), backend)
            outputs = [result(feed) for feed, _ in samples]
        except RunError as error:
            raise MismatchError(f"the original runs but the fused model does not{where}. {error}") from error
        del result
        for (feed, expected), actual in zip(samples, outputs, strict=True):
            for name, value in actual.items():
                difference = compare(expected[name], value, tolerance)
                if difference.fault:
                    raise MismatchError(f"the fused model's output '{name}' {difference.fault}{where}", feed)
                if difference.informative:
                    errors[name] = max(errors.get(name, 0.0), difference.worst)
    return Agreement(len(samples), errors, len(errors) == len(again))


def first_difference(
    original: ir.Model, fused: ir.Model, sites: Sequence[ir.Value], feed: Feed
) -> ir.Value | None:
    """The first of these values of the main graph that differs, with all of them made outputs."""

    def run(model: ir.Model) -> dict[str, Any]:
        serialized = io.serialize(model)
        outputs = serialized.skeleton.graph.output
        for name in {site.name for site in sites} - {each.name for each in outputs}:
            outputs.add(name=name)
        return Runner.of(serialized)(feed)

    try:
        expected, actual = run(original), run(fused)
    except OpfuseError:
        return None
    tolerance = _least_tolerance(fused)
    return next(
        (
            site
            for site in sites
            if compare(expected[f"{site.name}"], actual[f"{site.name}"], tolerance).fault
        ),
        None,
    )
