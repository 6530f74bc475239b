"""Where ONNX Runtime's own optimiser does better with Scale's Mul and Add."""

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.operators.operator import FusedNode
from opfuse.core.patterns import Pattern, Var, op, through, views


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
_QUANTISED_PRODUCT = op.Cast(op.MatMulInteger())


def _past_constant_arithmetic(value: ir.Value) -> ir.Value | None:
    node = graphs.producer(value, "Mul", "Add", "Sub", "Div", "BatchNormalization")
    varying = [each for each in node.inputs if each and not facts_of(each).constant] if node else []
    return varying[0] if len(varying) == 1 else views.copied(value)


def objection(fused: FusedNode) -> str | None:
    x, operands = graphs.operand(fused.node, 0), fused.inputs[1:]
    if _NORMALISED.first(x):
        return "ONNX Runtime makes one LayerNormalization of this and the nodes before it"
    if _QUANTISED_PRODUCT.first(x):
        return "ONNX Runtime makes one quantised product of this and the MatMulInteger before it"
    if all(each is None or facts_of(each).constant for each in operands):
        source = views.origin(x, _past_constant_arithmetic)
        if graphs.producer(source, "Conv"):
            return "ONNX Runtime folds this into the Conv before it"
    return None
