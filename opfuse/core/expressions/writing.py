"""An expression as standard nodes."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.expressions.expression import Expression, Step
from opfuse.core.expressions.functions import FUNCTIONS
from opfuse.core.graph.facts import BFLOAT16, BOOL, FLOAT16, FLOAT32, dtype_of
from opfuse.core.operators.operands import require

_CASTS = {"ToBool": BOOL, "ToFloat": FLOAT32, "ToFloat16": FLOAT16, "ToBFloat16": BFLOAT16}
# The opset that first had each function, for those that came after opset 7.
_SINCE = {
    **dict.fromkeys(("Sign", "Erf", "IsNaN", "Where"), 9),
    **{"Round": 11, "LessOrEqual": 12, "GreaterOrEqual": 12, "HardSwish": 14, "Gelu": 9},
}
# Before these opsets they are spelled out, since a model for ATC is at opset 17 at most.
_SPELLED_OUT_BEFORE = {"Mish": 18, "Gelu": 20, "GeluTanh": 20}


def oldest_opset(expression: Expression) -> int:
    return max((_SINCE.get(step.function, 7) for step in expression.steps), default=7)


def _carried(b: Builder, value: ir.Value) -> ir.Value:
    return value if dtype_of(value) == BOOL else b.cast(value, FLOAT32)


def _spelled_out(b: Builder, function: str, x: ir.Value) -> ir.Value:
    if function == "Mish":
        return b.Mul(x, b.Tanh(b.Softplus(x)))
    if function == "Gelu":
        odd = b.Erf(b.Mul(x, math.sqrt(0.5)))
    else:
        odd = b.Tanh(b.Mul(b.Add(x, b.Mul(b.Mul(b.Mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi)))
    return b.Mul(b.Mul(x, 0.5), b.Add(odd, 1.0))


def _node(b: Builder, step: Step, values: dict[str, ir.Value]) -> ir.Value:
    function = FUNCTIONS[step.function]
    terms = step.operands[: len(function.takes)]
    attributes = dict(zip(function.settings, step.operands[len(terms) :], strict=True))
    if step.function == "Clip" and b.opset < 11:
        require(len(step.reads) == 1, f"Clip's bounds must be literals in opset {b.opset}")
        terms, attributes = terms[:1], {"min": terms[1], "max": terms[2]}
    inputs = [values[each] if isinstance(each, str) else b.constant(each, FLOAT32) for each in terms]
    if step.function in _CASTS:
        return b.cast(inputs[0], _CASTS[step.function])
    if b.opset < _SPELLED_OUT_BEFORE.get(step.function, 0):
        return _spelled_out(b, step.function, inputs[0])
    if step.function == "GeluTanh":
        return b.Gelu(*inputs, approximate="tanh")
    return b.node("", step.function, inputs, attributes).outputs[0]


def write(b: Builder, expression: Expression, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    values = {port.name: _carried(b, value) for port, value in zip(expression.inputs, inputs, strict=True)}
    for step in expression.steps:
        values[step.name] = _carried(b, _node(b, step, values))
    return [b.cast(values[port.name], port.dtype) for port in expression.outputs]
