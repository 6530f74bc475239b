"""Checks rewritten sites alone: both versions are cut out at the same values, and run on the same ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from opfuse.core import io, progress
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, Facts
from opfuse.core.io import protos
from opfuse.errors import CheckFailedError, OpfuseError
from opfuse.runtime.runner import RunError, Runner
from opfuse.verification import expressions, samples, ties
from opfuse.verification.comparison import TOLERANCES, Tolerance, compare, narrowest, rounding_step
from opfuse.verification.cuts import Cut
from opfuse.verification.diff import site_name
from opfuse.verification.inputs import Feed, Inputs
from opfuse.verification.pair import Pair, on_backend
from opfuse.verification.reach import working_dtypes
from opfuse.verification.samples import Run, Sample
from opfuse.verification.sensitivity import slack_of

# A site's error counts as rounding up to so many last bits of its largest element.
_LAST_BITS = 4
# The sites' inputs from one run are held at once. Beyond this, no further run is added.
_MOST_REAL_BYTES = 1 << 28
# These take the logarithm of a sum near 1, so their error is a last bit of 1, however small the result.
_LOGS_OF_SUMS = {"LogSoftmax"}, {"ReduceLogSumExp"}, {"Softmax", "Log"}


@dataclass
class SiteResults:
    # The worst error of each site that agrees, and the part of it that rounding accounts for.
    errors: dict[ir.Value, float] = field(default_factory=dict)
    rounding: dict[ir.Value, float] = field(default_factory=dict)
    # The original's values inside the sites that magnify a last bit, with the error that each may have.
    steps: dict[ir.Value, float] = field(default_factory=dict)
    # For an ArgMax of the original: in how many rows it was a near tie, on the given feeds.
    ties: dict[ir.Value, int] = field(default_factory=dict)
    # The others, each with the reason why it could not be compared.
    unchecked: list[str] = field(default_factory=list)


def _runner(model: io.Serialized, seconds: float | None, backend: str = "native") -> Run:
    """It takes from a feed what this version of the site reads, and gives the first output alone."""
    names, first = [each.name for each in model.skeleton.graph.input], model.skeleton.graph.output[0].name
    runner = Runner.of(model, backend, threads=1)
    return lambda feed: {
        first: runner.run({name: feed[name] for name in names if name in feed}, seconds)[first]
    }


def _yardstick(model: io.Serialized, seconds: float | None) -> Run:
    """ONNX's evaluator stands in where ONNX Runtime has no kernel, as for bfloat16 arithmetic."""
    try:
        return _runner(model, seconds)
    except RunError:
        if any(node.op_type == "Loop" for node in protos.nodes(model.skeleton)):
            raise  # the evaluator cannot be stopped

    def by_reference(feed: Feed) -> dict[str, Any]:
        try:
            with np.errstate(all="ignore"):
                result, *_ = ReferenceEvaluator(model.to_proto()).run(None, dict(feed))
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
        found: list[Sample] = []
        for feed in feeds:
            if sum(each.nbytes for each in found) < _MOST_REAL_BYTES:
                found.append(Sample(feed, runner.run(feed)))
    except RunError:
        return []
    return [each.expected for each in found]


def _cases(before: Run, cut: Cut, real: Sequence[Feed]) -> list[Sample]:
    names = [f"{value.name}" for value in cut.inputs]
    feeds = [{name: values[name] for name in names} for values in real if values.keys() >= set(names)]
    cases = samples.accepted(before, feeds)
    inputs = Inputs(cut.inputs, cut.old[0], cut.new[1])
    try:
        made_up = samples.generated(before, inputs)
    except RunError:
        if cases:
            return cases
        raise
    return [*cases, *made_up, *samples.accepted(before, inputs.variations(made_up[-1].feed))]


