"""Where ONNX Runtime's own optimiser beats a fused node, which would only stand in its way."""

import onnx_ir as ir

from opfuse.core import bodies, graphs, views
from opfuse.core.builder import Builder
from opfuse.core.facts import BFLOAT16, dtype_of, facts_of
from opfuse.core.operator import FusedNode
from opfuse.core.patterns import Pattern, Var, op, through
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


def reason_to_expand(fused: FusedNode) -> str | None:
    """Why plain nodes would run faster in ONNX Runtime, if they would."""
    x, *operands = fused.inputs
    # ONNX Runtime has no bfloat16 arithmetic of its own.
    if fused.operator is not SCALE or x is None or dtype_of(x) == BFLOAT16 or not fused.is_typed:
        return None
    if _NORMALISED.first(x):
        return "ONNX Runtime makes one LayerNormalization of this and the nodes before it"
    if all(each is None or facts_of(each).constant for each in operands):
        source = views.origin(x, _past_constant_arithmetic)
        if graphs.producer(source, "Conv"):
            return "ONNX Runtime folds this into the Conv before it"
    return None


def expand_where_faster(model: ir.Model) -> int:
    """Turn such nodes back into the Mul and Add that ONNX Runtime recognises, and say how many."""

    def lower(b: Builder, fused: FusedNode) -> list[ir.Value] | None:
        x, scale, bias = fused.inputs if reason_to_expand(fused) else (None, None, None)
        return [multiply_add(b, x, scale, bias, **fused.attributes)] if x and scale else None

    return bodies.expand(model, lower)
