"""The tail of a vocabulary-parallel loss, whatever produced its statistics:

    loss = log(sum) - predicted        softmax = exp(logits - max) / sum

`log(a) - b` is a loss only if `a` also divides such exponentials, or is a sum of them.
"""

from collections.abc import Iterator

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of, known_shape, shape_of
from opfuse.core.patterns import Match, Var, op, through, views
from opfuse.core.rules import Declined, Replacement, decline_unless_float, rule
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.passes.support.rows import Rows, as_vector

LOG_SUM = through(views.reshaped, op.Log(Var("sum"))).named("log")
predicted = Var("predicted")
PATTERN = (
    op.Sub(LOG_SUM, predicted)
    | op.Add(LOG_SUM, op.Neg(predicted))
    | op.Sub(predicted, LOG_SUM).named("negated")
)

EXPONENTIALS = op.Exp(op.Sub(Var("logits"), Var("max")))
SOFTMAX = op.Div(EXPONENTIALS, Var("divisor")) | op.Mul(EXPONENTIALS, op.Reciprocal(Var("divisor")))

# What may stand between one shard's sum and the total. Collectives are in other domains.
_COMBINERS = ("Add", "Sum", "ReduceSum", "Concat", "Split", "Slice", "Gather", "Cast")
_SEARCH_LIMIT = 256


def _is_per_row(column: ir.Value, logits: ir.Value) -> bool:
    rows = Rows.of(logits, -1)
    return rows is not None and rows.has_column(column)


def _softmaxes(total: ir.Value) -> Iterator[Match]:
    columns = views.aliases(views.origin(total, views.reshaped), views.reshaped)
    readers = [node for column in columns for node in column.consumers()]
    readers += [
        node for each in readers if each.op_type == "Reciprocal" for node in each.outputs[0].consumers()
    ]
    for node in dict.fromkeys(readers):
        if node.graph is None or not node.outputs:
            continue
        for match in SOFTMAX.matches(node.outputs[0]):
            logits = match["logits"]
            if match["divisor"] in columns and all(
                _is_per_row(match[name], logits) for name in ("max", "divisor")
            ):
                yield match


def _summed_exponentials(total: ir.Value) -> Match | None:
    pending = [total]
    for value in pending:
        node = views.origin(value, views.reshaped).producer()
        if node is None or len(pending) > _SEARCH_LIMIT:
            continue
        match = EXPONENTIALS.first(graphs.operand(node, 0)) if graphs.is_op(node, "ReduceSum") else None
        if match is not None and _is_per_row(match["max"], match["logits"]):
            return match
        if node.domain or node.op_type in _COMBINERS:
            pending.extend(each for each in node.inputs if each is not None and each not in pending)
    return None


def _as_rows(b: Builder, value: ir.Value) -> ir.Value:
    return b.cast(as_vector(b, value), FLOAT32)


@rule("loss-tail", PATTERN, order=60)
def fuse_tail(match: Match, b: Builder) -> Replacement | Declined:
    """log(sum) - predicted, with exp(logits - max) / sum where it exists, becomes the fused loss."""
    total, result = match["sum"], match.root.outputs[0]
    softmaxes = [each for each in _softmaxes(total) if each.root.graph is match.root.graph]
    evidence = softmaxes[0] if softmaxes else _summed_exponentials(total)
    if evidence is None:
        return Declined("the logarithm's operand is not known to be a softmax's row sum", lookalike=True)
    if declined := decline_unless_float(total, "the sum") or decline_unless_float(
        match["predicted"], "the logit"
    ):
        return declined
    rows = dims.product(known_shape(total))
    if (
        shape_of(match["predicted"]) != shape_of(match["log"])
        or dims.product(known_shape(evidence["max"])) != rows
    ):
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
    replacement = {result: b.cast(b.reshape_like(loss, match["predicted"]), dtype_of(total))}
    for each, (_, softmax) in zip(softmaxes, outputs[: len(softmaxes)], strict=True):
        logits = views.origin(each["logits"], views.widened)
        replacement[each.root.outputs[0]] = b.cast(b.reshape_like(softmax, logits), dtype_of(total))
    return replacement
