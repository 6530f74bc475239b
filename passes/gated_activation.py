"""silu(a) * b and gelu(a) * b, where a and b are the halves of one tensor, or two tensors of one shape."""

from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import dtype_of, facts_of, known_shape, shape_of
from opfuse.core.inference.call import GIVE_UP, Call
from opfuse.core.patterns import Match, equality, op, views
from opfuse.core.rules import Declined, Replacement, decline_unless_float, rule, without
from opfuse.custom_ops.ge_glu_v2 import GE_GLU
from opfuse.custom_ops.swi_glu import SWI_GLU
from opfuse.passes.support.activations import Activation, Gated, gated_readings
from opfuse.passes.support.windows import hint_to_equate


def _in_dtype_of(result: ir.Value, value: ir.Value) -> ir.Value | None:
    """The value before it was widened for the activation."""
    trail = views.trail(value, views.widened)
    return next((each for each in trail if dtype_of(each) == dtype_of(result)), None)


def _is_broadcast(value: ir.Value, result: ir.Value) -> bool:
    """A weight, a mask or a factor per channel is no half of a gate."""
    own, whole = shape_of(value), shape_of(result)
    if own is None or whole is None:
        return facts_of(value).constant
    is_stretched = any(a == 1 and b != 1 for a, b in zip(own[::-1], whole[::-1], strict=False))
    return facts_of(value).constant or not own or len(own) < len(whole) or is_stretched


def _site(match: Match) -> Gated | None:
    """The first reading that is exact, or else a near miss."""
    found = []
    for site in gated_readings(match.result):
        gate, linear = (_in_dtype_of(match.result, each) for each in (site.gate, site.linear))
        if gate and linear and not any(_is_broadcast(each, match.result) for each in (gate, linear)):
            found.append(replace(site, gate=gate, linear=linear))
            if isinstance(site.activation, Activation):
                return found[-1]
    return found[0] if found else None


PATTERN = (op.Mul() | op.Div()).having("site", _site, size=4)


class _Half(NamedTuple):
    whole: ir.Value
    axis: int
    is_left: bool


def _start(node: ir.Node, piece: ir.Value, axis: int) -> dims.Dim | None:
    """Where on the axis the node's result begins, if it is in one piece and in order."""
    if node.op_type == "SequenceAt":
        split = graphs.producer(node.inputs[0], "SplitToSequence")
        length = views.scalar(graphs.optional_operand(split, 1)) if split else None
        index = views.scalar(node.inputs[1])
        if not length or length != known_shape(piece)[axis] or index is None:
            return None
        return int(length * index)
    if node.op_type == "Split":
        return sum(known_shape(each)[axis] for each in node.outputs[: piece.index()])
    try:
        cuts = Call.of(node).slices()
    except GIVE_UP:
        return None
    if any(step != 1 for *_, step in cuts):
        return None
    return next((start for cut_axis, start, *_ in cuts if cut_axis == axis), None)


def _half(value: ir.Value) -> _Half | None:
    piece = views.origin(value, views.copied)
    node = graphs.producer(piece, "Split", "Slice", "SequenceAt")
    if node is None:
        return None
    whole = graphs.operand(graphs.producer(node.inputs[0], "SplitToSequence") or node, 0)
    if shape_of(whole) is None or facts_of(whole).rank != facts_of(piece).rank:
        return None
    sizes = list(zip(known_shape(piece), known_shape(whole), strict=True))
    cut = [axis for axis, (part, size) in enumerate(sizes) if part != size]
    if len(cut) != 1:
        return None
    part, size = sizes[cut[0]]
    start = _start(node, piece, cut[0])
    if part * 2 != size or start not in (0, -size, part, -part):
        return None
    return _Half(whole, cut[0] - len(sizes), start in (0, -size))


def _shape_objection(site: Gated) -> Declined | None:
    for value, role in (site.gate, "the gate"), (site.linear, "its factor"):
        if declined := decline_unless_float(value, role):
            return declined
    for axis, (a, b) in enumerate(zip(known_shape(site.gate), known_shape(site.linear), strict=False)):
        if a != b:
            return Declined(
                f"the gate has size {a} on axis {axis} and its factor has {b}, "
                "so one could be broadcast at run time",
                hint_to_equate(a, b),
            )
    return None


def _build(b: Builder, activation: Activation, *inputs: ir.Value, dim: int, activate_left: bool) -> ir.Value:
    if activation is Activation.SILU:
        return b.fused(SWI_GLU, *inputs, dim=dim)[0]
    approximate = int(activation is Activation.TANH_GELU)
    y, _ = b.fused(GE_GLU, *inputs, dim=dim, approximate=approximate, activate_left=activate_left)
    b.nodes[-1].resize_outputs(1)  # so that the kernel does not write the activated half
    return y


def _computed_from(value: ir.Value) -> list[ir.Value]:
    """Without the operands that give only a shape or a dtype."""
    if source := views.copied(value):
        return [source]
    node = value.producer()
    operands = list(graphs.values_read(node)) if node else []
    return operands[:1] if graphs.is_op(node, "CastLike") else operands


def _steps(result: ir.Value, site: Gated) -> list[ir.Value]:
    """The values between the two operands and the result."""
    ends = [views.origin(each, views.widened) for each in (site.gate, site.linear)]
    found = [result]
    for value in found:
        for each in _computed_from(value):
            is_end = any(equality.same(views.origin(each, views.widened), end) for end in ends)
            if not is_end and each not in found and views.scalar(each) is None:
                found.append(each)
    return found[1:]


@rule("gated-activation", PATTERN)
def fuse_gate(match: Match, b: Builder) -> Replacement | Declined:
    """SiLU or GELU of one tensor, times another of its shape, becomes SwiGlu or GeGluV2."""
    site: Gated = match.found["site"]
    if isinstance(site.activation, str):
        return Declined(site.activation)
    if declined := _shape_objection(site):
        return declined
    is_silu = site.activation is Activation.SILU
    gate, linear = _half(site.gate), _half(site.linear)
    are_halves = (
        gate
        and linear
        and (gate.axis, gate.is_left) == (linear.axis, not linear.is_left)
        and equality.same(gate.whole, linear.whole)
    )
    # SwiGlu activates only the left half.
    if gate and are_halves and (gate.is_left or not is_silu):
        y = _build(b, site.activation, gate.whole, dim=gate.axis, activate_left=gate.is_left)
        ruler = Ruler(b, gate.whole, y)
        pieces = [each for half in (site.gate, site.linear) for each in views.trail(half, views.copied)]
    else:
        # Each operator gets the order that it takes by default.
        inputs = (site.gate, site.linear) if is_silu else (site.linear, site.gate)
        y = _build(b, site.activation, *inputs, dim=-1, activate_left=is_silu)
        ruler, pieces = Ruler(b, site.gate), []
    reason = "a step of the activation is also {}, so it would have to stay"
    return without(_steps(match.result, site), reason, {match.result: y}, ruler, pieces)
