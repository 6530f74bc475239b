"""A formula that takes one class from each row, written with OnlineMaxSum and the fused loss."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, known_shape
from opfuse.core.patterns import Rows, op, views
from opfuse.core.rules import Declined, Replacement, decline_unless_float, other_reader
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.passes.support import formulas
from opfuse.passes.support.formulas import LOG_SUM, LOGITS, MAX, PREDICTED, Formula, Terms
from opfuse.passes.support.labelled_loss import decline_unless_labelled, labelled_loss, row_losses
from opfuse.passes.support.shaping import as_matrix, as_vector, in_place_of

LOSS = op.NegativeLogLikelihoodLoss(
    formulas.rows_equal_to(LOGITS - MAX - LOG_SUM, axis=1)
) | formulas.equal_to(LOG_SUM - PREDICTED, PREDICTED - LOG_SUM)
ANOTHER = LOSS | formulas.equal_to(PREDICTED)


def evaluate(b: Builder, terms: Terms, statistics: Sequence[ir.Value]) -> ir.Value:
    maximum, total, predicted, *_ = statistics
    if terms in (LOG_SUM - PREDICTED, PREDICTED - LOG_SUM):
        [loss] = b.fused(CROSS_ENTROPY_LOSS, maximum, total, predicted)
        return loss if terms == LOG_SUM - PREDICTED else b.Neg(loss)
    # The maximum can dwarf the others, so it comes last.
    parts = (terms.log_sum, b.Log(total)), (terms.predicted, predicted), (terms.max, maximum)
    scaled = [part if factor == 1 else b.Mul(part, b.like(factor, part)) for factor, part in parts if factor]
    return b.Sum(*scaled) if len(scaled) > 1 else scaled[0] if scaled else b.Sub(maximum, maximum)


def _statistics(b: Builder, formula: Formula, logits: ir.Value) -> Sequence[ir.Value]:
    pick = formula.pick
    assert pick is not None
    if pick.flat_index is None:
        return b.fused(ONLINE_MAX_SUM, logits, as_vector(b, pick.labels))
    logit, row, column = pick.stray(b, logits)
    maximum, total, _ = statistics = b.fused(ONLINE_MAX_SUM, logits, column)
    predicted = b.Sub(b.cast(logit, FLOAT32), maximum)
    if formula.picked != LOGITS:
        # A stray logit was shifted with the row that it lies in.
        shift = evaluate(b, formula.picked._replace(logits=0) * formula.picked.logits, statistics)
        predicted = b.Add(predicted, b.Sub(b.Gather(shift, row), shift))
    return maximum, total, predicted


def _flattens(node: ir.Node | None, opset: int) -> bool:
    """Before opset 13, a softmax merges its axis with all the later ones."""
    if opset >= 13 or node is None or not graphs.is_op(node, "LogSoftmax", "Softmax"):
        return False
    return node.attributes.get_int("axis", 1) not in (-1, len(known_shape(node.outputs[0])) - 1)


def decline_unless_logits(b: Builder, formula: Formula) -> Declined | None:
    if declined := decline_unless_float(formula.source.value, "the logits"):
        return declined
    if any(_flattens(value.producer(), b.opset) for value in formula.wide):
        return Declined("this opset's LogSoftmax spans several axes", "export with opset 13 or newer")
    return None


def with_broadcasts(wide: Sequence[ir.Value]) -> list[ir.Value]:
    """The values, and any sum with one that is made only for its shape, as torch.broadcast_tensors exports."""
    sums = (node.outputs[0] for value in wide for node in value.consumers() if graphs.is_op(node, "Add"))
    return list(dict.fromkeys([*wide, *(each for each in sums if not other_reader(each, ()))]))


def logits_of(b: Builder, formula: Formula) -> Rows:
    if formula.unsliced and (selection := formula.source.value.producer()):
        return Rows(b.replay(selection, formula.unsliced.value), formula.source.axis)
    return formula.source


def replace_loss(b: Builder, node: ir.Node, formula: Formula) -> Replacement | Declined:
    pick, source, result = formula.pick, logits_of(b, formula), node.outputs[0]
    if declined := pick.objection if pick else decline_unless_labelled(node):
        return declined
    logits = as_matrix(b, source)
    if pick is None:
        return {result: labelled_loss(b, node, lambda labels: row_losses(b, logits, labels))}
    statistics = _statistics(b, formula, logits)
    wanted = {result: formula.terms, **dict(formula.reductions)}
    ruler = Ruler(b, *views.trail(pick.labels, views.reshaped), source.value)
    return in_place_of(b, ruler, {value: evaluate(b, terms, statistics) for value, terms in wanted.items()})
