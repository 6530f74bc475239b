"""Reads a scale and a soft cap from the steps that logits go through.

Any factors, with at most one Tanh among them, come to c * tanh(scale * x / c).
"""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from opfuse.core.expressions import parse
from opfuse.core.expressions.expression import ROUNDINGS
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of, facts_of
from opfuse.core.operators.operator import FusedNode
from opfuse.core.patterns import ANY, Match, Var, op, rows, views
from opfuse.custom_ops._statistics.cap import Cap
from opfuse.custom_ops.elementwise import ELEMENTWISE

# Beyond this, a factor could overflow or underflow in its new place.
_MAX_FACTOR = 2.0**20
_ROUNDS_TO = {function: dtype for dtype, function in ROUNDINGS.items()}


class Move(NamedTuple):
    """A Mul or a Div by a number, a Tanh, or a Cast that rounds."""

    op_type: str
    number: float = 1.0
    # The constant that holds the number.
    source: ir.Value | None = None
    rounds_to: ir.DataType | None = None


def is_moderate(number: float | None) -> bool:
    return number is not None and 1 / _MAX_FACTOR < abs(number) < _MAX_FACTOR


def _of_node(step: Match) -> list[Move] | None:
    op_type = step.root.op_type
    if "factor" not in step:
        return [Move(op_type, rounds_to=dtype_of(step.result) if op_type == "Cast" else None)]
    number = views.scalar(step["factor"])
    return [Move(op_type, number, step["factor"])] if number and is_moderate(number) else None


def _of_chain(step: Match) -> list[Move] | None:
    """The moves that an earlier run has fused into one Elementwise."""
    expression = parse(FusedNode.of(step.root).attributes["expression"])
    given = dict(zip((each.name for each in expression.inputs), graphs.values_read(step.root), strict=False))
    current = next((name for name, value in given.items() if not facts_of(value).constant), None)
    moves = []
    for each in expression.steps:
        others = [term for term in each.operands if term != current]
        if len(others) != len(each.operands) - 1:
            return None
        if each.function in _ROUNDS_TO:
            moves.append(Move("Cast", rounds_to=_ROUNDS_TO[each.function]))
        elif each.function == "Tanh":
            moves.append(Move("Tanh"))
        elif each.function == "Mul" or (each.function == "Div" and each.operands[0] == current):
            source = given.get(others[0]) if isinstance(others[0], str) else None
            number = views.scalar(source) if isinstance(others[0], str) else others[0]
            if not number or not is_moderate(number):
                return None
            moves.append(Move(each.function, number, source))
        elif each.function != "Identity":
            return None
        current = each.name
    if [each.name for each in expression.outputs] != [current]:
        return None
    stored = expression.outputs[0].dtype
    return moves if stored == FLOAT32 else [*moves, Move("Cast", rounds_to=stored)]


before = rows("before").only(lambda value: not facts_of(value).constant)
FACTOR = op.Mul(before, Var("factor")) | op.Div(before, Var("factor"))
_CHAIN = (
    op.fused(ELEMENTWISE, before)
    | op.fused(ELEMENTWISE, ANY, before)
    | op.fused(ELEMENTWISE, ANY, ANY, before)
)
# One node's part of a cap. It binds a list as "moves".
CAP_STEP = (FACTOR | op.Tanh(before) | op.Cast(before)).having("moves", _of_node) | _CHAIN.having(
    "moves", _of_chain
)


def moves_of(cap: Cap) -> list[Move]:
    if not cap.softcap:
        return [] if cap.scale == 1 else [Move("Mul", cap.scale)]
    return [Move("Mul", cap.scale / cap.softcap), Move("Tanh"), Move("Mul", cap.softcap)]


def cap_of(moves: Iterable[Move], dtype: ir.DataType | None) -> Cap | None:
    """What the moves come to for logits of this dtype. Only a rounding back to that dtype may be left out."""
    scale, softcap = 1.0, 0.0
    for move in moves:
        if move.op_type == "Tanh":
            if softcap:
                return None
            softcap = 1.0
        elif move.op_type == "Cast":
            if move.rounds_to != dtype:
                return None
        else:
            factor = move.number if move.op_type == "Mul" else 1 / move.number
            scale, softcap = scale * factor, softcap * abs(factor)
    return Cap(scale, softcap)
