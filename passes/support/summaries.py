"""Reads what a reduction over the classes takes from logits, besides one label's logit.

With f for any formula of `formulas.py`, and p for the softmax of the same logits, these are
sum(p * f), as in an entropy; sum(w * f), as in label smoothing; sum(exp(x - max)); and where f or p is largest.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import known_shape, shape_of
from opfuse.core.patterns import ROW, Match, Rows, column, op, rows, settings, through, views
from opfuse.core.rules import Declined
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.passes.support.caps import is_moderate
from opfuse.passes.support.formulas import (
    LOG_PROBABILITIES,
    LOGITS,
    MAX,
    Formula,
    shifted_logits,
    wide_formula,
)

REDUCTIONS = "ReduceSum", "ReduceMean", "ReduceMax", "ArgMax", "TopK"
# Below this log-probability, a float32 probability is 0.
_UNDERFLOW = -104.0
_TOTAL = op.ReduceSum(rows("summed"), axes=ROW)
_QUOTIENT = rows("exponentials") / column(through(views.carried, _TOTAL))
_LOG_OF_SOFTMAX = Declined(
    "the Log of a softmax is -inf wherever the softmax underflows, which the fused statistics would not be",
    "take log_softmax of the logits",
)


class Kind(enum.Enum):
    EXPECTATION = enum.auto()
    SUM = enum.auto()
    TOTAL = enum.auto()
    LARGEST = enum.auto()
    LIKELIEST = enum.auto()


@dataclass(frozen=True)
class Summary:
    kind: Kind
    # The reduction's operand, with the axis of its classes.
    rows: Rows
    formula: Formula
    factor: float = 1.0
    class_weight: ir.Value | None = None
    # Whether a logit of -inf adds 0 to an expectation, and not NaN.
    skips_masked: bool = False
    objection: Declined | None = None


def _seen_as(formula: Formula, *computed: Rows) -> Formula:
    return replace(formula, wide=(*formula.wide, *(each.value for one in computed for each in one.trail())))


def _operands(result: Rows, *op_types: str) -> list[Rows | None]:
    """The operands of the node that made these rows, if it is of such a type. One that is not full-size is None."""
    made = result.origin()
    node = graphs.producer(made.value, *op_types)
    return [made.operand(each) for each in node.inputs if each] if node else []


def _exponent(exponentials: Rows) -> Formula | None:
    inner = next(iter(_operands(exponentials, "Exp")), None)
    return _seen_as(wide_formula(inner), exponentials) if inner else None


def _softmax_of(probabilities: Rows) -> Formula | None:
    """The log-probabilities of which these are the exponentials."""
    made = probabilities.origin()
    if node := graphs.producer(made.value, "Softmax"):
        logits = Rows.of(graphs.operand(node, 0), node.attributes.get_int("axis", -1))
        found = shifted_logits(logits, 1) if logits and logits.axis == made.axis else None
    elif match := next(_QUOTIENT.bind(made.value, Match(place=(None, made.from_end))), None):
        found = _exponent(match.rows("exponentials"))
        if (
            not found
            or found.terms != LOGITS - MAX
            or not match.rows("summed").is_same(match.rows("exponentials"))
        ):
            return None
    elif (found := _exponent(probabilities)) and found.terms != LOG_PROBABILITIES:
        return None
    return found and replace(_seen_as(found, probabilities), terms=LOG_PROBABILITIES)


def _log_of_softmax(logarithms: Rows) -> Formula | None:
    inner = next(iter(_operands(logarithms, "Log")), None)
    node = inner and inner.origin().value.producer()
    if inner and node and node.op_type == CROSS_ENTROPY_LOSS.name and inner.origin().value.index() == 1:
        return Formula(inner, LOG_PROBABILITIES, wide=(inner.value,))
    return _softmax_of(inner) if inner else None


def _unclamped(clamped: Rows) -> Formula | None:
    """Log-probabilities behind a lower bound that only those of probability 0 can reach."""
    made = clamped.origin()
    node = graphs.producer(made.value, "Clip", "Max")
    if node is None or (node.op_type == "Max" and len(node.inputs) != 2):
        return None
    first, bound = graphs.operand(node, 0), graphs.optional_operand(node, 1)
    if node.op_type == "Max" and bound and views.scalar(first) is not None:
        first, bound = bound, first
    lowest, inner = views.scalar(bound), made.operand(first)
    if (
        not inner
        or lowest is None
        or not -math.inf < lowest <= _UNDERFLOW
        or graphs.optional_operand(node, 2)
    ):
        return None
    formula = wide_formula(inner)
    return _seen_as(formula, clamped) if formula.terms == LOG_PROBABILITIES else None


def _scaled(result: Rows) -> Iterator[tuple[Rows, float, tuple[Rows, ...]]]:
    """The rows as a multiple of themselves, and of each operand behind a Neg or a constant factor."""
    factor, crossed = 1.0, tuple[Rows, ...]()
    while True:
        yield result, factor, crossed
        made = result.origin()
        node = graphs.producer(made.value, "Neg", "Mul", "Div")
        if node is None or len(crossed) > 3:
            return
        first, other = graphs.operand(node, 0), graphs.optional_operand(node, 1)
        if node.op_type == "Mul" and other and views.scalar(first) is not None:
            first, other = other, first
        number, inner = views.scalar(other) if other else -1.0, made.operand(first)
        if not number or not is_moderate(number) or inner is None:
            return
        factor *= 1 / number if node.op_type == "Div" else number
        result, crossed = inner, (*crossed, result)


def _expectation(whole: Rows, weights: Rows, values: Rows) -> Summary | None:
    for probabilities, factor, crossed in _scaled(weights):
        if (softmax := _softmax_of(probabilities)) is None:
            continue
        for inner, more, others in _scaled(values):
            clamped, logarithm = _unclamped(inner), _log_of_softmax(inner)
            formula = clamped or logarithm or wide_formula(inner)
            if formula.source.is_same(softmax.source):
                formula = _seen_as(replace(formula, wide=formula.wide + softmax.wide), *crossed, *others)
                objection = _LOG_OF_SOFTMAX if logarithm else None
                return Summary(
                    Kind.EXPECTATION, whole, formula, factor * more, None, bool(clamped), objection
                )
    return None


def _plain_sum(whole: Rows, summed: Rows, class_weight: ir.Value | None = None) -> Summary | None:
    for inner, factor, crossed in _scaled(summed):
        logarithm = _log_of_softmax(inner)
        if (formula := logarithm or wide_formula(inner)).terms.log_sum:
            objection = _LOG_OF_SOFTMAX if logarithm else None
            return Summary(
                Kind.SUM, whole, _seen_as(formula, *crossed), factor, class_weight, False, objection
            )
    return None


def _product(whole: Rows, product: Rows) -> Summary | None:
    made = product.origin()
    if (node := graphs.producer(made.value, "Mul")) is None:
        return None
    per_class = tuple(dim if axis == made.axis else 1 for axis, dim in enumerate(made.shape))
    pair = graphs.operand(node, 0), graphs.operand(node, 1)
    orders = [(one, made.operand(one), made.operand(other)) for one, other in (pair, pair[::-1])]
    found = (_expectation(whole, weights, values) for _, weights, values in orders if weights and values)
    weighted = (
        _plain_sum(whole, values, one)
        for one, _, values in orders
        if values and made.padded(one) == per_class
    )
    return next(filter(None, found), None) or next(filter(None, weighted), None)


def _sum_of(whole: Rows) -> Summary | None:
    for inner, factor, crossed in _scaled(whole):
        if found := _product(whole, inner):
            return replace(
                found, formula=_seen_as(found.formula, inner, *crossed), factor=found.factor * factor
            )
    if (exponent := _exponent(whole)) and exponent.terms == LOGITS - MAX:
        return Summary(Kind.TOTAL, whole, exponent)
    return _plain_sum(whole, whole)


def _largest(node: ir.Node, whole: Rows) -> Summary | None:
    is_top = node.op_type == "TopK"
    if is_top and (
        known_shape(node.outputs[1])[whole.axis] != 1 or not node.attributes.get_int("largest", 1)
    ):
        return None
    objection = None
    if node.attributes.get_int("select_last_index"):
        objection = Declined("the ArgMax takes the last of equal logits, and the fused one the first")
    if softmax := _softmax_of(whole):
        return Summary(Kind.LIKELIEST, whole, softmax, objection=objection)
    return Summary(Kind.LARGEST, whole, shifted_logits(whole, 0), objection=objection)


def summary_of(node: ir.Node) -> Summary | None:
    if not graphs.is_op(node, *REDUCTIONS) or any(shape_of(each) is None for each in node.outputs):
        return None
    operand = graphs.operand(node, 0)
    if node.op_type in ("ArgMax", "TopK"):
        whole = Rows.of(operand, node.attributes.get_int("axis", 0 if node.op_type == "ArgMax" else -1))
        return _largest(node, whole) if whole else None
    # A sum over the rows too is a sum of the rows' sums.
    along = [
        each for axis in reversed(settings.setting(node, "axes") or ()) if (each := Rows.of(operand, axis))
    ]
    if node.op_type == "ReduceMax":
        return _largest(node, along[0]) if len(along) == 1 else None
    found = next(filter(None, map(_sum_of, along)), None)
    return found or (Summary(Kind.SUM, along[0], shifted_logits(along[0], 0)) if along else None)
