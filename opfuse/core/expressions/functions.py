"""What a step may compute. Each function means what the ONNX operator of its name does in float32."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from opfuse.core.graph.facts import Array

# The kinds of value. A setting is a number that ONNX keeps in an attribute, so it is always a literal.
NUMBER, TRUTH, SETTING = "number", "truth", "setting"


@dataclass(frozen=True)
class Function:
    # On float64 and bool arrays.
    compute: Callable[..., Array]
    # The kinds of the operands that are not settings.
    takes: tuple[str, ...] = (NUMBER,)
    gives: str = NUMBER
    # The attributes that follow those operands.
    settings: tuple[str, ...] = ()
    # Whether it takes much longer than a load and a store.
    is_costly: bool = False

    @property
    def kinds(self) -> tuple[str, ...]:
        return *self.takes, *[SETTING] * len(self.settings)


_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_TWO = NUMBER, NUMBER


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


def _elu(x: Array, alpha: Array) -> Array:
    return np.where(x >= 0, x, alpha * np.expm1(x))


def _selu(x: Array, alpha: Array, gamma: Array) -> Array:
    """Adding 0 turns -0 into 0, as ONNX Runtime's exp(x) - 1 does."""
    return np.asarray(gamma * np.where(x > 0, x, alpha * np.expm1(x + 0)))


def _clip(x: Array, low: Array, high: Array) -> Array:
    """A bound that is NaN bounds nothing."""
    raised = np.where(x < low, low, x)
    return np.where(high < raised, high, raised)


def _hard_sigmoid(x: Array, alpha: Array | float, beta: Array | float) -> Array:
    """The product and the sum are each rounded."""
    return np.asarray(np.clip((alpha * x).astype(np.float32) + np.float32(beta), 0, 1), np.float64)


def _gelu_tanh(x: Array) -> Array:
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _costly(compute: Callable[..., Array], *settings: str) -> Function:
    return Function(compute, settings=settings, is_costly=True)


FUNCTIONS = {
    "Add": Function(np.add, _TWO),
    "Sub": Function(np.subtract, _TWO),
    "Mul": Function(np.multiply, _TWO),
    "Div": Function(np.divide, _TWO, is_costly=True),
    # np.power would take a square root for 0.5, which differs at -0 and -inf.
    "Pow": Function(np.float_power, _TWO, is_costly=True),
    "Min": Function(np.minimum, _TWO),
    "Max": Function(np.maximum, _TWO),
    "Clip": Function(_clip, (NUMBER,) * 3),
    "Neg": Function(np.negative),
    "Abs": Function(np.abs),
    "Sign": Function(np.sign),
    "Floor": Function(np.floor),
    "Ceil": Function(np.ceil),
    "Round": Function(np.rint),
    "Reciprocal": _costly(np.reciprocal),
    "Sqrt": _costly(np.sqrt),
    "Exp": _costly(np.exp),
    "Log": _costly(np.log),
    "Sin": _costly(np.sin),
    "Cos": _costly(np.cos),
    "Tanh": _costly(np.tanh),
    "Erf": _costly(np.vectorize(math.erf, otypes=[np.float64])),
    "Relu": Function(lambda x: np.where(x < 0, 0, x)),
    "PRelu": Function(lambda x, slope: np.where(x < 0, x * slope, x), _TWO),
    "LeakyRelu": Function(lambda x, alpha: np.where(x >= 0, x, x * alpha), settings=("alpha",)),
    "HardSigmoid": Function(_hard_sigmoid, settings=("alpha", "beta")),
    "HardSwish": Function(lambda x: x * _hard_sigmoid(x, float(np.float32(1 / 6)), 0.5)),
    "Sigmoid": _costly(_sigmoid),
    "Softplus": _costly(_softplus),
    "Softsign": _costly(lambda x: x / (1 + np.abs(x))),
    "Elu": _costly(_elu, "alpha"),
    "Selu": _costly(_selu, "alpha", "gamma"),
    "Mish": _costly(lambda x: x * np.tanh(_softplus(x))),
    "Gelu": _costly(lambda x: x / 2 * _erfc(-x / math.sqrt(2))),
    # Gelu with approximate="tanh".
    "GeluTanh": _costly(_gelu_tanh),
    "Less": Function(np.less, _TWO, TRUTH),
    "LessOrEqual": Function(np.less_equal, _TWO, TRUTH),
    "Greater": Function(np.greater, _TWO, TRUTH),
    "GreaterOrEqual": Function(np.greater_equal, _TWO, TRUTH),
    "Equal": Function(np.equal, _TWO, TRUTH),
    "IsNaN": Function(np.isnan, gives=TRUTH),
    "Not": Function(np.logical_not, (TRUTH,), TRUTH),
    "And": Function(np.logical_and, (TRUTH, TRUTH), TRUTH),
    "Or": Function(np.logical_or, (TRUTH, TRUTH), TRUTH),
    "Xor": Function(np.logical_xor, (TRUTH, TRUTH), TRUTH),
    "Where": Function(np.where, (TRUTH, NUMBER, NUMBER)),
    # The Casts. The last two round, and give a float32 again.
    "ToBool": Function(lambda x: x != 0, gives=TRUTH),
    "ToFloat": Function(lambda x: x.astype(np.float64), (TRUTH,)),
    "ToFloat16": Function(lambda x: x.astype(np.float16)),
    "ToBFloat16": Function(lambda x: x.astype(np.float32).astype(ml_dtypes.bfloat16)),
}
