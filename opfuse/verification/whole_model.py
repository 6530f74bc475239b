"""Runs both models on the same inputs and compares every output."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from opfuse.core import interface, io
from opfuse.core.facts import Array
from opfuse.core.operator import fused_nodes
from opfuse.core.report import Verdict
from opfuse.errors import CheckFailedError, OpfuseError
from opfuse.runtime.runner import RunError, Runner
from opfuse.verification.comparison import TOLERANCES, compare
from opfuse.verification.inputs import TRIAL_SIZES, generate

Sample = tuple[Mapping[str, Array], dict[str, Any]]
_SAMPLES = 2


def _generated_samples(original: Runner, model: ir.Model, sizes: Mapping[str, int]) -> Iterator[Sample]:
    failures: list[RunError] = []
    for seed, size in enumerate(TRIAL_SIZES):
        inputs = generate(model, size, sizes, seed)
        try:
            yield inputs, original(inputs)
        except RunError as error:
            failures.append(error)
        if seed + 1 - len(failures) == _SAMPLES:
            return
    if len(failures) == len(TRIAL_SIZES):
        raise RunError(f"the original does not run on generated inputs, so pass real ones. {failures[0]}")


def _least_tolerance(model: ir.Model) -> float:
    dtypes = {facts.dtype for fused in fused_nodes(model.graph) for facts in fused.input_facts if facts}
    return max((TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES), default=0.0)


def verify(
    source: io.ModelSource,
    fused: ir.Model,
    inputs: Mapping[str, Array] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Verdict:
    """Raises CheckFailedError if an output differs. Says so if the models could not be compared."""
    given = None if inputs is None else interface.conform(fused, inputs)
    try:
        original = Runner(source)
        samples = (
            [(given, original(given))]
            if given is not None
            else [*_generated_samples(original, fused, sizes or {})]
        )
        again = original(samples[0][0])
    except OpfuseError as error:
        return Verdict("not possible", str(error))
    del original  # one model in memory at a time
    if any(compare(value, again[name]).fault for name, value in samples[0][1].items()):
        return Verdict("not possible", "the original gives other results each time that it runs")

    tolerance = _least_tolerance(fused)
    errors: dict[str, float] = {}
    try:
        with io.serialize(fused).loadable() as loadable:
            result = Runner(loadable)
        for feed, expected in samples:
            for name, value in result(feed).items():
                difference = compare(expected[name], value, tolerance)
                if difference.fault:
                    raise CheckFailedError(f"the fused model's output '{name}' {difference.fault}")
                if difference.informative:
                    errors[name] = max(errors.get(name, 0.0), difference.worst)
    except RunError as error:
        raise CheckFailedError(f"the original runs but the fused model does not. {error}") from error
    if not errors:
        return Verdict("not possible", "no output held a finite number, so pass real inputs")
    on = "the given inputs" if given is not None else f"{len(samples)} generated inputs"
    return Verdict(
        "passed", f"the outputs agree on {on} (largest difference {max(errors.values()):.2g})", errors
    )
