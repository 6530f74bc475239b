"""Each function of an expression in vector calls.

Sigmoid and Tanh are composed, since a 310B has neither and the library's Tanh loses digits near 0.
"""

import math
from collections.abc import Callable, Sequence

from opfuse.core.operators.operands import require
from opfuse.hardware.vector.arithmetic import Arithmetic, Number, Truth
from opfuse.hardware.vector.program import BFLOAT, FLOAT, HALF, Value

# From here on, every float is an integer.
_INTEGERS_FROM = 2.0**23
# Beyond this, the roundings of repeated multiplication add up.
_LARGEST_MULTIPLIED_POWER = 8


def _series(a: Arithmetic, x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients are those of x, x^2 and so on."""
    total = a.mul(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = a.mul(a.add(total, coefficient), x)
    return total


def _expm1(a: Arithmetic, x: Value) -> Value:
    near_zero = _series(a, x, [1 / math.factorial(power) for power in range(1, 7)])
    return a.where(a.compare(a.abs(x), "LT", 0.25), near_zero, a.sub(a.exp(x), 1.0))


def _log1p(a: Arithmetic, x: Value) -> Value:
    """For x from 0 to 1."""
    near_zero = _series(a, x, [(-1) ** (power + 1) / power for power in range(1, 8)])
    return a.where(a.compare(x, "LT", 0.125), near_zero, a.call("Ln", a.add(x, 1.0)))


def _tanh(a: Arithmetic, x: Value) -> Value:
    grown = _expm1(a, a.mul(a.clip(x, -10.0, 10.0), 2.0))
    return a.div(grown, a.add(grown, 2.0))


def _sigmoid(a: Arithmetic, x: Value) -> Value:
    return a.div(1.0, a.add(a.exp(a.mul(x, -1.0)), 1.0))


def _softplus(a: Arithmetic, x: Value) -> Value:
    return a.add(_log1p(a, a.exp(a.mul(a.abs(x), -1.0))), a.max(x, 0.0))


def _mish(a: Arithmetic, x: Value) -> Value:
    """tanh(softplus(x)) is q / (q + 2), where q = e^x (e^x + 2)."""
    grown = a.exp(a.min(x, 20.0))
    q = a.mul(a.add(grown, 2.0), grown)
    return a.mul(a.div(q, a.add(q, 2.0)), x)


def _elu(a: Arithmetic, x: Value, alpha: float) -> Value:
    return a.where(a.compare(x, "GE", 0.0), x, a.mul(_expm1(a, x), alpha))


def _selu(a: Arithmetic, x: Value, alpha: float, gamma: float) -> Value:
    """Adding 0 turns -0 into 0."""
    return a.mul(a.where(a.compare(x, "GT", 0.0), x, a.mul(_expm1(a, a.add(x, 0.0)), alpha)), gamma)


def _clip(a: Arithmetic, x: Number, low: Number, high: Number) -> Value:
    """A bound that is NaN bounds nothing, whereas Max and Min would pass it on."""
    for bound, beyond, limit in (low, "LT", a.max), (high, "GT", a.min):
        if isinstance(bound, Value):
            x = a.where(a.compare(x, beyond, bound), bound, x)
        elif not math.isnan(bound):
            x = limit(x, bound)
    return a.tensor(x)


def _hard_sigmoid(a: Arithmetic, x: Value, alpha: float, beta: float) -> Value:
    return a.clip(a.add(a.mul(x, alpha), beta), 0.0, 1.0)


def _gelu(a: Arithmetic, x: Value) -> Value:
    erf = a.library("Erf", a.mul(x, math.sqrt(0.5)), tmp=3)
    return a.mul(a.add(a.mul(erf, 0.5), 0.5), x)


def _gelu_tanh(a: Arithmetic, x: Value) -> Value:
    factor = -2 * math.sqrt(2 / math.pi)
    exponent = a.mul(a.add(a.mul(a.mul(x, x), 0.044715 * factor), factor), x)
    return a.div(x, a.add(a.exp(exponent), 1.0))


def _multiplied(a: Arithmetic, x: Value, power: int) -> Value:
    if power == 1:
        return x
    root = _multiplied(a, x, power // 2)
    return a.mul(a.mul(root, root), x) if power % 2 else a.mul(root, root)


def _pow(a: Arithmetic, x: Number, power: Number) -> Value:
    if isinstance(power, Value) or not isinstance(x, Value):
        return a.library("Power", x, power, tmp=a.unit.power_tmp)
    if power == 0:
        return a.tensor(1.0)
    if abs(power) == 0.5:  # unlike a square root, it is positive at -0 and -inf
        root = a.where(a.opposite(a.compare(x, "EQ", -math.inf)), a.add(a.call("Sqrt", x), 0.0), math.inf)
        return root if power > 0 else a.div(1.0, root)
    if abs(power) <= _LARGEST_MULTIPLIED_POWER and power == int(power):
        product = _multiplied(a, x, int(abs(power)))
        return product if power > 0 else a.div(1.0, product)
    return a.library("Power", x, power, tmp=a.unit.power_tmp)


def _to_integer(function: str, rounding: str) -> Callable[[Arithmetic, Value], Value]:
    def lower(a: Arithmetic, x: Value) -> Value:
        if a.unit.has_rounding_cast:
            rounded = a.cast(x, FLOAT, rounding)
        else:  # the library goes through int32
            small = a.call(function, a.clip(x, -_INTEGERS_FROM, _INTEGERS_FROM), tmp=1)
            rounded = a.where(a.compare(a.abs(x), "LT", _INTEGERS_FROM), small, x)
        # Either way a zero has lost its sign.
        return a.where(a.compare(rounded, "EQ", 0.0), a.mul(x, 0.0), rounded)

    return lower


def _sign(a: Arithmetic, x: Value) -> Value:
    """Zeros and NaN pass through both selections."""
    capped = a.where(a.compare(x, "GT", 0.0), 1.0, x)
    return a.where(a.compare(x, "LT", 0.0), -1.0, capped)


def to_bfloat16(a: Arithmetic, x: Value) -> Value:
    require(a.unit.has_bfloat16, "Ascend C has no bfloat16")
    return a.cast(x, BFLOAT, "RINT")


def _comparison(relation: str) -> Callable[..., Truth]:
    return lambda a, x, y: a.compare(x, relation, y)


LOWERINGS: dict[str, Callable[..., Value | Truth]] = {
    "Add": Arithmetic.add,
    "Sub": Arithmetic.sub,
    "Mul": Arithmetic.mul,
    "Div": Arithmetic.div,
    "Pow": _pow,
    "Min": Arithmetic.min,
    "Max": Arithmetic.max,
    "Clip": _clip,
    "Neg": lambda a, x: a.mul(x, -1.0),
    "Abs": Arithmetic.abs,
    "Sign": _sign,
    "Floor": _to_integer("Floor", "FLOOR"),
    "Ceil": _to_integer("Ceil", "CEIL"),
    "Round": _to_integer("Round", "RINT"),
    "Reciprocal": lambda a, x: a.div(1.0, x),
    "Sqrt": lambda a, x: a.call("Sqrt", x),
    "Exp": Arithmetic.exp,
    "Log": lambda a, x: a.call("Ln", x),
    "Sin": lambda a, x: a.library("Sin", x, tmp=3),
    "Cos": lambda a, x: a.library("Cos", x, tmp=3),
    "Tanh": _tanh,
    "Erf": lambda a, x: a.library("Erf", x, tmp=3),
    "Relu": lambda a, x: a.call("Relu", x),
    "PRelu": lambda a, x, slope: a.where(a.compare(x, "LT", 0.0), a.mul(x, slope), x),
    "LeakyRelu": lambda a, x, alpha: a.call("LeakyRelu", x, alpha),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda a, x: a.mul(_hard_sigmoid(a, x, 1 / 6, 0.5), x),
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Softsign": lambda a, x: a.div(x, a.add(a.abs(x), 1.0)),
    "Elu": _elu,
    "Selu": _selu,
    "Mish": _mish,
    "Gelu": _gelu,
    "GeluTanh": _gelu_tanh,
    "Less": _comparison("LT"),
    "LessOrEqual": _comparison("LE"),
    "Greater": _comparison("GT"),
    "GreaterOrEqual": _comparison("GE"),
    "Equal": _comparison("EQ"),
    # The chip's NE is false for NaN, so these two invert EQ.
    "IsNaN": lambda a, x: a.opposite(a.compare(x, "EQ", x)),
    "ToBool": lambda a, x: a.opposite(a.compare(x, "EQ", 0.0)),
    "Not": Arithmetic.opposite,
    "And": lambda a, p, q: Truth(number=a.min(a.number(p), a.number(q))),
    "Or": lambda a, p, q: Truth(number=a.max(a.number(p), a.number(q))),
    "Xor": lambda a, p, q: Truth(number=a.abs(a.sub(a.number(p), a.number(q)))),
    "Where": Arithmetic.where,
    "ToFloat": Arithmetic.number,
    "ToFloat16": lambda a, x: a.cast(a.cast(x, HALF), FLOAT),
    "ToBFloat16": lambda a, x: a.cast(to_bfloat16(a, x), FLOAT),
}
