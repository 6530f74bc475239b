"""Checks rewritten sites alone: both versions are cut out at the same values, and run on the same ones."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from opfuse.core import io, progress
from opfuse.errors import CheckFailedError, OpfuseError
from opfuse.runtime.runner import RunError, Runner
from opfuse.verification import samples
from opfuse.verification.comparison import compare, narrowest
from opfuse.verification.cuts import Cut
from opfuse.verification.diff import site_name
from opfuse.verification.inputs import Feed, Inputs
from opfuse.verification.pair import Pair, on_backend
from opfuse.verification.reach import working_dtypes
from opfuse.verification.samples import Run
from opfuse.verification.sensitivity import slack_of


@dataclass
class SiteResults:
    # The worst error of each site that agrees.
    errors: dict[ir.Value, float] = field(default_factory=dict)
    # The others, each with the reason why it could not be compared.
    unchecked: list[str] = field(default_factory=list)


def _runner(model: io.Serialized, backend: str = "native") -> Run:
    """It takes from a feed what this version of the site reads."""
    names = [each.name for each in model.skeleton.graph.input]
    runner = Runner.of(model, backend, threads=1)
    return lambda feed: runner({name: feed[name] for name in names if name in feed})


def _yardstick(model: io.Serialized) -> Run:
    """ONNX's evaluator stands in where ONNX Runtime has no kernel, as for bfloat16 arithmetic."""
    with contextlib.suppress(RunError):
        return _runner(model)

    def by_reference(feed: Feed) -> dict[str, Any]:
        try:
            with np.errstate(all="ignore"):
                [result] = ReferenceEvaluator(model.to_proto()).run(None, dict(feed))
        except Exception as error:  # the evaluator lets any kind through
            raise RunError(f"neither ONNX Runtime nor ONNX's evaluator runs it: {error}") from error
        return {model.skeleton.graph.output[0].name: np.asarray(result)}

    return by_reference


def _real_values(pair: Pair, cuts: Iterable[Cut], feeds: Sequence[Feed]) -> list[Feed]:
    """What the sites of the main graph read when the original runs on each feed."""
    wanted = {value.name for cut in cuts for value in cut.inputs if value.graph is pair.original.graph}
    model = io.serialize(pair.original)
    outputs = model.skeleton.graph.output
    for name in wanted - {each.name for each in outputs}:
        outputs.add(name=name)
    try:
        runner = Runner.of(model)
        return [runner.run(feed) for feed in feeds]
    except RunError:
        return []


def _check(pair: Pair, cut: Cut, real: Sequence[Feed]) -> float:
    """The worst error. Raises CheckFailedError for a mismatch, and OpfuseError if nothing could be compared."""
    before = _yardstick(cut.before(pair.original))
    names = [f"{value.name}" for value in cut.inputs]
    feeds = [{name: values[name] for name in names} for values in real if values.keys() >= set(names)]
    cases = samples.accepted(before, feeds)
    inputs = Inputs(cut.inputs, cut.old[0], cut.new[1])
    with contextlib.suppress(RunError) if cases else contextlib.nullcontext():
        cases += samples.generated(before, inputs)
        cases += samples.accepted(before, inputs.variations(cases[-1].feed))

    dtype = narrowest(each for node in cut.old[0] for each in working_dtypes(node))
    tolerance = pair.tolerance.passing_through(dtype)
    site, errors = site_name(pair.diff, cut.site), []
    for backend in pair.backends:
        after = _runner(cut.after(pair.fused), backend)
        for case in cases:
            [expected] = case.expected.values()
            try:
                [actual] = after(case.feed).values()
            except RunError as error:
                raise CheckFailedError(
                    f"the site {site} no longer runs{on_backend(backend)}. {error}"
                ) from error
            difference = compare(expected, actual, tolerance)
            if difference.fault and dtype is not None and not tolerance.is_given:
                difference = compare(expected, actual, tolerance, slack_of(before, case, dtype))
            if difference.fault:
                raise CheckFailedError(
                    f"the result of the site {site} {difference.fault}{on_backend(backend)}"
                )
            if difference.informative:
                errors.append(difference.worst)
    if not errors:
        raise OpfuseError("it gives no finite number on generated inputs")
    return max(errors)


def check_sites(pair: Pair, sites: Sequence[ir.Value], feeds: Sequence[Feed] = ()) -> SiteResults:
    """Raises CheckFailedError at the first site that differs, on generated values or on those of `feeds`.

    Each site reads the original's values, so it is never blamed for the fault of one before it.
    """
    shared = set(pair.diff.twins.values())
    cuts = [Cut(pair.diff, site, shared) for site in sites]
    real = _real_values(pair, cuts, feeds) if feeds and cuts else []
    results = SiteResults()
    for number, cut in enumerate(cuts, 1):
        progress.step(f"Checking site {number} of {len(cuts)}")
        try:
            results.errors[cut.site] = _check(pair, cut, real)
        except CheckFailedError:
            raise
        except OpfuseError as error:
            results.unchecked.append(f"{site_name(pair.diff, cut.site)}: {error}")
    return results