def _largest(result: Any) -> float:
    if not isinstance(result, np.ndarray) or Facts.of_array(result).dtype not in TOLERANCES:
        return 0.0
    sizes = np.abs(result.astype(np.float64))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def _floor(cut: Cut) -> float:
    """An error that even a result near 0 may have."""
    op_types = {node.op_type for node in cut.old[0]}
    is_log = any(each <= op_types for each in _LOGS_OF_SUMS)
    return 2 * _LAST_BITS * rounding_step(FLOAT32) if is_log else 0.0


def _check(pair: Pair, cut: Cut, real: Sequence[Feed], results: SiteResults) -> None:
    """Adds what it finds to the results.

    Raises CheckFailedError for a mismatch, and OpfuseError if nothing could be compared.
    """
    before = _yardstick(cut.before(pair.original), pair.patience)
    cases = _cases(before, cut, real)
    dtype = narrowest(each for node in cut.old[0] for each in working_dtypes(node))
    step = rounding_step(dtype) if dtype else 0.0
    # The user's tolerance is meant for the outputs. Other sites may meet either that or the usual one.
    is_strict = pair.tolerance.is_given and cut.twin in pair.original.graph.outputs
    site = site_name(pair.diff, cut.site)
    errors, rounding, steps, floor = [], 0.0, {}, _floor(cut)
    chooser = ties.chooser_of(cut)
    tied = chooser and ties.Ties(pair.original, cut, chooser, Tolerance(through=dtype))
    second_look = expressions.SecondLook(pair, cut, Tolerance(through=dtype))
    for backend in pair.backends:
        after = _runner(cut.after(pair.fused), pair.patience and 2 * pair.patience, backend)
        for case in cases:
            [expected] = case.expected.values()
            try:
                [actual] = after(case.feed).values()
            except RunError as error:
                raise CheckFailedError(
                    f"the site {site} no longer runs{on_backend(backend)}. {error}"
                ) from error
            difference = compare(expected, actual, pair.tolerance.passing_through(dtype))
            if difference.fault and tied:
                difference = compare(expected, tied.resolved(case, actual))
            elif difference.fault and dtype is not None and not is_strict:
                slack = slack_of(before, case, dtype)
                slack = None if slack is None else slack + floor
                difference = compare(expected, actual, Tolerance(through=dtype), slack)
                if cut.is_expression:
                    steps = expressions.steps(cut)
                    if difference.fault and backend != "portable":
                        actual = second_look.result(case, actual)
                        difference = compare(expected, actual, Tolerance(through=dtype), slack)
            if difference.fault:
                raise CheckFailedError(
                    f"the result of the site {site} {difference.fault}{on_backend(backend)}"
                )
            if difference.informative:
                errors.append(difference.worst)
                rounding = max(
                    rounding, min(difference.worst, floor + _LAST_BITS * step * _largest(expected))
                )
    if not errors:
        raise OpfuseError("it gives no finite number on generated inputs")
    results.errors[cut.site], results.rounding[cut.site] = max(errors), rounding
    results.steps |= steps
    if tied:
        results.ties[cut.twin] = max(map(tied.count, cases[: len(real)]), default=0)


def _agrees_with_neighbours(pair: Pair, cut: Cut, real: Sequence[Feed]) -> bool:
    """Whether a site that differs alone is a part of larger ones that agree."""
    joined = pair.joined_diff
    wholes, pending = set(), [cut.site]
    for value in pending:
        if value in joined.twins:
            wholes.add(value)
        else:
            later = (each for node in value.consumers() for each in node.outputs if graphs.is_used(each))
            pending.extend(each for each in later if each not in pending)
    if not wholes or not wholes.issubset(joined.sites):
        return False
    shared = set(joined.twins.values())
    try:
        for whole in wholes:
            _check(pair, Cut(joined, whole, shared), real, SiteResults())
    except OpfuseError:
        return False
    return True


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
            _check(pair, cut, real, results)
        except CheckFailedError:
            if not _agrees_with_neighbours(pair, cut, real):
                raise
            results.errors[cut.site] = 0.0
        except OpfuseError as error:
            results.unchecked.append(f"{site_name(pair.diff, cut.site)}: {error}")
    return results
