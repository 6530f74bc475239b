"""An LM head as a pattern: a matrix product, and the steps that lead from it to the loss."""

import functools

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.patterns import ANY, Pattern, Var, chain, op, rows, views
from opfuse.core.rules import Declined
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM

hidden, weight = Var("hidden"), Var("weight")
PRODUCT = (op.MatMul(hidden, weight) | op.Gemm(hidden, weight)).named("product")

before = rows("before").only(lambda value: not facts_of(value).constant)
whole = rows("before", full=False)
SELECTION = (
    op.Slice(whole) | op.Split(whole)[...] | op.Gather(whole) | op.GatherND(whole) | op.Transpose(whole)
)
# These are followed only so that the report can name them.
OBSTACLES: tuple[Pattern, ...] = (
    *(op.Sub(before), op.Sub(ANY, before), op.Div(ANY, before), op.Cast(before), op.Tanh(before)),
    *(op.Clip(before), op.Where(ANY, before), op.Where(ANY, ANY, before)),
)
STEP = (
    before + Var("bias")
    | op.Mul(before, Var("factor"))
    | op.Div(before, Var("factor"))
    | SELECTION.named("after")
)


def statistics_of(source: Pattern) -> Pattern:
    steps = STEP | functools.reduce(Pattern.__or__, OBSTACLES).named("obstacle")
    return op.fused(ONLINE_MAX_SUM, rows("logits", chain(source, steps), full=False), Var("target"))


def _rearranged(value: ir.Value) -> ir.Value | None:
    cast = graphs.producer(value, "Cast")
    return cast.inputs[0] if cast else views.moved(value)


def decline_if_quantised(matrix: ir.Value) -> Declined | None:
    if graphs.producer(views.origin(matrix, _rearranged), "DequantizeLinear"):
        return Declined("the head is quantised, and a fused one would hold its weight as floats")
    return None
