"""Operators that work along an axis: reductions, searches, softmaxes and losses."""

import math

import onnx_ir as ir

from opfuse.ascend.quirks.definition import (
    DECLARE_SHAPES,
    USE_OPSET_17,
    Mended,
    first,
    has_input,
    limit,
    opset,
    quirk,
    rank,
    rebuilt,
    size,
)
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, INT64, dtype_of, shape_of
from opfuse.core.patterns.settings import setting

# No class has this number, counted from either end, and it fits in 32 bits.
_NO_LABEL = -(2**31)
_LOST_AXES = "at opset 18, plugins drop the axes input and noop_with_empty_axes"


def _has_axes_input(node: ir.Node) -> bool:
    return has_input(node, 1) or bool(node.attributes.get_int("noop_with_empty_axes"))


@quirk("ReduceL1 ReduceL2 ReduceLogSum ReduceMean ReduceSumSquare", _has_axes_input, _LOST_AXES, USE_OPSET_17)
def _through_reduce_sum(node: ir.Node, b: Builder) -> Mended:
    """ReduceSum's plugin does read its axes. The sum is in float32, where 16-bit terms cannot overflow."""
    dtype, shape, axes = dtype_of(first(node)), shape_of(first(node)), setting(node, "axes")
    if dtype not in FLOAT_TYPES or shape is None or not axes:
        return None
    terms = b.cast(first(node), FLOAT32)
    if node.op_type == "ReduceL1":
        terms = b.Abs(terms)
    elif node.op_type in ("ReduceL2", "ReduceSumSquare"):
        terms = b.Mul(terms, terms)
    result = b.reduce("ReduceSum", terms, axes, keep=setting(node, "keepdims"))
    if node.op_type == "ReduceL2":
        result = b.Sqrt(result)
    elif node.op_type == "ReduceLogSum":
        result = b.Log(result)
    elif node.op_type == "ReduceMean":
        sizes = dims.as_ints([shape[axis] for axis in axes])
        if sizes is None or 0 in sizes:
            return None
        result = b.Div(result, math.prod(sizes))
    return b.cast(result, dtype)


limit("ReduceLogSumExp ReduceMax ReduceMin ReduceProd", _has_axes_input, _LOST_AXES, USE_OPSET_17)


@quirk(
    "ReduceSumSquare",
    lambda node: "keepdims" not in node.attributes,
    "older plugins take a missing keepdims as 0",
    "write keepdims",
)
def _explicit_keepdims(node: ir.Node, b: Builder) -> Mended:
    return rebuilt(node, b, keepdims=1)


@quirk(
    "ArgMax ArgMin",
    lambda node: setting(node, "select_last_index"),
    "the plugin takes no select_last_index",
    "search the reversed axis",
)
def _search_backwards(node: ir.Node, b: Builder) -> Mended:
    x, axis = first(node), setting(node, "axis")
    start, end, axes, step = (b.constant([each]) for each in (-1, -dims.INT64_MAX, axis, -1))
    [from_end] = rebuilt(node, b, [b.Slice(x, start, end, axes, step)], select_last_index=None)
    return b.Sub(b.Sub(size(b, x, axis), 1), from_end)


def _indices_are_read_uncast(node: ir.Node) -> bool:
    indices = node.outputs[-1]
    return indices.is_graph_output() or any(each.op_type != "Cast" for each in graphs.readers(indices))


@quirk("ArgMin TopK", _indices_are_read_uncast, "the plugin's indices are int32", "cast them to int64")
def _widened_indices(node: ir.Node, b: Builder) -> Mended:
    """The Cast does nothing in ONNX."""
    *values, indices = rebuilt(node, b)
    return [*values, b.Cast(indices, to=int(INT64))]


def _spans_several_axes(node: ir.Node) -> bool:
    axis = node.attributes.get_int("axis", 1)
    return opset(node) < 13 and axis != -1 and axis + 1 != rank(node)


@quirk(
    "Hardmax LogSoftmax Softmax",
    _spans_several_axes,
    "below opset 13 the node spans all later axes, and the plugin passes on only one",
    "export with opset 13 or later",
)
def _on_a_matrix(node: ir.Node, b: Builder) -> Mended:
    x = first(node)
    [rows] = rebuilt(node, b, [b.Flatten(x, axis=setting(node, "axis"))], axis=1)
    return b.Reshape(rows, b.Shape(x)) if shape_of(x) is None else b.reshape_like(rows, x)


@quirk(
    "SoftmaxCrossEntropyLoss",
    lambda node: "ignore_index" not in node.attributes,
    "without ignore_index, Ascend's operator ignores class 0",
    "write an ignore_index that no label has",
)
def _ignore_no_class(node: ir.Node, b: Builder) -> Mended:
    return rebuilt(node, b, ignore_index=_NO_LABEL)


@quirk("NegativeLogLikelihoodLoss", lambda _: True, "no plugin is published", DECLARE_SHAPES)
def _picked_likelihoods(node: ir.Node, b: Builder) -> Mended:
    dtype = dtype_of(first(node))
    if dtype not in FLOAT_TYPES:
        return None
    labels = b.cast(graphs.operand(node, 1), INT64)
    is_ignored = b.Equal(labels, node.attributes.get_int("ignore_index", _NO_LABEL))
    labels = b.Where(is_ignored, 0, labels)
    picked = b.squeeze(b.GatherElements(first(node), b.unsqueeze(labels, [1]), axis=1), [1])
    losses, weights = b.Neg(b.cast(picked, FLOAT32)), b.constant(1, FLOAT32)
    if has_input(node, 2):
        weights = b.cast(b.Gather(node.inputs[2], labels), FLOAT32)
        losses = b.Mul(losses, weights)
    result = b.Where(is_ignored, b.constant(0, FLOAT32), losses)
    if setting(node, "reduction") != "none":
        result = b.ReduceSum(result, keepdims=0)
    if setting(node, "reduction") == "mean":
        result = b.Div(result, b.ReduceSum(b.Where(is_ignored, 0.0, weights), keepdims=0))
    return b.cast(result, dtype)
