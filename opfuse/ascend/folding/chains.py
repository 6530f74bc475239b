"""Nodes that change nothing, and nodes that can do the work of the one before them."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opfuse.ascend.folding.edits import Edits
from opfuse.ascend.folding.evaluating import forward_cuts, is_plain
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import BFLOAT16, BOOL, FLOAT32, dtype_of, shape_of
from opfuse.core.inference import stored_tensor
from opfuse.core.inference.call import Call
from opfuse.core.inference.shapes import RESHAPES

# So many reshapes are looked through at once. A longer chain has already been merged up to there.
_LONGEST_CHAIN = 8


def _holds(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide is None or narrow is None or not is_plain(wide) or not is_plain(narrow):
        return False
    if BFLOAT16 in (wide, narrow):
        return narrow == BOOL or (narrow == BFLOAT16 and wide in (BFLOAT16, FLOAT32, ir.DataType.DOUBLE))
    if narrow.is_integer() and wide.is_floating_point():
        return narrow.bitwidth < wide.bitwidth  # NumPy calls int64 to float64 safe
    return bool(np.can_cast(narrow.numpy(), wide.numpy(), "safe"))


def _is_needless(first: ir.DataType | None, middle: ir.DataType | None, last: ir.DataType) -> bool:
    """Whether casting through `middle` gives what casting directly does."""
    if first is None or middle is None or not _holds(middle, first):
        return False
    # An integer that does not fit wraps, but not once it has been a float.
    return _holds(last, first) or first.is_floating_point() == middle.is_floating_point()


def _merge_casts(node: ir.Node, edits: Edits) -> None:
    source, result = graphs.operand(node, 0), dtype_of(node.outputs[0])
    if result is None or not is_plain(result):
        return
    earlier = graphs.producer(source, "Cast")
    if earlier and _is_needless(dtype_of(graphs.operand(earlier, 0)), dtype_of(source), result):
        source = graphs.operand(earlier, 0)
    if node.op_type == "CastLike" or source is not node.inputs[0]:
        edits.rewrite(node, "Cast", [source], [ir.AttrInt64("to", result.value)])


def _permutation(node: ir.Node) -> list[int]:
    call = Call.of(node)
    return list(call.attribute("perm") or reversed(range(len(call.shape()))))


def _merge_transposes(node: ir.Node, edits: Edits) -> None:
    if earlier := graphs.producer(node.inputs[0], "Transpose"):
        first = _permutation(earlier)
        both = ir.AttrInt64s("perm", [first[axis] for axis in _permutation(node)])
        edits.rewrite(node, "Transpose", [graphs.operand(earlier, 0)], [both])


def _merge_slices(node: ir.Node, edits: Edits) -> None:
    earlier = graphs.producer(node.inputs[0], "Slice")
    if earlier is None or edits.opset < 10:
        return
    cuts = forward_cuts(earlier)
    for axis, (start, end, step) in forward_cuts(node).items():
        if axis not in cuts:
            cuts[axis] = start, end, step
            continue
        offset, limit, stride = cuts[axis]
        if min(start, end, offset, limit) < 0 or max(offset + start * stride, stride * step) > dims.INT64_MAX:
            return
        cuts[axis] = offset + start * stride, min(limit, offset + end * stride), stride * step
    starts, ends, steps = zip(*cuts.values(), strict=True)
    operands = [edits.integers(node, each) for each in (starts, ends, list(cuts), steps)]
    edits.rewrite(node, "Slice", [graphs.operand(earlier, 0), *operands])


def _constant_target(source: Shape | None, result: Shape) -> list[int] | None:
    """A Reshape's target that gives `result` in every run, also where a size is 0."""
    sizes = [size if isinstance(size, int) and size > 0 else None for size in result]
    for axis, size in enumerate(result[: len(source or ())]):
        if source is not None and sizes[axis] is None and size == source[axis]:
            sizes[axis] = 0
    if sizes.count(None) > 1 or (None in sizes and 0 in sizes):
        return None
    return [-1 if size is None else size for size in sizes]


def _added_axes(short: Shape, long: Shape) -> list[int] | None:
    """Where `long` has axes of size 1 that `short` lacks, if it differs in nothing else."""
    remaining: list[Dim] = list(short)
    axes = []
    for axis, size in enumerate(long):
        if remaining and remaining[0] == size:
            remaining.pop(0)
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return None if remaining else axes


def _reshape_from(source: ir.Value, node: ir.Node, edits: Edits) -> bool:
    """Make the node reshape `source`, with no operand that has to be computed, if that is possible."""
    before, after = shape_of(source), shape_of(node.outputs[0])
    if after is None:
        return False
    if before == after:
        edits.rewrite(node, "Identity", [source])
        return True
    if edits.opset >= 5 and (target := _constant_target(before, after)) is not None:
        edits.rewrite(node, "Reshape", [source, edits.integers(node, target)])
        return True
    if before is None:
        return False
    for op_type, axes in ("Unsqueeze", _added_axes(before, after)), ("Squeeze", _added_axes(after, before)):
        if axes and edits.opset >= 13:
            edits.rewrite(node, op_type, [source, edits.integers(node, axes)])
            return True
        if axes:
            edits.rewrite(node, op_type, [source], [ir.AttrInt64s("axes", axes)])
            return True
    return False


def _merge_reshapes(node: ir.Node, edits: Edits) -> None:
    sources = [graphs.operand(node, 0)]
    while len(sources) <= _LONGEST_CHAIN and (earlier := graphs.producer(sources[-1], *RESHAPES)):
        sources.append(graphs.operand(earlier, 0))
    is_computed = any(stored_tensor(value) is None for value in node.inputs[1:] if value is not None)
    for source in reversed(sources if is_computed else sources[1:]):
        if _reshape_from(source, node, edits):
            return


def _drop_empty_parts(node: ir.Node, edits: Edits) -> None:
    """ATC's manual forbids empty tensors."""
    call = Call.of(node)
    shapes = [call.shape(index) for index in range(len(node.inputs))]
    axis = call.axis(0, len(shapes[0]))
    parts = [graphs.operand(node, index) for index, shape in enumerate(shapes) if shape[axis] != 0]
    if 0 < len(parts) < len(shapes) and len({(*each[:axis], *each[axis + 1 :]) for each in shapes}) == 1:
        edits.rewrite(node, "Concat", parts, [ir.AttrInt64("axis", axis)])


MERGERS: dict[str, Callable[[ir.Node, Edits], None]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _merge_reshapes),
    **dict.fromkeys(("Cast", "CastLike"), _merge_casts),
    "Transpose": _merge_transposes,
    "Slice": _merge_slices,
    "Concat": _drop_empty_parts,
}


def changes_nothing(node: ir.Node) -> bool:
    """Whether the standard node's one result is its first input."""
    if len(node.outputs) != 1 or (source := graphs.optional_operand(node, 0)) is None:
        return False
    [result] = node.outputs
    keeps_shape = shape_of(source) is not None and shape_of(source) == shape_of(result)
    match node.op_type:
        case "Identity":
            return True
        case "Cast":
            return is_plain(dtype_of(source)) and dtype_of(source) == dtype_of(result)
        case "Transpose":
            return (order := _permutation(node)) == sorted(order)
        case "Slice":
            return keeps_shape and all(step > 0 for *_, step in Call.of(node).slices())
        case "Concat":
            return len(node.inputs) == 1
    return keeps_shape and node.op_type in (*RESHAPES, "Expand", "Tile", "Split")
