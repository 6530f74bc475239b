"""Convolutions and pooling."""

import math

import onnx_ir as ir

from opfuse.ascend.quirks.definition import (
    DECLARE_SHAPES,
    Mended,
    first,
    has_output,
    limit,
    quirk,
    rank,
    rebuilt,
    uses_output,
)
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import shape_of
from opfuse.core.patterns.settings import setting

# Beyond these, the pooling plugins build other operators, which lose some attributes.
_LARGEST_WINDOW, _LARGEST_STRIDE = 255, 63
_SAME = "SAME_UPPER", "SAME_LOWER"


def _kernel(node: ir.Node) -> list[int]:
    """Empty if it is not known."""
    if "kernel_shape" in node.attributes:
        return list(setting(node, "kernel_shape"))
    weights = graphs.optional_operand(node, 1)
    shape = (weights and shape_of(weights)) or ()
    return dims.as_ints(shape[2:]) or []


def _per_axis(node: ir.Node, name: str, default: int = 1) -> list[int]:
    return list(node.attributes.get_ints(name) or [default] * len(_kernel(node)))


def _spans(node: ir.Node) -> list[int]:
    """How far the dilated window reaches along each axis."""
    pairs = zip(_kernel(node), _per_axis(node, "dilations"), strict=True)
    return [(length - 1) * dilation + 1 for length, dilation in pairs]


def _is_dilated(node: ir.Node) -> bool:
    return any(each != 1 for each in _per_axis(node, "dilations"))


def _is_large(node: ir.Node) -> bool:
    strides = _per_axis(node, "strides")
    return math.prod(_kernel(node)) > _LARGEST_WINDOW or any(each > _LARGEST_STRIDE for each in strides)


def _shared_out(node: ir.Node, totals: list[int]) -> list[int]:
    """Each axis's padding, split between its two ends."""
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if setting(node, "auto_pad") == "SAME_UPPER" else larger + smaller


def _lacks_kernel_shape(node: ir.Node) -> bool:
    enough = ["kernel_shape", "strides", "dilations", "pads"] if node.op_type == "Conv" else ["kernel_shape"]
    return not any(name in node.attributes for name in enough)


@quirk(
    "Conv ConvTranspose",
    _lacks_kernel_shape,
    "the plugin does not take the window from the weights",
    "write kernel_shape",
)
def _with_kernel_shape(node: ir.Node, b: Builder) -> Mended:
    return rebuilt(node, b, kernel_shape=_kernel(node)) if _kernel(node) else None


def _misreads_auto_pad(node: ir.Node) -> bool:
    mode, is_3d = setting(node, "auto_pad"), len(_kernel(node)) == 3
    if mode not in _SAME:
        return False
    if node.op_type == "Conv":
        return is_3d
    if node.op_type == "MaxPool":
        return mode == "SAME_LOWER" or (not is_3d and _is_large(node))
    return mode == "SAME_LOWER" or is_3d or (node.op_type == "LpPool" and _is_large(node))


@quirk(
    "AveragePool Conv LpPool MaxPool",
    _misreads_auto_pad,
    "the plugin refuses or misreads this auto_pad",
    "write pads, or fix the sizes with --dim",
)
def _explicit_pads(node: ir.Node, b: Builder) -> Mended:
    if node.op_type != "Conv" and _is_dilated(node):
        return None  # runtimes disagree on this padding
    shape, totals = shape_of(first(node)), []
    for axis, (span, stride) in enumerate(zip(_spans(node), _per_axis(node, "strides"), strict=True), 2):
        length = shape[axis] if shape else None
        if stride == 1:
            totals.append(span - 1)
        elif isinstance(length, int):
            totals.append(span - (length % stride or stride))
        else:
            return None
    if min(totals) < -1:
        return None  # and on where the windows start if they leave this much over
    pads = _shared_out(node, [max(total, 0) for total in totals])
    return rebuilt(node, b, pads=pads, auto_pad=None, ceil_mode=None)


