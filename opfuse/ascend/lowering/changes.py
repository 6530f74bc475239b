"""Forms for the operators that changed in a way that their schemas do not spell out."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opfuse.ascend.lowering import formulas
from opfuse.ascend.lowering.forms import (
    Form,
    NoFormError,
    Results,
    attributes_of,
    need_dtype,
    need_ints,
    need_shape,
    need_size,
    operands,
)
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT64, UINT8, dtype_of, shape_of
from opfuse.core.inference import constant_of

# For each operator, the opsets that changed it, and the forms that do without each change. A form may give
# nodes that are still too new in other ways; they are lowered in turn.
UNDO: dict[str, list[tuple[int, Form]]] = {}


def _undoes(since: int, *op_types: str) -> Callable[[Form], Form]:
    def add(form: Form) -> Form:
        for op_type in op_types:
            UNDO.setdefault(op_type, []).append((since, form))
        return form

    return add


def _again(b: Builder, node: ir.Node, *inputs: ir.Value | None, without: tuple[str, ...] = ()) -> Results:
    attributes = {name: each for name, each in node.attributes.items() if name not in without}
    return b.node("", node.op_type, inputs or node.inputs, attributes, len(node.outputs)).outputs


def _is_empty(value: ir.Value | None) -> bool:
    return value is None or dims.static_size(shape_of(value)) == 0


_undoes(17, "LayerNormalization")(formulas.norm_node)
_undoes(23, "RMSNormalization")(formulas.norm_node)


@_undoes(20, "Gelu")
def _gelu(b: Builder, node: ir.Node) -> Results:
    is_tanh = node.attributes.get_string("approximate") == "tanh"
    formula = formulas.tanh_gelu if is_tanh else formulas.erf_gelu
    return [formula(b, graphs.operand(node, 0))]


@_undoes(24, "Swish")
def _swish(b: Builder, node: ir.Node) -> Results:
    return [formulas.swish(b, graphs.operand(node, 0), node.attributes.get_float("alpha", 1.0))]


@_undoes(18, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@_undoes(18, "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
def _reduce(b: Builder, node: ir.Node) -> Results:
    x, given = graphs.operand(node, 0), graphs.optional_operand(node, 1)
    axes = [] if given is None or _is_empty(given) else need_ints(given, "axes")
    keep = node.attributes.get_int("keepdims", 1)
    if not axes and node.attributes.get_int("noop_with_empty_axes"):
        # Nothing is summed, but a square or a logarithm is still taken.
        x, axes, keep = b.unsqueeze(x, [0]), [0], 0
    attributes = {"keepdims": keep, "axes": axes or None}
    return b.node("", node.op_type, [x], attributes).outputs


@_undoes(20, "ReduceMax", "ReduceMin")
def _reduce_bool(b: Builder, node: ir.Node) -> Results:
    x, axes = graphs.operand(node, 0), graphs.optional_operand(node, 1)
    if dtype_of(x) != BOOL:
        return _again(b, node)
    reduced = b.node("", node.op_type, [b.cast(x, UINT8), axes], attributes_of(node))
    return [b.cast(reduced.outputs[0], BOOL)]


@_undoes(18, "Split")
def _split(b: Builder, node: ir.Node) -> Results:
    if "num_outputs" not in node.attributes:
        return _again(b, node)
    x, axis, count = graphs.operand(node, 0), node.attributes.get_int("axis", 0), len(node.outputs)
    shape = shape_of(x)
    if shape and isinstance(size := shape[axis], int):
        part = (size + count - 1) // count
        sizes = b.constant(np.diff(np.minimum(np.arange(count + 1) * part, size)))
    elif shape and dims.divide_exactly(shape[axis], count) is not None:
        return _again(b, node, x, without=("num_outputs",))
    else:
        length = b.Gather(b.Shape(x), b.constant([axis]))
        full = b.Div(b.Add(length, count - 1), count)
        sizes = b.Concat(*[full] * (count - 1), b.Sub(length, b.Mul(full, count - 1)), axis=0)
    return _again(b, node, x, sizes, without=("num_outputs",))


def _spread(b: Builder, given: ir.Value, axes: list[int], rank: int, others: ir.Value) -> ir.Value:
    """`others` has one or two runs of an entry per axis. `given` replaces the entries of these axes."""
    length = need_size(others, 0, "the rank")
    places = [run + axis % rank for run in range(0, length, rank) for axis in axes]
    order = np.arange(length)
    order[places] = length + np.arange(len(places))
    known, rest = constant_of(given), constant_of(others)
    if known is not None and rest is not None:
        return b.constant(np.concatenate([rest, known])[order], dtype_of(given))
    return b.Gather(b.Concat(others, given, axis=0), b.constant(order))


@_undoes(18, "Pad")
def _pad_axes(b: Builder, node: ir.Node) -> Results:
    x, pads = graphs.operand(node, 0), graphs.operand(node, 1)
    if (axes := graphs.optional_operand(node, 3)) is not None:
        rank = len(need_shape(x))
        pads = _spread(b, pads, need_ints(axes, "axes"), rank, b.constant([0] * 2 * rank))
    return _again(b, node, x, pads, graphs.optional_operand(node, 2))


@_undoes(19, "Pad")
def _pad_wrap(b: Builder, node: ir.Node) -> Results:
    if node.attributes.get_string("mode") != "wrap":
        return _again(b, node)
    x, pads = graphs.operand(node, 0), need_ints(graphs.operand(node, 1), "pads")
    given, count = graphs.optional_operand(node, 3), len(pads) // 2
    if any(each < 0 for each in pads):
        raise NoFormError("it both wraps and crops")
    axes = range(count) if given is None else need_ints(given, "axes")
    for axis, before, after in zip(axes, pads[:count], pads[count:], strict=True):
        if before or after:
            size = need_size(x, axis, "the size of an axis that wraps")
            x = b.Gather(x, b.constant(np.arange(-before, size + after) % max(size, 1)), axis=axis)
    return [x]


@_undoes(18, "Resize")
def _resize(b: Builder, node: ir.Node) -> Results:
    x = graphs.operand(node, 0)
    roi, scales, sizes = (None if _is_empty(each) else each for each in operands(node, 4)[1:])
    if node.attributes.get_int("antialias") and node.attributes.get_string("mode", "nearest") != "nearest":
        raise NoFormError("opsets before 18 have no `antialias`")
    if sizes and node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoFormError("opsets before 18 cannot keep the aspect ratio")
    if node.attributes.get_string("coordinate_transformation_mode") != "tf_crop_and_resize":
        roi = None
    if axes := list(node.attributes.get_ints("axes", ())):
        rank = len(need_shape(x))
        if roi:
            roi = _spread(b, roi, axes, rank, b.constant([0] * rank + [1] * rank, need_dtype(roi)))
        if scales:
            scales = _spread(b, scales, axes, rank, b.constant([1] * rank, FLOAT32))
        if sizes:
            sizes = _spread(b, sizes, axes, rank, b.Shape(x))
    return _again(b, node, x, roi, scales, sizes, without=("axes", "antialias", "keep_aspect_ratio_policy"))


@_undoes(20, "GridSample")
def _grid_sample(b: Builder, node: ir.Node) -> Results:
    x, grid = graphs.operand(node, 0), graphs.operand(node, 1)
    if len(shape_of(grid) or need_shape(x)) != 4:
        raise NoFormError("opsets before 20 sample only in two dimensions")
    mode = node.attributes.get_string("mode", "linear")
    older = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return [b.GridSample(x, grid, **{**attributes_of(node), "mode": older})]


@_undoes(20, "AffineGrid")
def _affine_grid(b: Builder, node: ir.Node) -> Results:
    """ONNX's own body chooses between two and three dimensions with If."""
    theta, size = graphs.operand(node, 0), graphs.operand(node, 1)
    count = need_size(size, 0, "the number of dimensions") - 2
    extent = b.Gather(size, b.constant(range(2, 2 + count)))
    coordinates = []
    for axis in reversed(range(count)):
        length = b.cast(b.Gather(size, b.constant(2 + axis)), FLOAT32)
        doubled = b.Mul(b.Range(b.like(0, length), length, 1), 2)
        if node.attributes.get_int("align_corners"):
            line = b.Sub(b.Div(doubled, b.Max(b.Sub(length, 1), 1)), 1)
        else:
            line = b.Sub(b.Div(b.Add(doubled, 1), length), 1)
        coordinates.append(b.Expand(b.unsqueeze(line, range(1, count - axis)), extent))
    coordinates.append(b.Expand(b.constant(1, FLOAT32), extent))
    points = b.Concat(*(b.Reshape(each, b.constant([-1, 1])) for each in coordinates), axis=1)
    moved = b.MatMul(b.cast(points, need_dtype(theta)), b.Transpose(theta, perm=[0, 2, 1]))
    return [b.Reshape(moved, b.Concat(b.constant([0]), extent, b.constant([count]), axis=0))]


