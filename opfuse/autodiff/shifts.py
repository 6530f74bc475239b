"""Proves that a result does not depend on what was subtracted from each row of logits.

Row statistics are taken after subtracting the row's maximum. Subtracting d more would turn (max, sum,
predicted) into (max + d, sum * exp(-d), predicted - d). If the result stays the same, no gradient falls
to the maximum, and finding the largest logit again can be skipped.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import shape_of
from opfuse.core.operators.operator import DOMAIN, FusedNode
from opfuse.core.patterns import views
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM, owns_every_label
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM, WHOLE_VOCABULARY

STATISTICS = (ONLINE_MAX_SUM, LINEAR_ONLINE_MAX_SUM)


class _Change(NamedTuple):
    """A value v becomes v + added * d, or v * exp(scaled * d)."""

    added: int = 0
    scaled: int = 0


_SAME = _Change()


def _passed_on(value: ir.Value) -> ir.Value | None:
    cast = graphs.producer(value, "Cast")
    return cast.inputs[0] if cast else views.reshaped(value)


def _is_zero(value: ir.Value | None) -> bool:
    node = graphs.producer(value, "Sub")
    return node is not None and len({views.origin(graphs.operand(node, i), _passed_on) for i in (0, 1)}) == 1


def _after(node: ir.Node, changes: Sequence[_Change]) -> list[_Change | None]:
    """How each output changes, or None if that is not known."""
    first, second, *_ = *changes, _SAME
    if (node.domain, node.op_type) == (DOMAIN, CROSS_ENTROPY_LOSS.name):
        maximum, total, predicted = changes[:3]
        if maximum.scaled or total.added or predicted.scaled or any(each != _SAME for each in changes[3:]):
            return []
        return [_Change(total.scaled - predicted.added), _SAME if maximum.added == -total.scaled else None]
    if node.domain:
        return []
    if _passed_on(node.outputs[0]) is node.inputs[0]:
        return [first]
    # Rows must meet their own counterparts, so nothing that changes may be broadcast.
    shape = shape_of(node.outputs[0])
    if shape is None or any(
        v and c != _SAME and shape_of(v) != shape for v, c in zip(node.inputs, changes, strict=True)
    ):
        return []
    sign = -1 if node.op_type in ("Sub", "Div") else 1
    match node.op_type:
        case "Add" if second == _SAME and _is_zero(node.inputs[1]):
            return [first]
        case "Add" | "Sub" if not first.scaled and not second.scaled:
            return [_Change(added=first.added + sign * second.added)]
        case "Mul" | "Div" if not first.added and not second.added:
            return [_Change(scaled=first.scaled + sign * second.scaled)]
        case "Neg":
            return [_Change(-first.added, first.scaled)]
        case "Log" if not first.added:
            return [_Change(added=first.scaled)]
        case "Exp" if not first.scaled:
            return [_Change(scaled=first.added)]
        case "Pow" if not second.scaled and math.isclose(
            views.scalar(node.inputs[0]) or 0, math.e, rel_tol=1e-7
        ):
            return [_Change(scaled=second.added)]
    return []


def max_cancels(fused: FusedNode, path: Sequence[ir.Node], result: ir.Value) -> bool:
    """`path` holds the nodes that lead to the result, in order."""
    start, end = fused.attributes["vocab_start_index"], fused.attributes["vocab_end_index"]
    target = graphs.operand(fused.node, 1 if fused.operator is ONLINE_MAX_SUM else 2)
    # Where the target lies in another shard, predicted is 0 whatever is subtracted.
    predicted = _Change(added=-1) if end == WHOLE_VOCABULARY or owns_every_label(target, start, end) else None
    statistics = _Change(added=1), _Change(scaled=-1), predicted
    known: dict[ir.Value | None, _Change | None] = dict(zip(fused.node.outputs, statistics, strict=False))
    for node in path:
        changes = [known.get(value, _SAME) for value in node.inputs]
        if any(each != _SAME for each in changes):
            after = [] if None in changes else _after(node, list(filter(None, changes)))
            known.update(
                {value: after[i] if i < len(after) else None for i, value in enumerate(node.outputs)}
            )
    return known.get(result, _SAME) == _SAME
