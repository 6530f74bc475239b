"""An entropy, a sum of log-probabilities or an argmax; `support/summaries.py` does the reading."""

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of
from opfuse.core.patterns import Match, op, settings, views
from opfuse.core.rules import Declined, Replacement, rule, without
from opfuse.passes.support.families import Family, family_of
from opfuse.passes.support.formulas import LOGITS, MAX
from opfuse.passes.support.likelihoods import decline_unless_logits, evaluate, logits_of, replace_loss
from opfuse.passes.support.shaping import as_matrix, in_place_of
from opfuse.passes.support.statistics import (
    ARGMAX,
    MAXIMUM,
    SUM_LOGITS,
    SUM_WEIGHTS,
    TOTAL,
    WEIGHTED,
    Request,
    any_target,
)
from opfuse.passes.support.summaries import Kind, Summary

REDUCTION = op.ReduceSum() | op.ReduceMean() | op.ReduceMax() | op.ArgMax() | op.TopK()
# After log-likelihood, whose sites need less, and before loss-tail takes a written-out softmax.
_NODES = 6
_OUTPUTS = {Kind.EXPECTATION: WEIGHTED, Kind.SUM: SUM_LOGITS, Kind.TOTAL: TOTAL}


def _times(b: Builder, value: ir.Value, factor: float) -> ir.Value:
    return value if factor == 1 else b.Neg(value) if factor == -1 else b.Mul(value, float(factor))


def _number(b: Builder, summary: Summary, statistics: Sequence[ir.Value]) -> ir.Value:
    """Each row's sum, or its largest value."""
    terms, total = summary.formula.terms, statistics[TOTAL]
    # The formula is a multiple of the shifted logits, and this.
    rest = evaluate(b, terms + (MAX - LOGITS) * terms.logits, statistics)
    match summary.kind:
        case Kind.EXPECTATION:
            number = b.Add(_times(b, b.Div(statistics[WEIGHTED], total), terms.logits), rest)
        case Kind.SUM:
            number = b.Add(
                _times(b, statistics[SUM_LOGITS], terms.logits), b.Mul(statistics[SUM_WEIGHTS], rest)
            )
        case Kind.TOTAL:
            number = b.Add(total, rest)  # 0, or NaN for a row that is all -inf
        case Kind.LIKELIEST:
            number = b.Add(b.Reciprocal(total), b.Sub(statistics[MAXIMUM], statistics[MAXIMUM]))
        case Kind.LARGEST:
            number = rest
    return _times(b, number, summary.factor)


def _index(b: Builder, summary: Summary, statistics: Sequence[ir.Value]) -> ir.Value:
    if not summary.formula.terms.log_sum:
        return statistics[ARGMAX]
    # One NaN or +inf makes a whole row of probabilities NaN, and then the first class wins.
    return b.Where(b.IsNaN(statistics[TOTAL]), b.constant(0), statistics[ARGMAX])


def _results(
    b: Builder, ruler: Ruler, node: ir.Node, summary: Summary, statistics: Sequence[ir.Value]
) -> Replacement | Declined:
    if node.op_type == "ArgMax":
        return in_place_of(b, ruler, {node.outputs[0]: _index(b, summary, statistics)})
    number = _number(b, summary, statistics)
    if node.op_type == "TopK":
        vectors = zip(node.outputs, (number, _index(b, summary, statistics)), strict=True)
        return in_place_of(b, ruler, {old: new for old, new in vectors if graphs.is_used(old)})
    if not ruler.knows(summary.rows.shape):
        return Declined("the shape of the result cannot be derived from the logits or the labels")
    if node.op_type == "ReduceMean":
        number = b.Div(number, b.cast(ruler.sizes((summary.rows.classes,)), FLOAT32))
    if settings.only_axis(node, "axes") is not None:
        return in_place_of(b, ruler, {node.outputs[0]: number})
    over_rows = b.replay(node, ruler.reshape(number, summary.rows.column_shape))
    return {node.outputs[0]: b.cast(over_rows, dtype_of(node.outputs[0]))}


def _replace_summaries(b: Builder, family: Family) -> Replacement | Declined:
    summaries = family.summaries.values()
    # What a summary leaves open is settled as the first that minds does, so that they share a node.
    weights = next((each.class_weight for each in summaries if each.kind is Kind.SUM), None)
    skips = next((each.skips_masked for each in summaries if each.kind is Kind.EXPECTATION), True)
    built: dict[object, tuple[Ruler, Sequence[ir.Value]]] = {}
    replacement: dict[ir.Value, ir.Value] = {}
    for node, summary in family.summaries.items():
        class_weight = summary.class_weight if summary.kind is Kind.SUM else weights
        skips_masked = summary.skips_masked if summary.kind is Kind.EXPECTATION else skips
        key = summary.formula.source.origin(), class_weight, skips_masked
        if key not in built:
            source = logits_of(b, summary.formula)
            logits = as_matrix(b, source)
            wanted = frozenset(_OUTPUTS.get(each.kind, ARGMAX) for each in summaries)
            vector = class_weight and b.cast(b.as_vector(class_weight), FLOAT32)
            request = Request(any_target(b, logits), wanted, class_weight=vector, skips_masked=skips_masked)
            if declined := request.decline_for_chip(b):
                return declined
            shapes = [source.value, *views.aliases(source.origin().value, views.moved)]
            built[key] = (
                Ruler(b, *(each for each in shapes if each.graph or each is source.value)),
                request.of_logits(b, logits),
            )
        ruler, statistics = built[key]
        if isinstance(answer := _results(b, ruler, node, summary, statistics), Declined):
            return answer
        replacement |= answer
    return replacement


def _replace(b: Builder, family: Family) -> Replacement | Declined:
    objections = [each.objection for each in family.summaries.values()]
    objections += [decline_unless_logits(b, each) for each in family.formulas]
    own = next(filter(None, objections), None) or _replace_summaries(b, family)
    if isinstance(own, Declined):
        return own
    # Each loss gets statistics of its own, which shared-statistics then merges.
    replacement = dict(own)
    for node, formula in family.losses.items():
        if isinstance(more := replace_loss(b, node, formula), Declined):
            return more
        replacement = {**more, **replacement}
    ruler = Ruler(b, *((each.unsliced or each.source).value for each in family.formulas))
    reason = "the probabilities or their logarithms are needed in full anyway: they are also {}"
    return without(family.wide, reason, replacement, ruler)


@rule("logit-statistics", REDUCTION.having("family", lambda match: family_of(match.root), size=_NODES - 1))
def fuse_summaries(match: Match, b: Builder) -> Replacement | Declined:
    """An entropy, a sum or mean of log-probabilities, or an argmax of logits becomes RowStatistics."""
    family: Family = match.found["family"]
    answer = _replace(b, family)
    return (
        dataclasses.replace(answer, also_at=list(family.summaries))
        if isinstance(answer, Declined)
        else answer
    )