@_undoes(20, "DFT")
def _dft(b: Builder, node: ir.Node) -> Results:
    x, given = graphs.operand(node, 0), graphs.optional_operand(node, 2)
    [axis] = [-2] if given is None else need_ints(given, "axis")
    length = graphs.optional_operand(node, 1)
    return [b.DFT(x, length, **attributes_of(node), axis=axis % len(need_shape(x)))]


@_undoes(22, "AveragePool", "MaxPool")
def _pool(b: Builder, node: ir.Node) -> Results:
    """Since opset 22, `ceil_mode` leaves out a last window that would start in the padding."""
    if not node.attributes.get_int("ceil_mode"):
        return _again(b, node)
    kernel = node.attributes.get_ints("kernel_shape", ())
    count, shape = len(kernel), shape_of(graphs.operand(node, 0))
    pads = node.attributes.get_ints("pads", [0] * 2 * count)
    strides, dilations = (node.attributes.get_ints(name, [1] * count) for name in ("strides", "dilations"))
    for axis, stride in enumerate(strides):
        window = (kernel[axis] - 1) * dilations[axis] + 1
        size = shape[2 + axis] if shape else None
        padding = pads[axis] + pads[count + axis]
        overhang = (window - size - padding) % stride if isinstance(size, int) else stride - 1
        if pads[count + axis] + overhang >= window:
            raise NoFormError(
                "its last window may start in the padding, and opsets before 22 keep that window"
            )
    return _again(b, node)


