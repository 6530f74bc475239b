"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable

import onnx_ir as ir

from opfuse.autodiff.site import NoGradientError, Site, gradient_of, wide_dtype
from opfuse.core.building.adjoints import only_where
from opfuse.core.building.builder import Builder
from opfuse.core.patterns import views

_Slope = Callable[[Builder, Site], ir.Value]


def _slope_of(*op_types: str) -> Callable[[_Slope], _Slope]:
    """Make a rule of a derivative."""

    def add(slope: _Slope) -> _Slope:
        gradient_of(*op_types)(lambda b, s: b.Mul(s.dy, slope(b, s)))
        return slope

    return add


def _one_minus(b: Builder, value: ir.Value) -> ir.Value:
    return b.Sub(b.like(1, value), value)


def _squared(b: Builder, value: ir.Value) -> ir.Value:
    return b.Mul(value, value)


def _bell(b: Builder, x: ir.Value, width: float, height: float) -> ir.Value:
    return b.Mul(b.Exp(b.Mul(_squared(b, x), b.like(-width, x))), b.like(height, x))


def _is_positive(b: Builder, s: Site) -> ir.Value:
    return b.Greater(s.x, s.number(0))


_SLOPES: dict[str, _Slope] = {
    "Abs": lambda b, s: b.Sign(s.x),
    "Atan": lambda b, s: b.Reciprocal(b.Add(s.number(1), _squared(b, s.x))),
    "Celu": lambda b, s: b.Exp(b.Div(b.Min(s.x, s.number(0)), s.setting("alpha", 1))),
    "Cos": lambda b, s: b.Neg(b.Sin(s.x)),
    "Cosh": lambda b, s: b.Sinh(s.x),
    "Elu": lambda b, s: b.Where(_is_positive(b, s), s.number(1), b.Mul(b.Exp(s.x), s.setting("alpha", 1))),
    "Erf": lambda b, s: _bell(b, s.x, 1, 2 / math.sqrt(math.pi)),
    "Exp": lambda b, s: s.y,
    "LeakyRelu": lambda b, s: b.Where(_is_positive(b, s), s.number(1), s.setting("alpha", 0.01)),
    "Log": lambda b, s: b.Reciprocal(s.x),
    "Reciprocal": lambda b, s: b.Neg(_squared(b, s.y)),
    "Sigmoid": lambda b, s: b.Mul(s.y, _one_minus(b, s.y)),
    "Sin": lambda b, s: b.Cos(s.x),
    "Sinh": lambda b, s: b.Cosh(s.x),
    "Softplus": lambda b, s: b.Sigmoid(s.x),
    "Softsign": lambda b, s: b.Reciprocal(_squared(b, b.Add(s.number(1), b.Abs(s.x)))),
    "Sqrt": lambda b, s: b.Div(s.number(0.5), s.y),
    "Tan": lambda b, s: b.Add(s.number(1), _squared(b, s.y)),
    "Tanh": lambda b, s: _one_minus(b, _squared(b, s.y)),
}
for _op_type, _slope in _SLOPES.items():
    _slope_of(_op_type)(_slope)

gradient_of("Floor", "Ceil", "Round", "Sign")(lambda b, s: None)
gradient_of("Neg")(lambda b, s: b.Neg(s.dy))
gradient_of("Relu")(lambda b, s: only_where(b, _is_positive(b, s), s.dy))
gradient_of("Identity", "Cast", "CastLike")(lambda b, s: None if s.index else b.cast(s.dy, wide_dtype(s.own)))


@gradient_of("Dropout")
def _dropout(b: Builder, s: Site) -> ir.Value:
    if s.index or (s.call.has(2) and views.scalar(s.node.inputs[2]) != 0):
        raise NoGradientError("it may be in training mode; export the model in evaluation mode")
    return s.dy


@_slope_of("Selu")
def _selu(b: Builder, s: Site) -> ir.Value:
    below = b.Mul(b.Exp(s.x), s.setting("alpha", 1.6732632))
    return b.Mul(b.Where(_is_positive(b, s), s.number(1), below), s.setting("gamma", 1.050701))


@_slope_of("HardSigmoid")
def _hard_sigmoid(b: Builder, s: Site) -> ir.Value:
    return only_where(
        b, b.And(b.Greater(s.y, s.number(0)), b.Less(s.y, s.number(1))), s.setting("alpha", 0.2)
    )


@_slope_of("HardSwish")
def _hard_swish(b: Builder, s: Site) -> ir.Value:
    between = b.Add(b.Div(s.x, s.number(3)), s.number(0.5))
    return only_where(
        b, b.Greater(s.x, s.number(-3)), b.Where(b.Less(s.x, s.number(3)), between, s.number(1))
    )


@_slope_of("Swish")
def _swish(b: Builder, s: Site) -> ir.Value:
    scaled = b.Mul(s.x, s.setting("alpha", 1))
    gate = b.Sigmoid(scaled)
    return b.Mul(gate, b.Add(s.number(1), b.Mul(scaled, _one_minus(b, gate))))


@_slope_of("Mish")
def _mish(b: Builder, s: Site) -> ir.Value:
    gate = b.Tanh(b.Softplus(s.x))
    return b.Add(gate, b.Mul(b.Mul(s.x, b.Sigmoid(s.x)), _one_minus(b, _squared(b, gate))))


@_slope_of("Gelu")
def _gelu(b: Builder, s: Site) -> ir.Value:
    x = s.x
    if s.call.attribute("approximate", "none") == "tanh":
        root, cubic = s.number(math.sqrt(2 / math.pi)), b.Mul(_squared(b, x), s.number(0.044715))
        odd = b.Tanh(b.Mul(b.Mul(x, root), b.Add(s.number(1), cubic)))
        inner_slope = b.Mul(root, b.Add(s.number(1), b.Mul(cubic, s.number(3))))
        odd_slope = b.Mul(_one_minus(b, _squared(b, odd)), inner_slope)
    else:
        odd, odd_slope = b.Erf(b.Mul(x, s.number(math.sqrt(0.5)))), _bell(b, x, 0.5, math.sqrt(2 / math.pi))
    return b.Mul(s.number(0.5), b.Add(b.Add(s.number(1), odd), b.Mul(x, odd_slope)))
