"""Shape rules for the operators that carry symbolic sizes. ONNX's own inference covers the rest."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import BOOL, INT32, INT64
from opfuse.core.inference import reshaping
from opfuse.core.inference.call import Call, NotKnownError, normal_axis

# A rule gives the shape of the only output, or a list with one shape per output.
Rule = Callable[[Call], Shape | list[Shape]]
RULES: dict[str, Rule] = {}
_R = TypeVar("_R", bound=Rule)

# Exporters write this or more for "to the end".
_SLICE_END = 2**31 - 1

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")

# Operators of other domains whose first output is laid out like their first input.
LIKE_FIRST_INPUT = {
    ("com.microsoft", name)
    for name in ("AllReduce", "BiasGelu", "FastGelu", "Gelu", "QuickGelu", "SkipLayerNormalization")
}


def rule(*op_types: str) -> Callable[[_R], _R]:
    def add(function: _R) -> _R:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return add


def result_dtype(call: Call, output: int = 0) -> ir.DataType | None:
    """The dtype of an output of an operator in RULES."""
    if call.op_type.endswith("Window") or call.op_type == "MelWeightMatrix":
        return ir.DataType(call.attribute("output_datatype", ir.DataType.FLOAT))
    if call.op_type == "ConvInteger":
        return INT32
    if call.op_type == "QLinearConv":
        return call.input(7).dtype
    if call.op_type in COMPARISONS:
        return BOOL
    if call.op_type in ("Shape", "Size", "NonZero") or (call.op_type == "MaxPool" and output):
        return INT64
    if call.op_type == "Cast":
        return ir.DataType(call.attribute("to"))
    if call.op_type == "ConstantOfShape":
        fill = call.attribute("value")
        return ir.DataType.FLOAT if fill is None else ir.DataType(fill.dtype)
    if call.op_type in ("Where", "CastLike"):
        return call.input(1).dtype
    return call.input(0).dtype


@rule(
    "Identity", "Cast", "CastLike", "Neg", "Not", "Abs", "Exp", "Log", "Sqrt", "Reciprocal", "Floor", "Ceil"
)
@rule("Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Sin", "Cos", "Clip", "Softmax", "LogSoftmax", "Trilu")
@rule("GroupNormalization", "InstanceNormalization", "MeanVarianceNormalization", "ScatterND")
@rule("OptionalGetElement")  # of a plain tensor
def _same_shape(call: Call) -> Shape:
    return call.shape()


@rule("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "And", "Or", "Xor", "Where")
@rule(*COMPARISONS, "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _broadcast(call: Call) -> Shape:
    return dims.broadcast(*map(call.shape, range(len(call.inputs))))


@rule("PRelu")
def _prelu(call: Call) -> Shape:
    """ONNX gives the result the shape of x. ONNX Runtime lets the slope widen it."""
    x, both = call.shape(), _broadcast(call)
    if len(x) != len(both):
        return tuple(dims.disputed() for _ in both)
    return tuple(size if size == widened else dims.disputed() for size, widened in zip(x, both, strict=True))


@rule("Einsum")
def _einsum(call: Call) -> Shape:
    left, arrow, right = "".join(call.attribute("equation").split()).replace("...", ".").partition("->")
    sizes: dict[str, list[Shape]] = {}
    for index, term in enumerate(left.split(",")):
        rest = call.shape(index)
        spare = len(rest) - len(term) + 1
        for label in term:
            count = spare if label == "." else 1
            sizes.setdefault(label, []).append(rest[:count])
            rest = rest[count:]
    if not arrow:
        once = sorted(label for label in sizes if label != "." and left.count(label) == 1)
        right = "." * ("." in left) + "".join(once)
    if "." in left and "." not in right:
        raise ValueError("runtimes differ on an ellipsis that the result leaves out")
    return tuple(size for label in right for size in _einsum_axes(sizes[label]))


def _einsum_axes(operands: list[Shape]) -> Shape:
    # ONNX takes the first operand's size, and ONNX Runtime has its own idea of 0 beside 1.
    result = dims.broadcast(*operands)
    given = {size for shape in operands for size in shape}
    is_plain = len(set(operands)) == 1
    return tuple(
        size if is_plain or (size in given and dims.is_positive(size)) else dims.disputed() for size in result
    )


@rule("Shape")
def _shape(call: Call) -> Shape:
    return (len(call.shape()[call.attribute("start") : call.attribute("end")]),)


@rule("Size")
def _size(call: Call) -> Shape:
    return ()


def _sizes(call: Call, index: int) -> Shape:
    return tuple(dims.maximum(dim, 0) for dim in call.dims(index) or ())


@rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> Shape:
    return _sizes(call, 0)


@rule("Expand")
def _expand(call: Call) -> Shape:
    return dims.broadcast(call.shape(), _sizes(call, 1))


@rule("Tile")
def _tile(call: Call) -> Shape:
    return tuple(size * count for size, count in zip(call.shape(), _sizes(call, 1), strict=True))


@rule("Reshape")
def _reshape(call: Call) -> Shape:
    target = call.dims(1, "shape")
    if target is None:
        raise NotKnownError
    return reshaping.result(call.input(0).shape, target, bool(call.attribute("allowzero", 0)))


@rule("Flatten")
def _flatten(call: Call) -> Shape:
    axis = call.attribute("axis", 1)
    return dims.product(call.shape()[:axis]), dims.product(call.shape()[axis:])


@rule("Unsqueeze")
def _unsqueeze(call: Call) -> Shape:
    shape, axes = list(call.shape()), call.ints(1, "axes") or []
    for axis in sorted(normal_axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return tuple(shape)


@rule("Squeeze")
def _squeeze(call: Call) -> Shape:
    shape = call.shape()
    if axes := call.ints(1, "axes"):
        dropped = {normal_axis(axis, len(shape)) for axis in axes}
        return tuple(dim for axis, dim in enumerate(shape) if axis not in dropped)
    if axes is not None or dims.as_ints(shape) is None:
        raise ValueError("which axes are dropped is decided at run time")
    return tuple(dim for dim in shape if dim != 1)


@rule("Transpose")
def _transpose(call: Call) -> Shape:
    shape = call.shape()
    return tuple(shape[axis] for axis in call.attribute("perm", reversed(range(len(shape)))))


@rule("Concat")
def _concat(call: Call) -> Shape:
    shapes = [call.shape(index) for index in range(len(call.inputs))]
    joined = call.axis(0, len(shapes[0]))
    return tuple(
        sum(sizes) if axis == joined else _shared_size(shapes, axis)
        for axis, sizes in enumerate(zip(*shapes, strict=True))
    )


def _shared_size(shapes: list[Shape], axis: int) -> Dim:
    """ONNX Runtime takes the first input that is not empty, or else the very first, and lets empty ones differ."""
    if filled := [shape[axis] for shape in shapes if all(map(dims.is_positive, shape))]:
        return filled[0]
    first = shapes[0]
    rivals = [dims.product(shape) for shape in shapes if shape[axis] != first[axis]]
    if all(dims.is_zero_with(rival, dims.product(first)) for rival in rivals):
        return first[axis]
    return dims.disputed()


@rule("Split")
def _split(call: Call) -> list[Shape]:
    shape, count = call.shape(), call.output_count
    axis = call.axis(0, len(shape))
    sizes = call.dims(1, "split")
    if not sizes:
        part = dims.divide(shape[axis], count)
        if part * count != shape[axis]:
            part = dims.divide(shape[axis] + count - 1, count)
        sizes = [*[part] * (count - 1), shape[axis] - part * (count - 1)]
    return [(*shape[:axis], dims.maximum(size, 0), *shape[axis + 1 :]) for size in sizes]


def _slice_length(size: Dim, start: Dim, end: Dim, step: int) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        if step < 0 and (start < -size or end >= _SLICE_END):
            return dims.unknown()  # runtimes clamp these differently
        return len(range(size)[start:end:step])
    if step < 0:
        return dims.unknown()

    def position(index: Dim) -> Dim:
        if isinstance(index, int) and abs(index) >= _SLICE_END:
            return size if index > 0 else 0
        if dims.is_nonnegative(index):
            return index
        if dims.is_nonnegative(-index - 1):
            return dims.maximum(size + index, 0)
        return dims.unknown()

    extent = dims.maximum(dims.minimum(position(end), size) - position(start), 0)
    return dims.divide(extent + step - 1, step)


@rule("Slice")
def _slice(call: Call) -> Shape:
    shape = list(call.shape())
    for axis, start, end, step in call.slices():
        shape[axis] = _slice_length(shape[axis], start, end, step)
    return tuple(shape)


@rule("Pad")
def _pad(call: Call) -> Shape:
    shape, pads = list(call.shape()), call.dims(1, "pads") or []
    axes = call.ints(3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] = dims.maximum(shape[axis] + before + after, 0)
    return tuple(shape)


@rule("Resize", "Upsample")
def _resize(call: Call) -> Shape:
    shape = list(call.shape())
    axes = call.attribute("axes", range(len(shape)))
    if call.has(3) and call.shape(3) != (0,):
        stretches = call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
        for axis, size in zip(axes, _sizes(call, 3), strict=True):
            shape[axis] = size if stretches else dims.disputed()
        return tuple(shape)
    scales = call.attribute("scales") or call.input(2 if call.has(2) else 1).elements
    crops = call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    for axis, scale in zip(axes, [None] * len(axes) if scales is None else scales, strict=True):
        shape[axis] = dims.disputed() if crops else _scaled(shape[axis], scale)
    return tuple(shape)


def _scaled(size: Dim, scale: float | None) -> Dim:
    if scale is None:
        return dims.unknown()
    if not isinstance(size, int):
        if math.frexp(scale)[0] != 0.5:
            return dims.decided_by(size, ("resize", float(scale)))
        # A power of two rounds nothing.
        above, below = float(scale).as_integer_ratio()
        return dims.maximum(dims.divide(size * above, below), 0)
    # ONNX multiplies in float64, and ONNX Runtime in float32.
    exact = int(size * float(scale))
    return exact if exact == int(np.float32(size) * np.float32(scale)) else dims.disputed()


@rule("Gather")
def _gather(call: Call) -> Shape:
    shape = call.shape()
    axis = call.axis(0, len(shape))
    return (*shape[:axis], *call.shape(1), *shape[axis + 1 :])


@rule("StringNormalizer")
def _normalized_strings(call: Call) -> Shape:
    return *call.shape()[:-1], dims.unknown()


@rule("GatherElements")
def _gather_elements(call: Call) -> Shape:
    return call.shape(1)


@rule("NegativeLogLikelihoodLoss")
def _likelihood(call: Call) -> Shape:
    # ONNX takes the scores' sizes, but ONNX Runtime accepts fewer labels than rows.
    return call.shape(1) if call.attribute("reduction") == "none" else ()


@rule("Range")
def _range(call: Call) -> Shape:
    [start], [end], [step] = call.dims(0) or [], call.dims(1) or [], call.ints(2) or []
    extent = dims.maximum(end - start if step > 0 else start - end, 0)
    return (dims.divide(extent + abs(step) - 1, abs(step)),)


@rule("NonZero")
def _non_zero(call: Call) -> Shape:
    if not call.shape():
        raise NotKnownError
    return len(call.shape()), dims.unknown()


@rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSumExp", "ReduceL1")
@rule("ReduceL2", "ReduceLogSum", "ReduceSumSquare")
def _reduce(call: Call) -> Shape:
    axes, keep = call.reduced_axes(), call.attribute("keepdims", 1)
    return tuple(
        1 if axis in axes else dim for axis, dim in enumerate(call.shape()) if keep or axis not in axes
    )


@rule("MatMul")
def _matmul(call: Call) -> Shape:
    left, right = call.shape(0), call.shape(1)
    return (*dims.broadcast(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))