@_undoes(28, "BitShift")
def _bit_shift(b: Builder, node: ir.Node) -> Results:
    amount = graphs.operand(node, 1)
    if max(need_ints(amount, "Y"), default=0) >= need_dtype(amount).bitwidth:
        raise NoFormError("opsets before 28 leave a shift by the whole width undefined")
    return _again(b, node)


@_undoes(27, "Range")
def _range(b: Builder, node: ir.Node) -> Results:
    bounds = [graphs.operand(node, index) for index in range(3)]
    dtype = need_dtype(bounds[0])
    if not dtype.is_floating_point() or dtype.bitwidth > 16:
        return [b.Range(*bounds)]
    if node.attributes.get_int("stash_type", FLOAT32) != FLOAT32:
        raise NoFormError("it does not count in float32")
    return [b.cast(b.Range(*(b.cast(each, FLOAT32) for each in bounds)), dtype)]


@_undoes(28, "Mod")
def _mod(b: Builder, node: ir.Node) -> Results:
    if not node.attributes.get_int("fmod") and need_dtype(graphs.operand(node, 0)).is_floating_point():
        raise NoFormError("opsets before 28 have no `fmod` of 0 for floats")
    return _again(b, node)


@_undoes(20, "IsInf")
def _is_inf(b: Builder, node: ir.Node) -> Results:
    x = graphs.operand(node, 0)
    return _again(b, node, b.cast(x, FLOAT32) if dtype_of(x) in (FLOAT16, BFLOAT16) else x)


@_undoes(29, "GatherND", "ScatterND")
def _wide_indices(b: Builder, node: ir.Node) -> Results:
    if node.attributes.get_string("reduction") == "mean":
        raise NoFormError("opsets before 29 have no `reduction` of `mean`")
    return _again(b, node, node.inputs[0], b.cast(graphs.operand(node, 1), INT64), *node.inputs[2:])


@_undoes(29, "Gemm")
def _gemm(b: Builder, node: ir.Node) -> Results:
    """Since opset 29, the first operand may have any rank."""
    x, weights = graphs.operand(node, 0), graphs.operand(node, 1)
    rank = len(need_shape(x))
    if rank == 2:
        return _again(b, node)
    if node.attributes.get_int("transA") and rank > 2:
        x = b.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])
    if node.attributes.get_int("transB"):
        weights = b.Transpose(weights, perm=[1, 0])
    y = formulas.scaled(b, b.MatMul(x, weights), node.attributes.get_float("alpha", 1.0))
    bias, beta = graphs.optional_operand(node, 2), node.attributes.get_float("beta", 1.0)
    return [y if bias is None or not beta else b.Add(y, formulas.scaled(b, bias, beta))]


def upsample(b: Builder, node: ir.Node) -> Results:
    """Upsample, or Resize of opset 10, in opset 11. ONNX's converter would move the pixels' centres."""
    x, scales = graphs.operand(node, 0), graphs.optional_operand(node, 1)
    if scales is None:
        if "scales" not in node.attributes:
            raise NoFormError("it is older than opset 7")
        scales = b.constant(node.attributes.get_floats("scales", ()), FLOAT32)
    mode, rounding = node.attributes.get_string("mode", "nearest"), "floor"
    if node.op_type == "Resize" and mode == "nearest":
        # ONNX Runtime rounds up along an axis that shrinks.
        factors = constant_of(scales)
        if factors is None or factors.min() < 1 < factors.max():
            raise NoFormError("its scales are not constants that all enlarge or all shrink")
        rounding = "ceil" if factors.min() < 1 else "floor"
    attributes = {"mode": mode, "nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
    return [b.Resize(x, b.constant([], FLOAT32), scales, **attributes)]
