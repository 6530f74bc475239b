"""Any spelling of one tensor's cross-entropy or log-likelihood; `support/formulas.py` does the reading."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of, known_shape
from opfuse.core.patterns import Match, Var, op, views
from opfuse.core.rules import (
    WITHOUT_THAT_READER,
    Declined,
    Replacement,
    decline_unless_float,
    rule,
    surviving_reader,
)
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.passes.support import formulas
from opfuse.passes.support.formulas import Formula, Terms
from opfuse.passes.support.labelled_loss import decline_unless_labelled, labelled_loss, row_losses
from opfuse.passes.support.rows import Rows


def _formula(match: Match) -> Formula | None:
    if "scores" in match:
        rows = Rows.of(match["scores"], 1)
        formula = rows and formulas.wide_formula(rows)
        return formula if formula and formula.terms == formulas.LOG_PROBABILITIES else None
    formula = formulas.row_formula(match.root.outputs[0])
    return formula if formula and formula.terms in (formulas.LOSS, formulas.LOG_LIKELIHOOD) else None


PATTERN = (
    op.NegativeLogLikelihoodLoss(Var("scores"))
    | (op.Sub() | op.Add())
    | (op.GatherElements() | op.GatherND() | op.Gather() | op.ReduceSum())
).where(_formula)


def _evaluate(b: Builder, terms: Terms, statistics: Sequence[ir.Value]) -> ir.Value:
    maximum, total, predicted = statistics
    if terms in (formulas.LOSS, formulas.LOG_LIKELIHOOD):
        [loss] = b.fused(CROSS_ENTROPY_LOSS, *statistics)
        return loss if terms == formulas.LOSS else b.Neg(loss)
    # The maximum can dwarf the others, so it comes last.
    parts = (terms.log_sum, b.Log(total)), (terms.predicted, predicted), (terms.max, maximum)
    scaled = [part if factor == 1 else b.Mul(part, b.like(factor, part)) for factor, part in parts if factor]
    return b.Sum(*scaled) if len(scaled) > 1 else scaled[0] if scaled else b.Sub(maximum, maximum)


def _statistics(b: Builder, formula: Formula, logits: ir.Value) -> Sequence[ir.Value]:
    pick = formula.pick
    assert pick is not None
    if pick.flat_index is None:
        return b.fused(ONLINE_MAX_SUM, logits, pick.label_vector(b))
    logit, row, column = pick.stray(b, logits)
    maximum, total, _ = statistics = b.fused(ONLINE_MAX_SUM, logits, column)
    predicted = b.Sub(b.cast(logit, FLOAT32), maximum)
    if formula.picked != formulas.LOGITS:
        # A stray logit was shifted with the row that it lies in.
        shift = _evaluate(
            b, Terms().plus(formula.picked._replace(logits=0), formula.picked.logits), statistics
        )
        predicted = b.Add(predicted, b.Sub(b.Gather(shift, row), shift))
    return maximum, total, predicted


def _flattens(node: ir.Node | None, opset: int) -> bool:
    """Before opset 13, LogSoftmax merges its axis with all the later ones."""
    if opset >= 13 or node is None or not graphs.is_op(node, "LogSoftmax"):
        return False
    return node.attributes.get_int("axis", 1) not in (-1, len(known_shape(node.outputs[0])) - 1)


def _needed_in_full(reader: str) -> Declined:
    return Declined(
        f"the log-probabilities are needed in full anyway: they are also {reader}", WITHOUT_THAT_READER
    )


@rule("log-likelihood", PATTERN, order=50)
def fuse_likelihood(match: Match, b: Builder) -> Replacement | Declined:
    """A pick from a log-softmax, or logsumexp minus a pick, becomes OnlineMaxSum and the fused loss."""
    formula, result = _formula(match), match.root.outputs[0]
    assert formula is not None
    pick, source = formula.pick, formula.source
    if declined := (
        (pick.objection if pick else decline_unless_labelled(match.root))
        or decline_unless_float(source.value, "the logits")
    ):
        return declined
    if any(_flattens(value.producer(), b.opset) for value in formula.wide):
        return Declined("this opset's LogSoftmax spans several axes", "export with opset 13 or newer")

    if formula.unsliced and (selection := source.value.producer()):
        source = Rows(b.replay(selection, formula.unsliced.value), source.axis)
    logits = source.as_matrix(b)
    ruler = Ruler(b, *(views.trail(pick.labels, views.reshaped) if pick else ()), source.value)
    if pick is None:
        replacement = {result: labelled_loss(b, match.root, lambda labels: row_losses(b, logits, labels))}
    else:
        wanted = {result: formula.terms, **dict(formula.reductions)}
        if not all(ruler.knows(known_shape(value)) for value in wanted):
            return Declined("the shape of the loss cannot be derived from the logits or the labels")
        statistics = _statistics(b, formula, logits)
        replacement = {
            value: b.cast(ruler.reshape(_evaluate(b, terms, statistics), known_shape(value)), dtype_of(value))
            for value, terms in wanted.items()
        }
    if reader := surviving_reader(formula.wide, replacement, ignore_shapes=True):
        return _needed_in_full(reader)
    replacement |= ruler.for_shape_readers(formula.wide)
    if reader := surviving_reader(formula.wide, replacement):
        return _needed_in_full(reader)
    return replacement
