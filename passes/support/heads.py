"""An LM head as a pattern: a matrix product, and the steps that lead from it to the loss."""

import functools

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of, shape_of
from opfuse.core.patterns import ANY, Match, Pattern, Rows, Var, chain, equality, op, rows, views
from opfuse.core.rules import Declined
from opfuse.passes.support.caps import CAP_STEP, FACTOR, before
from opfuse.passes.support.statistics import statistics_node

hidden, weight = Var("hidden"), Var("weight")
PRODUCT = (op.MatMul(hidden, weight) | op.Gemm(hidden, weight)).named("product")

whole = rows("before", full=False)
SELECTION = (
    op.Slice(whole) | op.Split(whole)[...] | op.Gather(whole) | op.GatherND(whole) | op.Transpose(whole)
)
# These are followed only so that the report can name them.
OBSTACLES: tuple[Pattern, ...] = (
    *(op.Sub(before), op.Sub(ANY, before), op.Div(ANY, before), FACTOR, op.Sigmoid(before)),
    *(op.Clip(before), op.Where(ANY, before), op.Where(ANY, ANY, before)),
)
STEP = before + Var("bias") | CAP_STEP | SELECTION.named("after")


def _logits_of(source: Pattern) -> Pattern:
    steps = STEP | functools.reduce(Pattern.__or__, OBSTACLES).named("obstacle")
    return rows("logits", chain(source, steps), full=False)


def statistics_of(source: Pattern) -> Pattern:
    return statistics_node(_logits_of(source))


_HEAD = _logits_of(PRODUCT)


def head_of(logits: Rows) -> Match | None:
    """The product that these logits come from, and the steps since."""
    return next(_HEAD.bind(logits.value, Match(place=(None, logits.from_end))), None)


def downstream(product: ir.Value) -> list[ir.Value]:
    """The product's logits, and all that views and steps make of them."""
    reached = list(equality.twins(product))
    seen = set(reached)
    for value in reached:
        for result in (each for node in value.consumers() for each in node.outputs):
            if result not in seen and (views.moved(result) or any(STEP.matches(result))):
                reached.append(result)
                seen.add(result)
    return reached


def _rearranged(value: ir.Value) -> ir.Value | None:
    cast = graphs.producer(value, "Cast")
    return cast.inputs[0] if cast else views.moved(value)


def decline_if_quantised(matrix: ir.Value) -> Declined | None:
    if graphs.producer(views.origin(matrix, _rearranged), "DequantizeLinear"):
        return Declined("the head is quantised, and a fused one would hold its weight as floats")
    return None


def decline_unless_linear(head: Match, reader: ir.Node) -> Declined | None:
    if facts_of(head["weight"]).rank != 2 or not shape_of(head["hidden"]):
        return Declined("the product is not of rows by one matrix of weights")
    if head.nodes[-1].graph is not reader.graph:
        return Declined("the head lies outside the subgraph that holds the loss")
    return decline_if_quantised(head["weight"])
