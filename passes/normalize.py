"""(x - mean) / std, and any other chain of arithmetic with constants, as one `x * scale + bias`.

Folding the constants changes the rounding. The chain's result y is then off by about
(|y| + 2 |bias|) * 2^-23, and the second term does not shrink where `x - mean` cancels. So the
chain is fused only if that term is provably tiny.
"""

import itertools
import math

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Array, dtype_of, facts_of, known_shape, shape_of
from opfuse.core.inference import constant_of, stored_tensor
from opfuse.core.inference.shapes import COMPARISONS, RESHAPES
from opfuse.core.patterns import Const, Match, Pattern, Var, chain, through, views
from opfuse.core.rules import Declined, Replacement, decline_unless_float, other_reader, rule
from opfuse.passes.support.windows import build_scale, is_scalar, window_of

MAX_ABSOLUTE_ERROR = 2.0**-18
_EPSILON = 2.0**-23
# Beyond this, a step could overflow or underflow where the folded form does not.
_MAX_GAIN = 2.0**40
# A folded table of up to this many numbers is too small to matter.
_SMALL_TABLE = 1024

# These turn an error in the last bit into a large one, at an integer or at zero.
_ABRUPT = ("Floor", "Ceil", "Round", "Sign", "Mod", "Sqrt", "Log", "Reciprocal", "NonZero", *COMPARISONS)
_PASSING_ON = (
    *RESHAPES,
    *("Transpose", "Slice", "Split", "Concat", "Gather", "Expand", "Cast", "Where"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Clip", "Min", "Max"),
)
_SEARCH_LIMIT = 64


def _step(before: Pattern) -> Pattern:
    x, c = before.only(lambda value: not facts_of(value).constant), Const("c")
    # A linear layer adds its own bias for free.
    unbiased = x.only(lambda value: not graphs.producer(value, "MatMul", "Gemm", "Conv"))
    return (
        (unbiased + c).named("+")
        | (x - c).named("-")
        | (c - x).named("from")
        | (x * c).named("*")
        | (x / c).named("/")
    )


STEP = _step(Var("before"))


def _sole_reader(value: ir.Value) -> ir.Node | None:
    readers = (node for node in graphs.readers(value) if not graphs.is_op(node, "Shape"))
    first = next(readers, None)
    return first if first and first.graph is value.graph and not other_reader(value, [first]) else None


def _is_last(value: ir.Value) -> bool:
    reader = _sole_reader(value)
    return reader is None or not reader.outputs or not any(STEP.matches(reader.outputs[0]))


def _steps(match: Match) -> list[Match] | None:
    """All of them, if they both multiply and add."""
    steps = [*match.found["steps"], match]
    multiplies = ["*" in step or "/" in step for step in steps]
    # Mul then Add is the `scale` pass's to decide.
    is_mul_add = multiplies == [True, False] and "*" in steps[0]
    return steps if len(set(multiplies)) == 2 and not is_mul_add else None


INNER_STEP = through(views.copied, STEP).where(
    lambda step: all(_sole_reader(node.outputs[0]) for node in step.nodes)
)
PATTERN = _step(chain(Var("x"), INNER_STEP)).only(_is_last).having("chain", _steps, size=1)


def _fold(steps: list[Match], constants: list[Array]) -> list[tuple[Array, Array]]:
    """The (scale, bias) that the chain amounts to after each step."""
    scale, bias, history = np.ones(()), np.zeros(()), []
    for step, constant in zip(steps, constants, strict=True):
        if "*" in step:
            scale, bias = scale * constant, bias * constant
        elif "/" in step:
            scale, bias = scale / constant, bias / constant
        elif "from" in step:
            scale, bias = -scale, constant - bias
        else:
            bias = bias + constant if "+" in step else bias - constant
        history.append((scale, bias))
    return history


def _rounding_objection(history: list[tuple[Array, Array]], rounded: list[Array]) -> Declined | None:
    scale, bias = history[-1]
    if not all(((abs(gain) >= 1 / _MAX_GAIN) & (abs(gain) <= _MAX_GAIN)).all() for gain, _ in history):
        return Declined("a constant is zero, tiny, huge or not finite, so folding could change a result")
    scale_error = abs(rounded[0].astype(np.float64) / scale - 1)
    if not (scale_error <= _EPSILON).all():
        return Declined("the folded scale does not fit 16 bits exactly", "normalise in float32")
    # Every offset along the way counts, measured in the units of the result.
    offset = np.max([np.max(abs(shift * scale / gain)) for gain, shift in history])
    error = 2 * _EPSILON * offset + np.max(abs(rounded[1].astype(np.float64) - bias))
    if not error <= MAX_ABSOLUTE_ERROR:
        return Declined("the folded bias would round too much: the mean is large for the spread or the dtype")
    return None


def _abrupt_reader(result: ir.Value) -> str | None:
    reached, seen = [result], {result}
    for value in itertools.islice(reached, _SEARCH_LIMIT):
        for node in value.consumers():
            dtype = dtype_of(node.outputs[0]) if graphs.is_op(node, "Cast") else None
            if graphs.is_op(node, *_ABRUPT) or (dtype is not None and not dtype.is_floating_point()):
                return node.op_type
            if graphs.is_op(node, *_PASSING_ON):
                reached.extend(each for each in node.outputs if each not in seen)
                seen.update(node.outputs)
    return None


def _stored_numbers(steps: list[Match]) -> int:
    """How many numbers the model stores for these constants, which it may expand as it runs."""
    count, seen, pending = 0, set(), [step["c"] for step in steps]
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        held = facts_of(value).elements if (tensor := stored_tensor(value)) is None else tensor
        if held is not None:
            count += held.size
        elif (node := value.producer()) is not None and facts_of(value).constant:
            pending.extend(graphs.values_read(node))
    return count


def _size_objection(steps: list[Match], size: int) -> Declined | None:
    if size == 0:
        return Declined("a constant is empty, so there is nothing to compute")
    if size > _SMALL_TABLE and size > _stored_numbers(steps):
        return Declined(
            "the folded scale and bias would each be larger than all the chain's stored constants"
        )
    return None


@rule("normalize", PATTERN)
def fuse_chain(match: Match, b: Builder) -> Replacement | Declined:
    """(x - mean) / std and similar chains of constants become Scale, where rounding stays harmless."""
    steps, x = match.found["chain"], match["x"]
    last_factor = max(index for index, step in enumerate(steps) if "*" in step or "/" in step)
    if all(is_scalar(shape_of(step["c"])) for step in steps[: last_factor + 1]):
        return Declined("the scale is a scalar", lookalike=True)
    if declined := decline_unless_float(x, "x"):
        return declined
    if reader := _abrupt_reader(match.result):
        return Declined(f"the result reaches {reader}, where a change in its last bit could show")
    found = [constant_of(step["c"]) for step in steps]
    constants = [array.astype(np.float64) for array in found if array is not None]
    if len(constants) < len(steps):
        return Declined("a constant could not be evaluated, so the rounding cannot be bounded")
    window = window_of(
        known_shape(x), dims.broadcast(*(array.shape for array in constants)), "chain's constant"
    )
    if isinstance(window, Declined):
        return window
    shape = dims.as_ints(known_shape(x)[window.start : window.stop]) or ()
    if declined := _size_objection(steps, math.prod(shape)):
        return declined

    dtype = dtype_of(x)
    assert dtype is not None
    with np.errstate(all="ignore"):
        history = _fold(steps, constants)
        rounded = [array.astype(dtype.numpy()) for array in np.broadcast_arrays(*history[-1])]
        if declined := _rounding_objection(history, rounded):
            return declined
    scale, bias = (
        b.constant(array.reshape(shape), None, f"{match.result.name}/{role}")
        for role, array in zip(("scale", "bias"), rounded, strict=True)
    )
    return {match.result: build_scale(b, x, scale, bias, window)}
