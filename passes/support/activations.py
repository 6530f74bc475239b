"""Reads a product as `activation(gate) * linear`, however it is associated and wherever its constants stand."""

import enum
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, dtype_of
from opfuse.core.patterns import equality, views
from opfuse.core.patterns.settings import setting
from opfuse.custom_ops.ge_glu_v2 import CUBIC, SLOPE

_CURVES = "Sigmoid", "Tanh", "Erf", "Exp"
# These bound the search. The longest site has four factors: the gate, its curve, a half, and the linear part.
_MOST_FACTORS, _MOST_STEPS = 5, 6
# How far an irrational constant may be off: two roundings in 16 bits, and otherwise six digits, as in 1.41421.
_TOLERANCES = {FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}
_SIX_DIGITS = 3e-6


class Activation(enum.Enum):
    SILU = enum.auto()
    ERF_GELU = enum.auto()
    TANH_GELU = enum.auto()


@dataclass(frozen=True)
class Gated:
    gate: ir.Value
    linear: ir.Value
    # For a near miss, what sets it apart, in words.
    activation: Activation | str


class _Factor(NamedTuple):
    value: ir.Value
    divides: bool = False


def _source(value: ir.Value) -> ir.Value:
    return views.origin(value, views.copied)


def _products(value: ir.Value, room: int = _MOST_FACTORS) -> Iterator[list[_Factor]]:
    """Every way to read the value as at most `room` factors."""
    yield [_Factor(value)]
    source = _source(value)
    # An activation may be computed in float32 and rounded back.
    if (cast := graphs.producer(source, "Cast", "CastLike")) and dtype_of(graphs.operand(cast, 0)) == FLOAT32:
        source = _source(graphs.operand(cast, 0))
    if node := graphs.producer(source, "Reciprocal"):
        yield [_Factor(graphs.operand(node, 0), divides=True)]
    elif node := graphs.producer(source, "Gelu", "Swish"):
        yield [_Factor(source)]
    elif (node := graphs.producer(source, "Mul", "Div")) and room > 1:
        second = graphs.operand(node, 1)
        for first in _products(graphs.operand(node, 0), room - 1):
            if node.op_type == "Div":
                yield [*first, _Factor(second, divides=True)]
            else:
                yield from (first + rest for rest in _products(second, room - len(first)))


def _share_a_power(a: Polynomial, b: Polynomial) -> bool:
    """Such terms may cancel, and so round on purpose, as in (x + 2^23) - 2^23."""
    return any(left and right for left, right in zip(a.coef, b.coef, strict=False))


def _polynomial(value: ir.Value, variable: ir.Value, steps: int = _MOST_STEPS) -> Polynomial | None:
    if (number := views.scalar(value)) is not None:
        return Polynomial([number])
    if equality.same(views.origin(value, views.widened), views.origin(variable, views.widened)):
        return Polynomial([0, 1])
    node = graphs.producer(_source(value), "Add", "Sum", "Sub", "Mul", "Div", "Pow", "Neg")
    if node is None or not steps or len(node.inputs) > 2:
        return None
    terms = []
    for index in range(len(node.inputs)):
        if (term := _polynomial(graphs.operand(node, index), variable, steps - 1)) is None:
            return None
        terms.append(term)
    match node.op_type, terms:
        case "Neg", [a]:
            return -a
        case "Add" | "Sum", [a, b] if not _share_a_power(a, b):
            return a + b
        case "Sub", [a, b] if not _share_a_power(a, b):
            return a - b
        case "Mul", [a, b]:
            return a * b
        case "Div", [a, b] if b.degree() == 0 and b.coef[0] != 0:
            return a / float(b.coef[0])
        case "Pow", [a, b] if b.degree() == 0 and b.coef[0] in (2, 3):
            return a ** int(b.coef[0])
    return None


