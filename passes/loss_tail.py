"""The tail of a vocabulary-parallel loss, whatever produced its statistics:

    loss = log(sum) - predicted        softmax = exp(logits - max) / sum

`log(a) - b` is a loss only if `a` also divides such exponentials, or is a sum of them.
"""

import itertools

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.facts import FLOAT32, dtype_of, known_shape, shape_of
from opfuse.core.patterns import Match, Var, column, op, rows, through, views
from opfuse.core.rules import Declined, Replacement, decline_unless_float, rule
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.passes.support.shaping import as_vector

LOG_SUM = through(views.reshaped, op.Log(Var("sum"))).named("log")
LOSS = LOG_SUM - Var("predicted") | (Var("predicted") - LOG_SUM).named("negated")
EXPONENTIALS = op.Exp(rows("logits") - column(Var("max")))
SOFTMAX = (EXPONENTIALS / column(Var("divisor"))).where(
    lambda match: shape_of(match.result) == shape_of(match["logits"])
)

# What may stand between one shard's sum and the total. Collectives are in other domains.
_COMBINERS = ("Add", "Sum", "ReduceSum", "Concat", "Split", "Slice", "Gather", "Cast")
_SEARCH_LIMIT = 256


def _softmaxes(loss: Match) -> list[Match]:
    """Each shard's softmax that the loss's sum divides, directly or through its reciprocal."""
    columns = list(views.aliases(views.origin(loss["sum"], views.reshaped), views.reshaped))
    results = [value for each in columns for node in each.consumers() for value in node.outputs]
    results += [value for each in results for node in each.consumers() for value in node.outputs]
    matches = (next(SOFTMAX.matches(value), None) for value in dict.fromkeys(results))
    return [
        each for each in matches if each and each["divisor"] in columns and each.root.graph is loss.root.graph
    ]


def _summed_exponentials(total: ir.Value) -> Match | None:
    pending = [total]
    for value in itertools.islice(pending, _SEARCH_LIMIT):
        source = views.origin(value, views.reshaped)
        if match := op.ReduceSum(EXPONENTIALS).first(source):
            return match
        if (node := source.producer()) and (node.domain or node.op_type in _COMBINERS):
            pending.extend(each for each in node.inputs if each is not None and each not in pending)
    return None


def _as_rows(b: Builder, value: ir.Value) -> ir.Value:
    return b.cast(as_vector(b, value), FLOAT32)


@rule("loss-tail", LOSS.having("softmaxes", _softmaxes, size=EXPONENTIALS.size + 1))
def fuse_tail(match: Match, b: Builder) -> Replacement | Declined:
    """log(sum) - predicted, with exp(logits - max) / sum where it exists, becomes the fused loss."""
    total, softmaxes = match["sum"], match.found["softmaxes"]
    evidence = softmaxes[0] if softmaxes else _summed_exponentials(total)
    if evidence is None:
        return Declined("the logarithm's operand is not known to be a softmax's row sum", lookalike=True)
    if declined := decline_unless_float(total, "the sum") or decline_unless_float(
        match["predicted"], "the logit"
    ):
        return declined
    if shape_of(match["predicted"]) != shape_of(match["log"]) or dims.product(
        known_shape(evidence["max"])
    ) != dims.product(known_shape(total)):
        return Declined(
            "the maximum, the sum and the predicted logit are not proven to have the same rows",
            "give the logits and the labels the same dimension names when exporting, or fix both with --dim",
        )

    shared = _as_rows(b, total), _as_rows(b, match["predicted"]), None, None
    outputs = [
        b.fused(
            CROSS_ENTROPY_LOSS,
            _as_rows(b, each["max"]),
            *shared,
            b.as_matrix(views.origin(each["logits"], views.widened)) if softmaxes else None,
        )
        for each in softmaxes or [evidence]
    ]
    loss = b.Neg(outputs[0][0]) if "negated" in match else outputs[0][0]
    replacement = {match.result: b.cast(b.reshape_like(loss, match["predicted"]), dtype_of(total))}
    for each, (_, softmax) in zip(softmaxes, outputs[: len(softmaxes)], strict=True):
        logits = views.origin(each["logits"], views.widened)
        replacement[each.result] = b.cast(b.reshape_like(softmax, logits), dtype_of(total))
    return replacement
