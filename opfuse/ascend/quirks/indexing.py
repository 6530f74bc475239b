"""Operators that move, pick or count elements."""

import numpy as np
import onnx_ir as ir

from opfuse.ascend.quirks.definition import (
    DECLARE_SHAPES,
    USE_OPSET_17,
    Mended,
    first,
    has_input,
    limit,
    numbers,
    opset,
    quirk,
    rank,
    rebuilt,
    size,
    uses_output,
)
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import INT64, facts_of, shape_of
from opfuse.core.patterns.settings import setting


@quirk(
    "Shape",
    lambda node: setting(node, "start") or "end" in node.attributes,
    "the plugin drops start and end",
    "slice the whole shape",
)
def _sliced_shape(node: ir.Node, b: Builder) -> Mended:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", dims.INT64_MAX)
    return b.Slice(b.Shape(first(node)), b.constant([start]), b.constant([end]))


@quirk("Transpose", lambda node: "perm" not in node.attributes, "the plugin needs perm", DECLARE_SHAPES)
def _reversed_axes(node: ir.Node, b: Builder) -> Mended:
    count = rank(node)
    if count is None:
        return None
    return rebuilt(node, b, perm=list(reversed(range(count)))) if count > 1 else first(node)


@quirk(
    "DepthToSpace",
    lambda node: setting(node, "blocksize") == 1,
    "the plugin needs a blocksize of 2 or more",
    "remove the node",
)
def _same_space(node: ir.Node, b: Builder) -> Mended:
    return first(node)


def _filled_parts(node: ir.Node) -> list[ir.Value | None]:
    """The inputs of a Concat that may add to its axis, and at least one."""
    axis = node.attributes.get_int("axis", 1)

    def is_empty(value: ir.Value | None) -> bool:
        shape = (value and shape_of(value)) or ()
        return -len(shape) <= axis < len(shape) and shape[axis] == 0

    return [value for value in node.inputs if not is_empty(value)] or list(node.inputs[:1])


@quirk(
    "Concat",
    lambda node: len(_filled_parts(node)) < len(node.inputs),
    "an empty input can stop the conversion",
    "leave the empty input out",
)
def _without_empty_parts(node: ir.Node, b: Builder) -> Mended:
    return rebuilt(node, b, _filled_parts(node))


@quirk(
    "Split",
    lambda node: "num_outputs" in node.attributes,
    "the plugin cannot be relied on to work out the sizes from num_outputs",
    USE_OPSET_17,
)
def _explicit_sizes(node: ir.Node, b: Builder) -> Mended:
    x, axis, count = first(node), setting(node, "axis"), setting(node, "num_outputs")
    shape = shape_of(x)
    if shape is not None and isinstance(total := shape[axis], int):
        part = -(-total // count)
        sizes = b.constant([part] * (count - 1) + [total - part * (count - 1)])
    else:
        length = b.unsqueeze(size(b, x, axis), [0])
        each = b.Div(b.Add(length, count - 1), count)
        sizes = b.Concat(*[each] * (count - 1), b.Sub(length, b.Mul(each, count - 1)), axis=0)
    return rebuilt(node, b, [x, sizes], num_outputs=None)


@quirk("Pad", lambda node: has_input(node, 3), "the plugin drops the axes input", USE_OPSET_17)
def _pads_for_every_axis(node: ir.Node, b: Builder) -> Mended:
    count, pads, axes = rank(node), numbers(node.inputs[1]), numbers(node.inputs[3])
    if count is None or pads is None or axes is None:
        return None
    full = np.zeros((2, count), np.int64)
    full[:, axes] = np.reshape(pads, (2, -1))
    return rebuilt(node, b, [first(node), b.constant(full.ravel()), node.inputs[2]])


def _positions(b: Builder, length: ir.Value, axis: int, rank: int) -> ir.Value:
    """0, 1, 2 and so on along one axis of a tensor whose other axes have size 1."""
    known = numbers(length)
    line = b.constant(np.arange(known[0])) if known else b.Range(b.constant(0), length, b.constant(1))
    return b.unsqueeze(line, [other for other in range(rank) if other != axis])


@quirk("GatherND", lambda node: setting(node, "batch_dims"), "the plugin takes no batch_dims", DECLARE_SHAPES)
def _batch_in_indices(node: ir.Node, b: Builder) -> Mended:
    indices = graphs.operand(node, 1)
    shape = shape_of(indices)
    if shape is None:
        return None
    if (sizes := dims.as_ints(shape[:-1])) is not None:
        column = b.constant([*sizes, 1])
    else:
        leading = b.Slice(b.Shape(indices), b.constant([0]), b.constant([-1]))
        column = b.Concat(leading, b.constant([1]), axis=0)
    batch = [
        b.Expand(_positions(b, size(b, indices, axis), axis, len(shape)), column)
        for axis in range(setting(node, "batch_dims"))
    ]
    return b.GatherND(first(node), b.Concat(*batch, indices, axis=-1))


def _may_miss(node: ir.Node) -> bool:
    indices, depth = numbers(first(node)), numbers(graphs.operand(node, 1))
    return indices is None or depth is None or not all(0 <= index < int(depth[0]) for index in indices)


@quirk("OneHot", _may_miss, "the plugin wraps an index that is out of range", DECLARE_SHAPES)
def _compared_with_positions(node: ir.Node, b: Builder) -> Mended:
    count, values = rank(node), graphs.operand(node, 2)
    if count is None or opset(node) < 11:
        return None
    axis, depth = setting(node, "axis") % (count + 1), graphs.operand(node, 1)
    if known := numbers(depth):
        depth = b.constant(int(known[0]))
    else:
        depth = b.cast(b.Gather(b.Reshape(depth, b.constant([1])), b.constant(0)), INT64)
    indices = b.cast(first(node), INT64)
    from_start = b.Where(b.Less(indices, 0), b.Add(indices, depth), indices)
    is_hot = b.Equal(b.unsqueeze(from_start, [axis]), _positions(b, depth, axis, count + 1))
    if pair := numbers(values):
        off, on = (b.constant(each, facts_of(values).dtype) for each in pair)
    else:
        off, on = (b.Gather(values, b.constant(place)) for place in (0, 1))
    return b.Where(is_hot, on, off)


limit(
    "ScatterND",
    lambda node: setting(node, "reduction") in ("add", "max", "min"),
    "older plugins drop the reduction, so the updates overwrite",
    "use CANN 9.2.0-beta.2 or later",
)
limit(
    "ScatterElements",
    lambda node: setting(node, "reduction") not in (None, "none"),
    "older plugins drop the reduction, so the updates overwrite",
    "use CANN 9.1.0 or later",
)
limit(
    "ScatterND",
    lambda node: setting(node, "reduction") == "mul",
    "no plugin multiplies the updates",
    "if no index repeats, gather, multiply and then scatter",
)
limit(
    "Unique",
    lambda node: "axis" in node.attributes and rank(node) != 1,
    "the plugin drops the axis",
    "find the unique slices outside the model",
)
limit(
    "Unique",
    lambda node: uses_output(node, 1),
    "the plugin does not compute the first occurrences",
    "work them out from inverse_indices",
)
limit("Col2Im", lambda _: True, "the plugin takes no valid pads", "write it with ConvTranspose")
