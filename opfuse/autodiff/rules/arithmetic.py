"""Operators that broadcast their operands, and matrix products."""

import functools

import onnx_ir as ir

from opfuse.autodiff.site import Site, gradient_of, wide_dtype
from opfuse.core.building.adjoints import only_where, sum_to
from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import dtype_of, known_shape


@gradient_of("Add", "Sum")
def _add(b: Builder, s: Site) -> ir.Value:
    return sum_to(b, s.dy, s.own)


@gradient_of("Mean")
def _mean(b: Builder, s: Site) -> ir.Value:
    return b.Div(_add(b, s), s.number(len(s.node.inputs)))


@gradient_of("Sub")
def _sub(b: Builder, s: Site) -> ir.Value:
    return b.Neg(_add(b, s)) if s.index else _add(b, s)


@gradient_of("Mul")
def _mul(b: Builder, s: Site) -> ir.Value:
    return sum_to(b, b.Mul(s.dy, s.input(1 - s.index)), s.own)


@gradient_of("Div")
def _div(b: Builder, s: Site) -> ir.Value:
    quotient = b.Div(s.dy, s.input(1))
    return sum_to(b, b.Neg(b.Mul(quotient, s.y)) if s.index else quotient, s.own)


def _is_zero(b: Builder, value: ir.Value) -> ir.Value:
    """Before opset 11, Equal takes no floats."""
    return b.Not(b.Greater(b.Abs(value), b.like(0, value)))


@gradient_of("Pow")
def _pow(b: Builder, s: Site) -> ir.Value:
    dtype = wide_dtype(s.own)
    base, exponent, dy = (b.cast(each, dtype) for each in (s.x, s.input(1), s.dy))
    if s.index:
        slope, is_flat = b.Mul(b.cast(s.y, dtype), b.Log(base)), _is_zero(b, base)
    else:
        slope, is_flat = b.Mul(exponent, b.Pow(base, b.Sub(exponent, s.number(1)))), _is_zero(b, exponent)
    return sum_to(b, b.Mul(dy, b.Where(is_flat, s.number(0), slope)), s.own)


@gradient_of("Max", "Min")
def _extreme(b: Builder, s: Site) -> ir.Value:
    beaten, operands = (
        b.Less if s.node.op_type == "Max" else b.Greater,
        list(map(s.input, range(len(s.node.inputs)))),
    )
    # Not the node's own result, which a runtime may have rounded to 16 bits where it left the operands wide.
    best = b.node("", s.node.op_type, operands, {}).outputs[0]
    wins = [b.cast(b.Not(beaten(each, best)), dtype_of(s.dy)) for each in operands]
    return sum_to(b, b.Mul(s.dy, b.Div(wins[s.index], functools.reduce(b.Add, wins))), s.own)


@gradient_of("Clip")
def _clip(b: Builder, s: Site) -> ir.Value:
    low = s.optional(1) or s.setting("min", -float("inf"))
    high = s.optional(2) or s.setting("max", float("inf"))
    above = b.Greater(b.Max(s.x, low), high)
    below = b.And(b.Less(s.x, low), b.Not(above))
    return sum_to(b, only_where(b, [b.Not(b.Or(below, above)), below, above][s.index], s.dy), s.own)


@gradient_of("Where")
def _where(b: Builder, s: Site) -> ir.Value:
    return sum_to(b, only_where(b, s.x if s.index == 1 else b.Not(s.x), s.dy), s.own)


@gradient_of("PRelu")
def _prelu(b: Builder, s: Site) -> ir.Value:
    positive = b.Greater(s.x, s.number(0))
    if s.index:
        return sum_to(b, only_where(b, b.Not(positive), b.Mul(s.dy, s.x)), s.own)
    return b.Where(positive, s.dy, b.Mul(s.dy, s.input(1)))


def _flipped(b: Builder, matrices: ir.Value) -> ir.Value:
    *batch, rows, columns = range(len(known_shape(matrices)))
    return b.Transpose(matrices, perm=[*batch, columns, rows])


@gradient_of("MatMul")
def _matmul(b: Builder, s: Site) -> ir.Value:
    left, right, dy = s.x, s.input(1), s.dy
    if len(known_shape(right)) == 1:
        right, dy = b.unsqueeze(right, [1]), b.unsqueeze(dy, [len(known_shape(dy))])
    if len(known_shape(left)) == 1:
        left, dy = b.unsqueeze(left, [0]), b.unsqueeze(dy, [len(known_shape(dy)) - 1])
    if s.index == 0:
        result = sum_to(b, b.MatMul(dy, _flipped(b, right)), left, own_axes=2)
    elif len(known_shape(right)) == 2:  # one product, not one per batch
        result = b.MatMul(_flipped(b, b.as_matrix(left)), b.as_matrix(dy))
    else:
        result = sum_to(b, b.MatMul(_flipped(b, left), dy), right, own_axes=2)
    return b.as_vector(result) if len(known_shape(s.own)) == 1 else result


@gradient_of("Gemm")
def _gemm(b: Builder, s: Site) -> ir.Value:
    flips = s.call.attribute("transA", 0), s.call.attribute("transB", 0)
    if s.index == 2:
        result = sum_to(b, s.dy, s.own)
    else:
        other = s.input(1 - s.index), not flips[1 - s.index]
        factors = [other, (s.dy, False)] if s.index else [(s.dy, False), other]
        if flips[s.index]:
            factors = [(matrix, not flip) for matrix, flip in reversed(factors)]
        result = b.MatMul(*(_flipped(b, matrix) if flip else matrix for matrix, flip in factors))
    factor = s.call.attribute("beta" if s.index == 2 else "alpha", 1)
    return result if factor == 1 else b.Mul(result, s.number(factor))
