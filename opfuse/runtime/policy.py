"""Where ONNX Runtime's own optimiser beats a fused node, which would only stand in its way."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import BFLOAT16, dtype_of, facts_of
from opfuse.core.operators.operator import FusedNode
from opfuse.core.patterns import Pattern, Var, op, through, views
from opfuse.core.rules import bodies
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM, project
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.custom_ops.scale import SCALE, multiply_add


def _past_cast(value: ir.Value) -> ir.Value | None:
    node = graphs.producer(value, "Cast")
    return node.inputs[0] if node else views.copied(value)


def _with_casts(pattern: Pattern) -> Pattern:
    return through(_past_cast, pattern)


_DEVIATION = op.Sqrt(op.Add(op.ReduceMean(op.Pow()), Var("epsilon")))
_NORMALISED = _with_casts(
    op.Div(Var("x"), _with_casts(_DEVIATION))
    | op.Mul(Var("x"), op.Div(Var("one"), _DEVIATION) | op.Reciprocal(_DEVIATION))
)


def _past_constant_arithmetic(value: ir.Value) -> ir.Value | None:
    node = graphs.producer(value, "Mul", "Add", "Sub", "Div", "BatchNormalization")
    varying = [each for each in node.inputs if each and not facts_of(each).constant] if node else []
    return varying[0] if len(varying) == 1 else views.copied(value)


def _scale_reason(fused: FusedNode) -> str | None:
    x, operands = graphs.operand(fused.node, 0), fused.inputs[1:]
    if _NORMALISED.first(x):
        return "ONNX Runtime makes one LayerNormalization of this and the nodes before it"
    if op.Cast(op.MatMulInteger()).first(x):
        return "ONNX Runtime makes one quantised product of this and the MatMulInteger before it"
    if all(each is None or facts_of(each).constant for each in operands):
        source = views.origin(x, _past_constant_arithmetic)
        if graphs.producer(source, "Conv"):
            return "ONNX Runtime folds this into the Conv before it"
    return None


def _head_reason(fused: FusedNode) -> str | None:
    weight = graphs.operand(fused.node, 1)
    only_statistics = not any(map(graphs.is_used, fused.node.outputs[3:]))
    if only_statistics and graphs.producer(weight, "Transpose") and not facts_of(weight).constant:
        return "ONNX Runtime multiplies by a run-time weight as it lies, where this would transpose it in every run"
    return None


def reason_to_expand(fused: FusedNode) -> str | None:
    """Why plain nodes would run faster in ONNX Runtime, if they would."""
    # ONNX Runtime has no bfloat16 arithmetic of its own.
    if not fused.is_typed or dtype_of(graphs.operand(fused.node, 0)) == BFLOAT16:
        return None
    if fused.operator is SCALE:
        return _scale_reason(fused)
    return _head_reason(fused) if fused.operator is LINEAR_ONLINE_MAX_SUM else None


def _lower(b: Builder, fused: FusedNode) -> Sequence[ir.Value] | None:
    if not reason_to_expand(fused):
        return None
    first, second = graphs.operand(fused.node, 0), graphs.operand(fused.node, 1)
    if fused.operator is SCALE:
        return [multiply_add(b, first, second, fused.inputs[2], **fused.attributes)]
    shard = {name: fused.attributes[name] for name in ("vocab_start_index", "vocab_end_index")}
    # ONNX Runtime folds the Transpose into this Gemm.
    return b.fused(ONLINE_MAX_SUM, project(b, first, second, fused.inputs[3]), fused.inputs[2], **shard)


def expand_where_faster(model: ir.Model) -> int:
    """Turn such nodes back into the plain ones that ONNX Runtime recognises, and say how many."""
    return bodies.expand(model, _lower)
