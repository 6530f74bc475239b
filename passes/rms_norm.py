"""x / sqrt(mean(x * x) + epsilon) * weight, over x's last axes."""

import math

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, dtype_of, facts_of, known_shape, shape_of
from opfuse.core.patterns import Match, Pattern, Var, op, through, views
from opfuse.core.patterns.settings import axes_from_end, setting
from opfuse.core.rules import Declined, Replacement, decline_unless_float, other_reader, rule, without
from opfuse.custom_ops.rms_norm import RMS_NORM

_FIX_THE_SIZE = "fix the size of the normalised axes with --dim"


def _narrowed(value: ir.Value) -> ir.Value | None:
    """Steps over a Cast from float32 to 16 bits."""
    node = graphs.producer(value, "Cast", "CastLike")
    if node is None or dtype_of(value) not in (FLOAT16, BFLOAT16):
        return None
    source = graphs.operand(node, 0)
    return source if dtype_of(source) == FLOAT32 else None


def _reshaped(pattern: Pattern) -> Pattern:
    return through(views.reshaped, pattern)


def _is_centred(x: ir.Value) -> bool:
    """Then the site is part of a layer normalisation, which runtimes fuse by themselves."""
    centred = Var("raw") - _reshaped(op.ReduceMean(Var("raw")))
    return through(views.carried, centred).first(x) is not None


_X = through(views.widened, Var("x"))
_SQUARES = (_X**2).named("squares")
_SUM = _reshaped((op.ReduceSum(_SQUARES) | op.ReduceSumSquare(_X)).named("reduced"))
_MEAN = _reshaped(
    op.ReduceMean(_SQUARES).named("reduced") | op.Div(_SUM, Var("count")) | op.Mul(_SUM, Var("share"))
)
_RADICAND = _reshaped(_MEAN + Var("epsilon")) | _MEAN
_ROOT = _RADICAND**0.5 | _MEAN**0.5 + Var("outer epsilon")
_DIVISOR = through(_narrowed, _reshaped(_ROOT)).named("statistic")
_FACTOR = through(_narrowed, _reshaped(op.Pow(_RADICAND, -0.5) | _ROOT**-1)).named("statistic")
_NUMERATOR = _X | (_X * Var("weight")).named("weighted")
_SPELLED_OUT = (
    op.Div(_NUMERATOR, _DIVISOR)
    | op.Mul(_FACTOR, _NUMERATOR)
    | op.Mul((_FACTOR * Var("weight")).named("weighted"), _X)
).where(lambda match: not _is_centred(match["x"]))
PATTERN = _SPELLED_OUT | op.RMSNormalization(Var("x"), Var("weight")).named("standard")


def _only_reader(value: ir.Value) -> ir.Node | None:
    reader = next((node for node in graphs.readers(value) if not graphs.is_op(node, "Shape")), None)
    if reader is None or reader.graph is not value.graph or other_reader(value, [reader]):
        return None
    return reader


def _casts_after(value: ir.Value) -> list[ir.Value]:
    """The value, and then each copy or narrowing Cast that alone reads the one before."""
    found = [value]
    while (node := _only_reader(found[-1])) and graphs.is_op(node, "Cast", "CastLike", "Identity"):
        if (_narrowed(node.outputs[0]) or views.copied(node.outputs[0])) is not found[-1]:
            break
        found.append(node.outputs[0])
    return found