def _curve_behind(value: ir.Value) -> ir.Node | None:
    """The Sigmoid, Tanh, Erf or Exp that only arithmetic with numbers separates from the value."""
    for _ in range(_MOST_STEPS):
        node = graphs.producer(_source(value), "Add", "Sum", "Sub", "Mul", "Div")
        varying = [each for each in node.inputs if each and views.scalar(each) is None] if node else []
        if len(varying) != 1:
            break
        [value] = varying
    return graphs.producer(_source(value), *_CURVES)


def _spelled(argument: Polynomial) -> str:
    powers = ["", " x", *(f" x^{power}" for power in range(2, len(argument.coef)))]
    terms = [f"{number:.7g}{power}" for number, power in zip(argument.coef, powers, strict=False) if number]
    return " + ".join(terms)


def _times(factor: float, activation: Activation) -> Activation | str:
    return activation if factor == 1 else f"the activation is also multiplied by {factor:.7g}"


def _of_curve(curve: ir.Node, factor: _Factor, gate: ir.Value, number: float) -> Activation | str | None:
    """What `number * gate * factor` is, if the factor is a step from 0 up that depends on the gate alone."""
    argument = _polynomial(graphs.operand(curve, 0), gate)
    if argument is None or factor.divides != (curve.op_type == "Exp"):
        return None
    outer = _polynomial(factor.value, curve.outputs[0])
    if outer is None or outer.degree() != 1:
        return None
    offset, height = map(float, outer.coef)
    if offset != (0 if curve.op_type == "Sigmoid" else height):
        return None
    tolerance = _TOLERANCES.get(dtype_of(curve.outputs[0]) or FLOAT32, _SIX_DIGITS)

    def is_near(given: Polynomial, *wanted: float) -> bool:
        return len(given.coef) == len(wanted) and np.allclose(given.coef, wanted, rtol=tolerance, atol=0)

    if curve.op_type == "Erf":
        if is_near(argument, 0, math.sqrt(0.5)):
            return _times(2 * height * number, Activation.ERF_GELU)
        return f"the gate uses erf({_spelled(argument)}), and GELU has erf(0.7071068 x)"
    # 1 + tanh(u) is 2 sigmoid(2 u), and 1 / (1 + exp(u)) is sigmoid(-u).
    stretch, size = {"Sigmoid": (1, height), "Tanh": (2, 2 * height), "Exp": (-1, 1 / height)}[curve.op_type]
    if (argument * stretch).coef.tolist() == [0, 1]:
        return _times(size * number, Activation.SILU)
    if is_near(argument * stretch, 0, 2 * SLOPE, 0, 2 * SLOPE * CUBIC):
        return _times(size * number, Activation.TANH_GELU)
    return f"the gate uses {curve.op_type.lower()}({_spelled(argument)}), which makes neither SiLU nor GELU"


def _of_node(node: ir.Node, number: float) -> Activation | str:
    if node.op_type == "Gelu":
        is_tanh = setting(node, "approximate") == "tanh"
        return _times(number, Activation.TANH_GELU if is_tanh else Activation.ERF_GELU)
    alpha = node.attributes.get_float("alpha", 1)
    return _times(number, Activation.SILU) if alpha == 1 else f"Swish has alpha {alpha:.7g}, and SiLU has 1"


def _readings(factors: list[_Factor]) -> Iterator[Gated]:
    number, tensors = 1.0, []
    for factor in factors:
        if constant := views.scalar(factor.value):
            number = number / constant if factor.divides else number * constant
        else:
            tensors.append(factor)
    if len(tensors) not in (2, 3):
        return
    for first, *others in itertools.permutations(tensors):
        match others:
            case [(linear, False)] if not first.divides:
                if node := graphs.producer(first.value, "Gelu", "Swish"):
                    yield Gated(graphs.operand(node, 0), linear, _of_node(node, number))
            case [(gate, False), (linear, False)]:
                curve = _curve_behind(first.value)
                if curve and (activation := _of_curve(curve, first, gate, number)):
                    yield Gated(gate, linear, activation)


def gated_readings(value: ir.Value) -> Iterator[Gated]:
    """Each way in which the value is a gated activation, or nearly one."""
    for factors in _products(value):
        yield from _readings(factors)
