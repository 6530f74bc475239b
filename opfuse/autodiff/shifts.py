"""Proves that a result does not depend on what was subtracted from each row of logits.

Row statistics are taken after subtracting the row's maximum. Each has a drift, which says what it would
be had more been subtracted. If the drifts cancel on the way to the result, no gradient falls to the
maximum, and finding the largest logit again can be skipped.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import shape_of
from opfuse.core.operators.operator import DOMAIN, OPERATORS, FusedNode
from opfuse.core.operators.shifts import STEADY, Drift
from opfuse.core.patterns import views


def _passed_on(value: ir.Value) -> ir.Value | None:
    cast = graphs.producer(value, "Cast")
    return cast.inputs[0] if cast else views.reshaped(value)


def _is_zero(value: ir.Value | None) -> bool:
    node = graphs.producer(value, "Sub")
    return node is not None and len({views.origin(graphs.operand(node, i), _passed_on) for i in (0, 1)}) == 1


def _after(node: ir.Node, changes: Sequence[Drift]) -> list[Drift | None]:
    """How each output changes, or None if that is not known."""
    first, second, *_ = *changes, STEADY
    if node.domain:
        operator = OPERATORS.get(node.op_type) if node.domain == DOMAIN else None
        if operator is None or operator.shift.passes_on is None:
            return []
        absent = [STEADY] * (len(operator.inputs) - len(changes))
        return list(operator.shift.passes_on(*changes, *absent))
    if _passed_on(node.outputs[0]) is node.inputs[0]:
        return [first]
    # Rows must meet their own counterparts, so nothing that changes may be broadcast.
    shape = shape_of(node.outputs[0])
    if shape is None or any(
        v and c != STEADY and shape_of(v) != shape for v, c in zip(node.inputs, changes, strict=True)
    ):
        return []
    sign = -1 if node.op_type in ("Sub", "Div") else 1
    match node.op_type:
        case "Add" if second == STEADY and _is_zero(node.inputs[1]):
            return [first]
        case "Add" | "Sub" if not first.scaled and not second.scaled:
            return [Drift(added=first.added + sign * second.added)]
        case "Mul" | "Div" if not first.added and not second.added:
            return [Drift(scaled=first.scaled + sign * second.scaled)]
        # A row that is all -inf has no gradient to get wrong.
        case "Max" if len(changes) == 2 and views.scalar(node.inputs[1]) == np.finfo(np.float32).min:
            return [first]
        case "Neg":
            return [Drift(-first.added, first.scaled)]
        case "Log" if not first.added:
            return [Drift(added=first.scaled)]
        case "Exp" if not first.scaled:
            return [Drift(scaled=first.added)]
        # Models that earlier releases fused have a power of e for that Exp.
        case "Pow" if not second.scaled and math.isclose(
            views.scalar(node.inputs[0]) or 0, math.e, rel_tol=1e-7
        ):
            return [Drift(scaled=second.added)]
    return []


def max_cancels(fused: FusedNode, path: Sequence[ir.Node], result: ir.Value) -> bool:
    """`path` holds the nodes that lead to the result, in order."""
    starts = fused.operator.shift.starts
    assert starts is not None
    known: dict[ir.Value | None, Drift | None] = dict(zip(fused.node.outputs, starts(fused), strict=False))
    for node in path:
        changes = [known.get(value, STEADY) for value in node.inputs]
        if any(each != STEADY for each in changes):
            after = [] if None in changes else _after(node, list(filter(None, changes)))
            known.update(
                {value: after[i] if i < len(after) else None for i, value in enumerate(node.outputs)}
            )
    return known.get(result, STEADY) == STEADY
