"""The head's gradient, which holds no logits where the result does not depend on their maximum."""

import onnx_ir as ir

from opfuse.core.building.adjoints import add_in_columns, filled, only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of
from opfuse.core.operators.operator import FusedNode
from opfuse.core.operators.shifts import Drift
from opfuse.custom_ops import _statistics as statistics
from opfuse.custom_ops import online_max_sum
from opfuse.custom_ops._head import project, through_head
from opfuse.custom_ops._statistics.labels import locate, owns_every_label
from opfuse.custom_ops.linear_cross_entropy_loss_grad import LINEAR_CROSS_ENTROPY_LOSS_GRAD


def bprop(
    b: Builder,
    hidden: ir.Value,
    weight: ir.Value,
    target: ir.Value,
    bias: ir.Value | None,
    out: list[ir.Value],
    dout: list[ir.Value | None],
    *,
    max_cancels: bool = False,
    **shard: int,
) -> list[ir.Value | None]:
    """`max_cancels` says that the result is proven not to depend on the shift; only then are no logits held."""
    maximum, total, _, _, column, _ = out
    of_max, of_total, of_predicted = (each or filled(b, 0, total, FLOAT32) for each in dout[:3])
    owned, _ = locate(b, target, shard["vocab_start_index"], shard["vocab_end_index"])
    # The operator gives (exp(logits - max) / sum - one-hot) * grad. For a plain loss, these are its own grad and sum.
    has_no_target = b.Equal(of_predicted, b.like(0, total))
    grad = b.Where(has_no_target, of_total, b.Neg(of_predicted))
    divisor = b.Where(has_no_target, b.like(1, total), b.Div(grad, of_total))
    operands = (
        b.Or(has_no_target, b.Not(owned)),
        column,
        statistics.shift_for(b, maximum),
        divisor,
        None,
        bias,
    )
    results = list(b.fused(LINEAR_CROSS_ENTROPY_LOSS_GRAD, grad, hidden, weight, *operands))

    of_logits = None if dout[5] is None else b.cast(dout[5], FLOAT32)
    if not max_cancels:
        logits = project(b, hidden, weight, bias)
        share = online_max_sum.gradient_of_max(
            b, total, [of_max, of_total, only_where(b, owned, of_predicted)]
        )
        largest = b.ArgMax(logits, axis=1, keepdims=0)
        of_logits = add_in_columns(b, of_logits or filled(b, 0, logits, FLOAT32), largest, share)
    if of_logits is not None:
        parts = zip(results, through_head(b, of_logits, hidden, weight), strict=False)
        results = [b.cast(b.Add(b.cast(fused, FLOAT32), rest), dtype_of(hidden)) for fused, rest in parts]
    return [results[0], results[1], None, None if bias is None else results[2]]


def drifts(fused: FusedNode) -> list[Drift | None]:
    start, end = fused.attributes["vocab_start_index"], fused.attributes["vocab_end_index"]
    return statistics.drifts(owns_every_label(graphs.operand(fused.node, 2), start, end))