def _factor_after(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The other operand and the result of a Mul that alone reads the value."""
    node = _only_reader(value)
    if node is None or not graphs.is_op(node, "Mul") or node.inputs[0] is node.inputs[1]:
        return None
    return graphs.operand(node, int(node.inputs[0] is value)), node.outputs[0]


def _is_weight_for(weight: ir.Value, x: Shape, count: int) -> bool:
    """Whether it varies only along x's last `count` axes, and is proven not to widen x."""
    shape = shape_of(weight)
    if shape is None or len(shape) > len(x):
        return False
    padded = (1,) * (len(x) - len(shape)) + shape
    row = zip(padded[-count:], x[-count:], strict=True)
    return all(size == 1 for size in padded[:-count]) and all(own in (1, full) for own, full in row)


def _misfit(weight: ir.Value, row: Shape) -> Declined:
    return Declined(
        f"the weight has shape {dims.describe(shape_of(weight))}, "
        f"and is not proven to span just the normalised axes {dims.describe(row)}",
        _FIX_THE_SIZE if dims.as_ints(row) is None else "",
    )


def _row_rank(match: Match) -> int | Declined:
    """How many of x's last axes are normalised."""
    shape = known_shape(match["x"])
    if "standard" in match:
        axes = axes_from_end(match.root, setting(match.root, "axis"))
        return -axes[0] if axes else Declined("the axis lies outside x")
    reduction = match["reduced"].producer()
    axes = axes_from_end(reduction, setting(reduction, "axes")) if reduction else None
    if not axes or axes != list(range(-len(axes), 0)):
        return Declined("the mean is not proven to be over x's last axes")
    one_per_row = shape[: -len(axes)] + (1,) * len(axes)
    statistic = shape_of(match["statistic"])
    if statistic is None or (1,) * (len(shape) - len(statistic)) + statistic != one_per_row:
        return Declined("the root mean square does not line up with the rows that it was taken of")
    return len(axes)


def _is_mean(match: Match, row: Shape) -> bool:
    """Whether a sum is divided by the number of its terms."""
    name = next((each for each in ("count", "share") if each in match), None)
    if name is None:
        return True
    length, number = dims.static_size(row), views.scalar(match[name])
    if not length or number is None:
        return False
    return number == length if name == "count" else math.isclose(number * length, 1, rel_tol=2**-23)


def _epsilon(match: Match) -> float | Declined:
    if "outer epsilon" in match:
        return Declined("epsilon is added after the square root, and RmsNorm adds it before")
    if "standard" in match:
        if setting(match.root, "stash_type") == ir.DataType.DOUBLE:
            return Declined("the mean is taken in float64")
        return float(setting(match.root, "epsilon"))
    epsilon = views.scalar(match["epsilon"]) if "epsilon" in match else 0
    return Declined("epsilon is not one constant number") if epsilon is None else float(epsilon)


def _in_dtype(value: ir.Value, dtype: ir.DataType | None, b: Builder) -> ir.Value:
    """The value in this 16-bit dtype if it has it or was widened from it, and else in float32."""
    same_numbers = (each for each in views.trail(value, views.widened) if dtype_of(each) == dtype)
    return next(same_numbers, None) or b.cast(value, FLOAT32)


def _gamma(b: Builder, weight: ir.Value | None, x: ir.Value, row: Shape) -> ir.Value:
    if weight is None:
        return b.constant(np.ones(dims.as_ints(row) or ()), dtype_of(x))
    gamma = _in_dtype(weight, dtype_of(x), b)
    gamma = b.squeeze(gamma, range(len(known_shape(gamma)) - len(row)))
    return gamma if shape_of(gamma) == row else b.Expand(gamma, Ruler(b, x).sizes(row))


@rule("rms-norm", PATTERN)
def fuse_rms_norm(match: Match, b: Builder) -> Replacement | Declined:
    """A division by the root mean square becomes RmsNorm."""
    if declined := decline_unless_float(match["x"], "x") or decline_unless_float(match.result, "the result"):
        return declined
    shape, count, epsilon = known_shape(match["x"]), _row_rank(match), _epsilon(match)
    if isinstance(count, Declined):
        return count
    if isinstance(epsilon, Declined):
        return epsilon
    row = shape[-count:]
    if not _is_mean(match, row):
        return Declined("the sum of squares is not proven to be divided by the number of its terms")

    weight, tail = match.values.get("weight"), _casts_after(match.result)
    if weight is not None and shape_of(weight) == shape and weight.producer() and views.filling(weight) == 1:
        weight = None  # RMSNormalization must have one, so exporters make it up
    if weight is None and (after := _factor_after(tail[-1])):
        factor, product = after
        # A factor that differs from run to run and from row to row is a gate, whose Mul stays.
        if _is_weight_for(factor, shape, count) or facts_of(factor).constant:
            weight, tail = factor, tail + _casts_after(product)
    if weight is not None and not _is_weight_for(weight, shape, count):
        return _misfit(weight, row)
    if weight is None and dims.as_ints(row) is None:
        return Declined("there is no weight, and the size of the normalised axes is unknown", _FIX_THE_SIZE)

    *inner, result = tail
    x = _in_dtype(match["x"], dtype_of(result), b)
    y, _ = b.fused(RMS_NORM, x, _gamma(b, weight, x, row), epsilon=epsilon)
    steps = [match[name] for name in ("squares", "weighted", "reduced", "statistic") if name in match]
    widened = [node.outputs[0] for node in match.nodes if graphs.is_op(node, "Cast", "CastLike")]
    reason = "a step of the norm is also {}, so it would be computed twice"
    return without(steps + inner, reason, {result: b.cast(y, dtype_of(result))}, Ruler(b, x), widened)
