"""Compares the whole models if that proves something, and the rewritten sites alone where it does not."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from opfuse import plugins
from opfuse.core import io, progress
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.inference import infer, interface
from opfuse.core.operators.operator import fused_nodes
from opfuse.core.rules import bodies
from opfuse.errors import BadInputsError, CheckFailedError, OpfuseError, counted
from opfuse.report.report import Verdict
from opfuse.runtime import library
from opfuse.runtime.memory import available_bytes
from opfuse.runtime.runner import RunError
from opfuse.verification import ties
from opfuse.verification.comparison import Difference, Tolerance, compare
from opfuse.verification.inputs import Feed
from opfuse.verification.pair import Original, Pair
from opfuse.verification.sensitivity import NudgedOriginal
from opfuse.verification.sites import SiteResults, check_sites
from opfuse.verification.whole_model import Comparison, Mismatch, compare_models

# ONNX Runtime holds a weight up to this many times over while it loads.
_COPIES = 3
# Every site's inputs are held at once for each of these.
_MOST_FEEDS_TO_BLAME = 3
_MOST_SITES_BESIDE_OUTPUTS = 256


def _static_bytes(value: ir.Value) -> int:
    facts = facts_of(value)
    if not facts.dtype or facts.dtype.is_string():
        return 0
    return int((dims.static_size(facts.shape) or 0) * facts.dtype.itemsize)


def require_room(model: ir.Model, most_weights: float) -> None:
    values = [value for graph in graphs.graphs_within(model.graph) for value in graphs.defined_values(graph)]
    stored = sum(_static_bytes(value) for value in values if value.is_initializer())
    largest = max((_static_bytes(value) for value in values if not value.is_initializer()), default=0)
    if _COPIES * (stored + largest) > available_bytes():
        raise OpfuseError("it is too large for the memory that is free")
    if stored > most_weights:
        raise OpfuseError(f"it has {stored / 2**30:.1f} GiB of weights; `opfuse verify` runs it all the same")


def _verdict_on_sites(pair: Pair, results: SiteResults, whole: str) -> Verdict:
    """`whole` says why the whole model proved nothing."""
    errors = {f"{site.name}": error for site, error in results.errors.items()}
    if results.unchecked:
        share = f"{len(results.unchecked)} of {counted(len(pair.diff.sites), 'rewritten result')}"
        detail = f"{share} could not be checked alone ({results.unchecked[0]}). {whole}"
        return Verdict("not possible", detail, errors, "sites")
    if pair.diff.is_incomplete:
        return Verdict("not possible", f"the models differ in more than sites that can be cut out. {whole}")
    if not errors:
        return Verdict("passed", f"the models have the same nodes and weights. {whole}", errors, "sites")
    amount = f"{counted(len(errors), 'result')}, worst error {max(errors.values()):.2g}"
    return Verdict("passed", f"each site alone agrees ({amount}). {whole}", errors, "sites")


def _by_sites(pair: Pair, why: str, given: Feed | None) -> Verdict:
    results = check_sites(pair, pair.diff.sites, [] if given is None else [given])
    return _verdict_on_sites(pair, results, f"The whole model was not compared: {why}")


def _by_outputs(pair: Pair, comparison: Comparison) -> Verdict:
    """Outputs can hide a fault, behind a branch, a Floor or a narrower type. So sites are checked alone too."""
    inner = [site for site in pair.diff.sites if site.graph is not pair.fused.graph]
    outer = [site for site in pair.diff.sites if site.graph is pair.fused.graph]
    results = check_sites(pair, inner + outer[:: 1 + len(outer) // _MOST_SITES_BESIDE_OUTPUTS])
    detail = f"the whole model's outputs agree on {comparison.inputs}"
    if len(results.errors) < len(pair.diff.sites):
        detail += (
            f"; {len(results.errors)} of {counted(len(pair.diff.sites), 'site')} could also be checked alone"
        )
    elif results.errors:
        detail += ", and so does each site alone"
    return Verdict("passed", detail, comparison.errors, "model")


def unexplained(
    pair: Pair,
    comparison: Comparison,
    errors: Mapping[ir.Value, float],
    steps: Mapping[ir.Value, float] | None = None,
) -> Mismatch | None:
    """The first mismatch that is more than the original makes of rounding at the sites, given their `errors`.

    `steps` has the original's values inside the sites that may be rounded differently too.
    """
    first = comparison.mismatches[0]
    if pair.tolerance.is_given or not first.output:
        return first
    progress.step("Measuring how the original magnifies rounding")
    twins = {pair.diff.twins[site]: errors.get(site, 0.0) for site in pair.diff.sites}
    try:
        nudged = NudgedOriginal(pair.original, {**(steps or {}), **twins}, pair.path)
    except RunError:
        return first
    for sample, group in itertools.groupby(comparison.mismatches, lambda mismatch: mismatch.sample):
        moves: list[tuple[Mismatch, list[Difference]]] = [(mismatch, []) for mismatch in group]
        # A run can be slow, and the first often explains everything.
        for results in nudged.results(sample.feed, comparison.patience):
            for mismatch, moved in moves:
                moved.append(compare(sample.expected[mismatch.output], results[mismatch.output]))
            moves = [each for each in moves if not each[0].difference.is_within(each[1], factor=2)]
            if not moves:
                break
        if moves:
            return moves[0][0]
    return None


def _follows_from_ties(pair: Pair, mismatch: Mismatch, results: SiteResults) -> bool:
    outputs = [each for each in pair.original.graph.outputs if each.name == mismatch.output]
    count = sum(n for site, n in results.ties.items() if outputs and ties.depends_on(outputs[0], site))
    return count > 0 and mismatch.difference.count <= count


def _after_mismatch(pair: Pair, comparison: Comparison) -> Verdict:
    """Blames a site, or finds that each is right and that the model itself magnifies their rounding."""
    first = comparison.mismatches[0]
    failed = list(dict.fromkeys(mismatch.sample for mismatch in comparison.mismatches))
    try:
        results = check_sites(
            pair, pair.diff.sites, [sample.feed for sample in failed[:_MOST_FEEDS_TO_BLAME]]
        )
    except CheckFailedError as error:
        raise CheckFailedError(f"{first.message}; {error}") from None
    rest = [each for each in comparison.mismatches if not _follows_from_ties(pair, each, results)]
    if not rest:
        return _verdict_on_sites(
            pair, results, f"Where two scores are tied but for rounding, {first.message}"
        )
    comparison = dataclasses.replace(comparison, mismatches=rest)
    if mismatch := unexplained(pair, comparison, results.rounding, results.steps):
        raise CheckFailedError(f"{mismatch.message}; {_advice(pair, results)}")
    return _verdict_on_sites(
        pair,
        results,
        f"The whole model proves nothing: {first.message}, but the original moves as far when only the last "
        "bits of those results change",
    )


def _advice(pair: Pair, results: SiteResults) -> str:
    if own := {each.operator.name for each in fused_nodes(pair.fused.graph) if not each.operator.built_in}:
        return f"test {', '.join(sorted(own))} with opfuse.testing.check_op"
    if results.unchecked:
        return f"the fault may lie in a site that could not be checked alone ({results.unchecked[0]})"
    if pair.diff.is_incomplete:
        return "the models differ outside the rewritten sites"
    return "no site differs by itself. Leave passes out with --skip, or set what you accept with --rtol and --atol"


def _verify(pair: Pair, inputs: Feed | None, most_weights: float) -> Verdict:
    given = None if inputs is None else interface.conform(pair.fused, inputs)
    try:
        require_room(pair.fused, most_weights)
    except OpfuseError as error:
        return _by_sites(pair, f"{error}{'' if given is None else '; the given inputs were not used'}", None)
    try:
        comparison = compare_models(pair, given)
    except BadInputsError:
        raise
    except OpfuseError as error:
        return _by_sites(pair, str(error), given)
    if comparison.mismatches:
        return _after_mismatch(pair, comparison)
    return _by_sites(pair, comparison.gap, given) if comparison.gap else _by_outputs(pair, comparison)


def _backends(model: ir.Model, with_functions: bool = False) -> list[str]:
    operators = [fused.operator for fused in fused_nodes(model.graph)]
    backends = ["native"]
    # The native back end runs the body where there is no kernel, which leaves the NumPy function unchecked.
    if library.find("bridge") and any(each.body and not each.has_kernel for each in operators):
        backends.append("python")
    if with_functions and operators and all(each.body for each in operators):
        backends.append("portable")
    return backends


def require_same_interface(original: ir.Model, fused: ir.Model) -> None:
    for kind, of in ("inputs", interface.required_inputs), ("outputs", lambda model: model.graph.outputs):
        before, after = (sorted(f"{value.name}" for value in of(model)) for model in (original, fused))
        if before != after:
            raise CheckFailedError(
                f"the models have different {kind}: {', '.join(before)} and {', '.join(after)}"
            )


def verify_rewrite(source: Original, fused: ir.Model, inputs: Feed | None, tolerance: Tolerance) -> Verdict:
    """For `optimize`, which should not take gigabytes unless it is given inputs to run."""
    pair = Pair(source, fused, tolerance, _backends(fused))
    return _verify(pair, inputs, 2**31 if inputs is None else float("inf"))


def verify(
    original: io.ModelSource,
    fused: io.ModelSource,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verdict:
    """Compare two models. Raises CheckFailedError if they differ; the verdict says if they could not be compared.

    With `rtol` or `atol`, an element may be off by `atol + rtol * abs(expected)` and no more.
    """
    plugins.load_installed()
    model = io.load(fused)
    bodies.require_same_authors(model)
    interface.fix_dimensions(model, dims or {})
    infer(model)
    # A stored model's function bodies may be anybody's, so they are run too.
    pair = Pair(original, model, Tolerance(rtol, atol), _backends(model, with_functions=True))
    fused_nodes(pair.original.graph)  # refuses illegal ones
    require_same_interface(pair.original, model)
    verdict = _verify(pair, inputs, float("inf"))
    if narrowed := [f"{name}={size}" for name, size in pair.fixed_sizes.items()]:
        verdict = dataclasses.replace(verdict, detail=f"{verdict.detail}; only for {', '.join(narrowed)}")
    return verdict
