"""The gradient of all row statistics. With s = z - max and e = exp(s), five numbers per row give it:

dL/dz = e * (of_total + of_weighted * (1 + s)) + of_sum * class_weight
        + of_predicted * onehot(target) + of_largest * onehot(argmax)
"""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.adjoints import filled, only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import FLOAT32
from opfuse.custom_ops._statistics import ALL_STATISTICS, in_nodes, shift_for
from opfuse.custom_ops._statistics.arithmetic import Arithmetic, T, times
from opfuse.custom_ops._statistics.cap import Cap

COEFFICIENTS = "of_total", "of_weighted", "of_sum", "of_predicted", "of_largest"
# From here down, exp gives exactly 0.
UNDERFLOW = -200.0


def coefficients(
    a: Arithmetic[T], statistics: Sequence[T], douts: Sequence[T], owned: T | None = None
) -> tuple[T, T, T, T, T]:
    """From the statistics and their gradients, in the order of the outputs.

    `owned` says whether each row's target lies among the logits, if not all do.
    """
    _, total, _, weighted, _, sum_weights, *_ = statistics
    of_max, of_total, of_predicted, of_weighted, of_sum, *_ = douts
    if owned is not None:
        of_predicted = a.only_where(owned, of_predicted)
    of_powers = a.add(times(a, of_total, total), times(a, of_weighted, a.add(total, weighted)))
    of_shifted = a.add(of_powers, a.add(of_predicted, times(a, of_sum, sum_weights)))
    # The maximum is subtracted from every logit, except in a row that is all -inf.
    of_largest = a.subtract(of_max, a.only_where(a.is_nonzero(total), of_shifted))
    return of_total, of_weighted, of_sum, of_predicted, of_largest


def coefficients_in_nodes(
    b: Builder, out: Sequence[ir.Value], dout: Sequence[ir.Value | None], owned: ir.Value | None
) -> Sequence[ir.Value]:
    douts = [each or filled(b, 0, out[0], FLOAT32) for each in dout[: len(ALL_STATISTICS)]]
    return coefficients(in_nodes(b), out, douts, owned)


def is_active(b: Builder, factors: Sequence[ir.Value]) -> ir.Value:
    """[rows, 1]: false where all coefficients are 0. Such a row has no gradient, even if it holds NaN."""
    idle = b.Equal(factors[0], 0)
    for each in factors[1:]:
        idle = b.And(idle, b.Equal(each, 0))
    return b.unsqueeze(b.Not(idle), [1])


def _shifted(b: Builder, logits: ir.Value, maximum: ir.Value) -> ir.Value:
    return b.Sub(logits, b.unsqueeze(shift_for(b, maximum), [1]))


def of_raw_logits(
    b: Builder,
    raw: ir.Value,
    class_weight: ir.Value | None,
    maximum: ir.Value,
    columns: Sequence[ir.Value],
    factors: Sequence[ir.Value],
    cap: Cap,
) -> ir.Value:
    """The formula in standard nodes. `columns` has the target's and the argmax's, as int64, which may be none's."""
    logits = cap.of_value(b, raw)
    shifted = b.Max(_shifted(b, logits, maximum), UNDERFLOW)
    of_total, of_weighted, of_sum, *of_columns = (b.unsqueeze(each, [1]) for each in factors)
    result = b.Mul(b.Exp(shifted), b.Add(b.Add(of_total, of_weighted), b.Mul(of_weighted, shifted)))
    result = b.Add(result, of_sum if class_weight is None else b.Mul(of_sum, class_weight))
    classes = b.Range(b.constant(0), b.Gather(b.Shape(raw), b.constant(1)), b.constant(1))
    for column, amount in zip(columns, of_columns, strict=True):
        result = b.Add(result, only_where(b, b.Equal(b.unsqueeze(column, [1]), classes), amount))
    return only_where(b, is_active(b, factors), cap.back_through_value(b, result, logits))


def of_class_weight(
    b: Builder, raw: ir.Value, maximum: ir.Value, dout: Sequence[ir.Value | None], cap: Cap
) -> ir.Value:
    """It holds the logits, but its nodes stay only if that gradient is asked for."""
    of_sum, of_weights = (b.unsqueeze(each or filled(b, 0, maximum, FLOAT32), [1]) for each in dout[4:6])
    terms = times(in_nodes(b), of_sum, _shifted(b, cap.of_value(b, raw), maximum))
    return b.reduce("ReduceSum", b.Add(terms, of_weights), [0])
