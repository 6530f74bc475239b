"""Reads what a value means in terms of one tensor of logits, x. With

    max = max(x)        log_sum = log(sum(exp(x - max)))        predicted = x[label] - max

every spelling of a log-softmax comes to x - max - log_sum, and every loss to log_sum - predicted.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import known_shape, shape_of
from opfuse.core.inference.call import GIVE_UP, Call
from opfuse.core.patterns import views
from opfuse.passes.support.picks import Pick, pick_of
from opfuse.passes.support.rows import Rows

_MAX_DEPTH = 12


class Terms(NamedTuple):
    """The coefficient of each quantity."""

    logits: int = 0
    max: int = 0
    log_sum: int = 0
    predicted: int = 0

    def plus(self, other: Terms, factor: int = 1) -> Terms:
        return Terms(*(mine + factor * theirs for mine, theirs in zip(self, other, strict=True)))


LOGITS = Terms(logits=1)
MAX = Terms(max=1)
SHIFTED = Terms(logits=1, max=-1)
LOG_PROBABILITIES = Terms(logits=1, max=-1, log_sum=-1)
LOSS = Terms(log_sum=1, predicted=-1)
LOG_LIKELIHOOD = Terms(log_sum=-1, predicted=1)


@dataclass(frozen=True)
class Formula:
    source: Rows
    terms: Terms = LOGITS
    pick: Pick | None = None
    # What the pick takes its class from.
    picked: Terms = LOGITS
    # The full-size values that were computed from the source on the way, and their views.
    wide: tuple[ir.Value, ...] = ()
    # The per-row values that were computed straight from full-size ones.
    reductions: tuple[tuple[ir.Value, Terms], ...] = ()
    # If the source is a choice of rows that was made after the log-softmax: the logits to make it from.
    unsliced: Rows | None = None

    def plus(self, other: Formula | None, factor: int) -> Formula | None:
        if other is None or other.source != self.source or (self.pick and other.pick):
            return None
        return replace(
            other if other.pick else self,
            terms=self.terms.plus(other.terms, factor),
            wide=self.wide + other.wide,
            reductions=self.reductions + other.reductions,
        )

    def negated(self) -> Formula:
        return replace(self, terms=Terms().plus(self.terms, -1))

    def reduced(self, result: ir.Value, terms: Terms) -> Formula:
        return replace(self, terms=terms, reductions=(*self.reductions, (result, terms)))


def _sum(node: ir.Node, left: Formula | None, right: Formula | None) -> Formula | None:
    return left and left.plus(right, 1 if node.op_type == "Add" else -1)


def _shifted_logits(rows: Rows, depth: int) -> Formula:
    """The rows as logits plus something per row, which no statistic minds."""
    formula = wide_formula(rows, depth)
    return formula if formula.terms.logits == 1 and not formula.pick else Formula(rows.origin())


def _sliced(rows: Rows, node: ir.Node, depth: int) -> Formula | None:
    whole = Rows.of(graphs.operand(node, 0), -1)
    if whole is None or rows.axis != len(rows.shape) - 1 or not whole.chosen_by(node) or depth > _MAX_DEPTH:
        return None
    inner = wide_formula(whole, depth + 1)
    if inner.terms != LOG_PROBABILITIES or inner.unsliced:
        return None
    logits = [each for each in inner.source.aliases() if (each.shape, each.axis) == (whole.shape, whole.axis)]
    return Formula(rows, inner.terms, wide=inner.wide, unsliced=logits[0]) if logits else None


def _computed(rows: Rows, depth: int) -> Formula | None:
    if selection := graphs.producer(rows.value, "Slice", "Gather"):
        return _sliced(rows, selection, depth)
    node = graphs.producer(rows.value, "LogSoftmax", "Neg", "Add", "Sub")
    if node is None or depth > _MAX_DEPTH:
        return None
    first = rows.operand(graphs.operand(node, 0))
    if node.op_type == "LogSoftmax":
        if first is None or first != Rows.of(first.value, node.attributes.get_int("axis", -1)):
            return None
        return replace(_shifted_logits(first, depth + 1), terms=LOG_PROBABILITIES)
    if node.op_type == "Neg":
        inner = first and wide_formula(first, depth + 1)
        # Negated logits are just other logits.
        return inner.negated() if inner and inner.wide else None
    operands = [graphs.operand(node, index) for index in range(2)]
    for one, other in operands[::-1], operands:
        full, column = rows.operand(other), rows.column(one)
        if full and column and (shift := row_formula(column, depth + 1)) and not shift.pick:
            parts = shift, wide_formula(full, depth + 1)
            return _sum(node, *(parts if one is operands[0] else parts[::-1]))
    return None


def wide_formula(rows: Rows, depth: int = 0) -> Formula:
    """The meaning of a full-size value. One that is computed in any other way is a source of its own."""
    trail = list(rows.trail())
    formula = _computed(trail[-1], depth)
    if formula is None:
        return Formula(trail[-1])
    return replace(formula, wide=(*formula.wide, *(each.value for each in trail)))


def _log_of_sum(log: ir.Node, depth: int) -> Formula | None:
    total = graphs.producer(views.origin(graphs.operand(log, 0), views.carried), "ReduceSum")
    summed = total and Rows.reduced_by(total)
    trail = list(summed.trail()) if summed else []
    exp = graphs.producer(trail[-1].value, "Exp") if trail else None
    if exp is None:
        return None
    exponent = wide_formula(Rows(graphs.operand(exp, 0), trail[-1].axis), depth + 1)
    # Without the shift the sum can overflow, and a fused one would not.
    if exponent.terms != SHIFTED:
        return None
    wide = (*exponent.wide, *(each.value for each in trail))
    return replace(exponent, wide=wide).reduced(log.outputs[0], Terms(log_sum=1))


def _leading_rows(part: Rows) -> tuple[Rows, dims.Dim, dims.Dim] | None:
    """If these rows are a run along another tensor's first axis: that tensor, and where the run starts and ends."""
    node = graphs.producer(part.value, "Slice", "Split", "Gather")
    whole = node and Rows.of(graphs.operand(node, 0), part.axis - len(part.shape))
    if not node or not whole or whole.axis == 0:
        return None
    if node.op_type == "Split":
        earlier = [shape_of(each) for each in node.outputs[: part.value.index()]]
        if node.attributes.get_int("axis") or not all(earlier):
            return None
        offset = sum(shape[0] for shape in earlier if shape)
        return whole, offset, offset + part.shape[0]
    if node.op_type == "Gather":
        index = None if node.attributes.get_int("axis", 0) else views.scalar(node.inputs[1])
        return None if index is None else (whole, int(index), int(index) + 1)
    try:
        [(axis, start, _, step)] = Call.of(node).slices()
    except GIVE_UP:
        return None
    return (whole, start, start + part.shape[0]) if (axis, step) == (0, 1) else None