@quirk(
    "ConvTranspose",
    lambda node: "output_shape" in node.attributes or "auto_pad" in node.attributes,
    "the plugin misreads output_shape, and carries it and auto_pad over to later nodes",
    "write pads and output_padding, or fix the sizes with --dim",
)
def _explicit_crop(node: ir.Node, b: Builder) -> Mended:
    wanted, spans = setting(node, "output_shape"), _spans(node)
    if wanted is None and setting(node, "auto_pad") not in _SAME:
        return rebuilt(node, b, auto_pad=None)
    strides, extras = _per_axis(node, "strides"), _per_axis(node, "output_padding", 0)
    lengths = dims.as_ints((shape_of(first(node)) or ())[2:])
    if not spans or (wanted and not lengths):
        return None
    totals = []
    for axis, (span, stride) in enumerate(zip(spans, strides, strict=True)):
        total = span + extras[axis] - stride
        if wanted and lengths:
            total += lengths[axis] * stride - wanted[axis - len(spans)]
        if total < 0:
            extras[axis] -= total
            if not wanted or extras[axis] >= stride:
                return None
        totals.append(max(total, 0))
    pads = _shared_out(node, totals)
    return rebuilt(node, b, pads=pads, output_padding=extras, output_shape=None, auto_pad=None)


@quirk(
    "MaxPool",
    lambda node: has_output(node, 1) or setting(node, "storage_order"),
    "the plugin gives no indices",
    "export the pooling without its indices",
)
def _without_indices(node: ir.Node, b: Builder) -> Mended:
    return None if uses_output(node, 1) else rebuilt(node, b, output_count=1, storage_order=None)


def _loses_attributes(node: ir.Node) -> bool:
    has_edges = setting(node, "ceil_mode") or any(_per_axis(node, "pads", 0))
    return len(_kernel(node)) < 3 and (_is_dilated(node) or (_is_large(node) and has_edges))


@quirk(
    "MaxPool",
    _loses_attributes,
    "in 1-D and 2-D, the plugin drops dilations, and misreads a large window's padding and ceil_mode",
    "pool in 3-D",
)
def _pooled_in_3d(node: ir.Node, b: Builder) -> Mended:
    if has_output(node, 1):
        return None
    count = len(_kernel(node))
    added = list(range(2, 5 - count))
    ones, zeros = [1] * len(added), [0] * len(added)
    changes = {
        name: ones + setting(node, name)
        for name in ("kernel_shape", "strides", "dilations")
        if name in node.attributes
    }
    if pads := setting(node, "pads"):
        changes["pads"] = zeros + pads[:count] + zeros + pads[count:]
    [pooled] = rebuilt(node, b, [b.unsqueeze(first(node), added)], 1, **changes)
    return b.squeeze(pooled, added)


@quirk("GlobalMaxPool", lambda node: rank(node) != 4, "the plugin pools exactly two axes", DECLARE_SHAPES)
def _reduced(node: ir.Node, b: Builder) -> Mended:
    shape = shape_of(first(node))
    if shape is None or len(shape) < 3:
        return None
    if b.opset < 18:
        return b.reduce("ReduceMax", first(node), range(2, len(shape)), keep=True)
    # ReduceMax would lose its axes here.
    pooled = b.GlobalMaxPool(b.Reshape(first(node), b.constant([0, 0, -1, 1])))
    return b.Reshape(pooled, b.constant([0, 0] + [1] * (len(shape) - 2)))


limit(
    "AveragePool LpPool MaxPool",
    lambda node: len(_kernel(node)) > 3,
    "the plugin pools at most three axes",
    "pool in several steps",
)
limit(
    "LpPool",
    lambda node: setting(node, "ceil_mode") or _is_dilated(node),
    "the plugin drops ceil_mode and dilations",
    "pad the input, and pool without them",
)
