"""(x - mean) / std, and any other chain of arithmetic with constants, as one `x * scale + bias`.

Folding the constants changes the rounding. The chain's result y is then off by about
(|y| + 2 |bias|) * 2^-23, and the second term does not shrink where `x - mean` cancels. So the
chain is fused only if that term is provably tiny.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Array, dtype_of, facts_of, known_shape, shape_of
from opfuse.core.inference import constant_of, stored_tensor
from opfuse.core.inference.shapes import COMPARISONS, RESHAPES
from opfuse.core.patterns import Match, op, views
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


@dataclass(frozen=True)
class _Step:
    node: ir.Node
    x: ir.Value
    constant: ir.Value

    @property
    def multiplies(self) -> bool:
        return self.node.op_type in ("Mul", "Div")


def _as_step(node: ir.Node | None) -> _Step | None:
    if node is None or not graphs.is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    left, right = graphs.operand(node, 0), graphs.operand(node, 1)
    if facts_of(left).constant == facts_of(right).constant or (
        node.op_type == "Div" and facts_of(left).constant
    ):
        return None
    step = _Step(node, right, left) if facts_of(left).constant else _Step(node, left, right)
    # A linear layer adds its own bias for free.
    return None if node.op_type == "Add" and graphs.producer(step.x, "MatMul", "Gemm", "Conv") else step


def _chain(last: ir.Node) -> list[_Step]:
    """The steps that end at `last`, in order. Each but the last feeds only the next."""
    steps: list[_Step] = []
    step = _as_step(last)
    while step is not None:
        steps.append(step)
        reader, step = step.node, None
        for value in views.trail(steps[-1].x, views.copied):
            source = value.producer()
            if source is None or source.graph is not last.graph or other_reader(value, [reader]):
                break
            reader = source
        else:
            step = _as_step(reader)
    return steps[::-1]


def _ends_a_chain(match: Match) -> bool:
    result = match.root.outputs[0]
    following = [node for node in result.consumers() if node.graph is result.graph and _as_step(node)]
    if following and not other_reader(result, following[:1]):
        return False
    steps = _chain(match.root)
    kinds = [step.multiplies for step in steps]
    # Mul then Add is the `scale` pass's to decide.
    is_mul_add = kinds == [True, False] and steps[0].node.op_type == "Mul"
    return len(set(kinds)) == 2 and not is_mul_add


def _fold(steps: list[_Step], constants: list[Array]) -> list[tuple[Array, Array]]:
    """The (scale, bias) that the chain amounts to after each step."""
    scale, bias, history = np.ones(()), np.zeros(()), []
    for step, constant in zip(steps, constants, strict=True):
        match step.node.op_type:
            case "Mul":
                scale, bias = scale * constant, bias * constant
            case "Div":
                scale, bias = scale / constant, bias / constant
            case "Add":
                bias = bias + constant
            case _ if step.node.inputs[0] is step.x:
                bias = bias - constant
            case _:
                scale, bias = -scale, constant - bias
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


def _stored_numbers(steps: list[_Step]) -> int:
    """How many numbers the model stores for these constants, which it may expand as it runs."""
    count, seen, pending = 0, set(), [step.constant for step in steps]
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


def _size_objection(steps: list[_Step], size: int) -> Declined | None:
    if size == 0:
        return Declined("a constant is empty, so there is nothing to compute")
    if size > _SMALL_TABLE and size > _stored_numbers(steps):
        return Declined(
            "the folded scale and bias would each be larger than all the chain's stored constants"
        )
    return None


@rule("normalize", (op.Add() | op.Sub() | op.Mul() | op.Div()).where(_ends_a_chain), order=20)
def fuse_chain(match: Match, b: Builder) -> Replacement | Declined:
    """(x - mean) / std and similar chains of constants become Scale, where rounding stays harmless."""
    steps = _chain(match.root)
    x = steps[0].x
    last_factor = max(index for index, step in enumerate(steps) if step.multiplies)
    if all(is_scalar(shape_of(step.constant)) for step in steps[: last_factor + 1]):
        return Declined("the scale is a scalar", lookalike=True)
    if declined := decline_unless_float(x, "x"):
        return declined
    if reader := _abrupt_reader(match.root.outputs[0]):
        return Declined(f"the result reaches {reader}, where a change in its last bit could show")
    found = [constant_of(step.constant) for step in steps]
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
    result = match.root.outputs[0]
    scale, bias = (
        b.constant(array.reshape(shape), None, f"{result.name}/{role}")
        for role, array in zip(("scale", "bias"), rounded, strict=True)
    )
    return {result: build_scale(b, x, scale, bias, window)}