def _joined(concat: ir.Node, depth: int) -> Formula | None:
    """A loop over the batch, unrolled: the same formula for each part of one tensor, in order."""
    whole: Formula | None = None
    reached: dims.Dim = 0
    for value in concat.inputs if concat.attributes.get_int("axis") == 0 else ():
        part = value and row_formula(value, depth + 1)
        run = part and not part.pick and not part.unsliced and _leading_rows(part.source)
        if not part or not run or run[1] != reached:
            return None
        whole = whole or Formula(run[0], part.terms)
        if (whole.source, whole.terms) != (run[0], part.terms):
            return None
        whole, reached = replace(whole, wide=(*whole.wide, *part.wide)), run[2]
    if whole is None or reached != whole.source.shape[0]:
        return None
    return replace(whole, source=whole.source.origin()).reduced(concat.outputs[0], whole.terms)


def row_formula(value: ir.Value, depth: int = 0) -> Formula | None:
    """The meaning of a value with one number per row, if it is made of the statistics alone."""
    result = views.origin(value, views.carried)
    node = result.producer()
    if node is None or node.domain or depth > _MAX_DEPTH or shape_of(result) is None:
        return None
    match node.op_type:
        case "Neg":
            inner = row_formula(graphs.operand(node, 0), depth + 1)
            return inner and inner.negated()
        case "Add" | "Sub":
            left, right = graphs.operand(node, 0), graphs.operand(node, 1)
            first = row_formula(left, depth + 1)
            total = first and _sum(node, first, row_formula(right, depth + 1))
            # [N] - [N, 1] would pair every row with every other.
            is_per_row = total and dims.product(known_shape(result)) == total.source.count
            return total if is_per_row or (total and total.pick and total.pick.objection) else None
        case "Log":
            return _log_of_sum(node, depth)
        case "Concat":
            return _joined(node, depth)
        case "ReduceMax" | "ReduceLogSumExp" if rows := Rows.reduced_by(node):
            formula = _shifted_logits(rows, depth + 1)
            own = Terms(logits=-1, max=1, log_sum=int(node.op_type == "ReduceLogSumExp"))
            return formula.reduced(result, formula.terms.plus(own))
    if (pick := pick_of(node)) is None:
        return None
    formula = wide_formula(pick.rows, depth + 1)
    terms = formula.terms.plus(Terms(logits=-1, max=1, predicted=1), formula.terms.logits)
    formula = replace(formula, pick=pick, picked=formula.terms)
    # A pick from the source itself costs nothing, so it can stay for any other reader.
    return formula.reduced(result, terms) if formula.wide else replace(formula, terms=terms)
