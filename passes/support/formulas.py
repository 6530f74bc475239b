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
from opfuse.core.patterns import ROW, Match, Pattern, Rows, Var, op, rows, through, views
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.passes.support.picks import Pick, pick_of

_MAX_DEPTH = 12


class Terms(NamedTuple):
    """The coefficient of each quantity."""

    logits: int = 0
    max: int = 0
    log_sum: int = 0
    predicted: int = 0

    def __add__(self, other: Terms) -> Terms:  # type: ignore[override]
        return Terms(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def __mul__(self, factor: int) -> Terms:  # type: ignore[override]
        return Terms(*(factor * each for each in self))

    def __sub__(self, other: Terms) -> Terms:
        return self + other * -1


LOGITS, MAX, LOG_SUM, PREDICTED = Terms(logits=1), Terms(max=1), Terms(log_sum=1), Terms(predicted=1)
LOG_PROBABILITIES = LOGITS - MAX - LOG_SUM

_LOG_OF_SUM = op.Log(through(views.carried, op.ReduceSum(rows("exponentials", op.Exp(rows("x"))), axes=ROW)))
_REDUCTION = op.ReduceMax(rows("x"), axes=ROW) | op.ReduceLogSumExp(rows("x"), axes=ROW)
_STATISTICS = op.fused(ONLINE_MAX_SUM, rows("x", full=False))
_LOG_OF_FUSED_SUM = op.Log(through(views.carried, _STATISTICS[1]))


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
        if other is None or not other.source.is_same(self.source) or (self.pick and other.pick):
            return None
        return replace(
            other if other.pick else self,
            terms=self.terms + other.terms * factor,
            wide=self.wide + other.wide,
            reductions=self.reductions + other.reductions,
        )

    def negated(self) -> Formula:
        return replace(self, terms=self.terms * -1)

    def reduced(self, result: ir.Value, terms: Terms) -> Formula:
        return replace(self, terms=terms, reductions=(*self.reductions, (result, terms)))


def _sum(node: ir.Node, left: Formula | None, right: Formula | None) -> Formula | None:
    return left and left.plus(right, -1 if node.op_type == "Sub" else 1)


def shifted_logits(rows: Rows, depth: int) -> Formula:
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
    views_of_source = views.aliases(inner.source.value, views.moved)
    alike = (Rows(each, whole.axis) for each in views_of_source if shape_of(each) == whole.shape)
    logits = next(filter(inner.source.is_same, alike), None)
    return Formula(rows, inner.terms, wide=inner.wide, unsliced=logits) if logits else None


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
        return replace(shifted_logits(first, depth + 1), terms=LOG_PROBABILITIES)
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


def _log_of_sum(result: ir.Value, depth: int) -> Formula | None:
    if match := _LOG_OF_FUSED_SUM.first(result):
        return Formula(match.rows("x").origin(), LOG_SUM)
    if (match := _LOG_OF_SUM.first(result)) is None:
        return None
    exponent = wide_formula(match.rows("x"), depth + 1)
    # Without the shift the sum can overflow, and a fused one would not.
    if exponent.terms != LOGITS - MAX:
        return None
    wide = (*exponent.wide, *(each.value for each in match.rows("exponentials").trail()))
    return replace(exponent, wide=wide).reduced(result, LOG_SUM)


def _leading_rows(part: Rows) -> tuple[Rows, dims.Dim, dims.Dim] | None:
    """If these rows are a run along another tensor's first axis: that tensor, and where the run starts and ends."""
    node = graphs.producer(part.value, "Slice", "Split", "Gather")
    if node is None:
        return None
    whole, run = Rows.of(graphs.operand(node, 0), part.from_end), part.run_along(node)
    return (whole, run[1], run[2]) if whole and whole.axis != 0 and run and run[0] == 0 else None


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
    if node is None or depth > _MAX_DEPTH or shape_of(result) is None:
        return None
    if node.domain:
        maximum = _STATISTICS.first(result)
        return Formula(maximum.rows("x").origin(), MAX) if maximum else None
    match node.op_type:
        case "Neg":
            inner = row_formula(graphs.operand(node, 0), depth + 1)
            return inner and inner.negated()
        case "Add" | "Sub" | "Sum" if len(node.inputs) == 2:
            left, right = graphs.operand(node, 0), graphs.operand(node, 1)
            first = row_formula(left, depth + 1)
            total = first and _sum(node, first, row_formula(right, depth + 1))
            # [N] - [N, 1] would pair every row with every other.
            is_per_row = total and dims.product(known_shape(result)) == total.source.count
            return total if is_per_row or (total and total.pick and total.pick.objection) else None
        case "Log":
            return _log_of_sum(result, depth)
        case "Concat":
            return _joined(node, depth)
        case "ReduceMax" | "ReduceLogSumExp" if reduction := _REDUCTION.first(result):
            formula = shifted_logits(reduction.rows("x"), depth + 1)
            own = MAX if node.op_type == "ReduceMax" else MAX + LOG_SUM
            return formula.reduced(result, formula.terms - LOGITS + own)
    if (pick := pick_of(node)) is None:
        return None
    formula = wide_formula(pick.rows, depth + 1)
    terms = formula.terms + (MAX + PREDICTED - LOGITS) * formula.terms.logits
    formula = replace(formula, pick=pick, picked=formula.terms)
    # A pick from the source itself costs nothing, so it can stay for any other reader.
    return formula.reduced(result, terms) if formula.wide else replace(formula, terms=terms)


# Spelled out, a loss is a maximum, a subtraction, Exp, a sum, Log, a pick and another subtraction.
_NODES = 7
_LAST_NODE = (
    op.Sub() | op.Add() | op.Sum() | op.GatherElements() | op.GatherND() | op.Gather() | op.ReduceSum()
)


def equal_to(*accepted: Terms) -> Pattern:
    """A value with one number per row that comes to any of these. It binds its Formula as "formula"."""

    def read(match: Match) -> Formula | None:
        formula = row_formula(match.result)
        return formula if formula and formula.terms in accepted else None

    return _LAST_NODE.having("formula", read, size=_NODES - 1)


def rows_equal_to(terms: Terms, axis: int) -> Pattern:
    """The same for a full-size value whose classes lie along the axis."""

    def read(match: Match) -> Formula | None:
        found = Rows.of(match["scores"], axis)
        formula = wide_formula(found) if found else None
        return formula if formula and formula.terms == terms else None

    return Var("scores").having("formula", read, size=_NODES - 1)
