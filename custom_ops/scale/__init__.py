"""Scale: `y = x * scale + bias`, where scale and bias cover a run of x's axes, called the window."""

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import sum_over, sum_to
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, Array, Facts, dtype_of, known_shape
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.custom_ops.scale import ascend, cpu

MAX_RANK = 8


def _check_window(x: Shape, scale: Shape, axis: int, num_axes: int, scale_from_blob: bool) -> None:
    first = axis % len(x)
    if not scale_from_blob:
        count = len(scale)
    elif num_axes == -1:
        count = len(x) - first
    else:
        count = num_axes
    require(first + count <= len(x), f"{count} axes from axis {axis} do not fit x's shape {dims.describe(x)}")
    if count == 0:
        require(
            dims.may_equal(scale, (1,) * len(scale)),
            f"with num_axes 0, scale must hold one element, not {dims.describe(scale)}",
        )
    elif scale_from_blob or not dims.may_equal(scale, (1,)):
        window = x[first : first + count]
        require(
            dims.may_equal(scale, window),
            f"scale has shape {dims.describe(scale)}, but x of shape {dims.describe(x)} "
            f"needs {dims.describe(window)} at axis {axis}",
        )


def infer(
    x: Facts, scale: Facts, bias: Facts | None, *, axis: int, num_axes: int, scale_from_blob: bool
) -> list[Shape | None]:
    require(num_axes >= -1, f"num_axes must be -1 or more, not {num_axes}")
    require((scale.rank or 0) <= MAX_RANK, f"scale must have rank 8 at most, not {scale.rank}")
    if bias is not None:
        require(
            dims.may_equal(bias.shape, scale.shape),
            f"bias has shape {dims.describe(bias.shape)}, but scale has {dims.describe(scale.shape)}",
        )
    if x.shape is not None:
        rank = len(x.shape)
        require(1 <= rank <= MAX_RANK, f"x must have rank 1 to 8, not {rank}")
        require(-rank <= axis < rank, f"axis {axis} is outside x's rank of {rank}")
        if scale.shape is not None:
            _check_window(x.shape, scale.shape, axis, num_axes, scale_from_blob)
    return [x.shape]


def multiply_add(
    b: Builder,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None,
    *,
    axis: int,
    num_axes: int,
    scale_from_blob: bool,
) -> ir.Value:
    """Mul and Add in the operands' own dtype."""
    rank, window_rank = len(known_shape(x)), len(known_shape(scale))

    def aligned(operand: ir.Value) -> ir.Value:
        if window_rank == 0 or (scale_from_blob and num_axes == 0):
            return b.squeeze(operand, range(window_rank))
        return b.unsqueeze(operand, range(window_rank, rank - axis % rank))

    product = b.Mul(x, aligned(scale))
    return product if bias is None else b.Add(product, aligned(bias))


def body(
    b: Builder,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None,
    *,
    axis: int,
    num_axes: int,
    scale_from_blob: bool,
) -> list[ir.Value]:
    wide = b.cast(x, FLOAT32), b.cast(scale, FLOAT32), None if bias is None else b.cast(bias, FLOAT32)
    y = multiply_add(b, *wide, axis=axis, num_axes=num_axes, scale_from_blob=scale_from_blob)
    return [b.cast(y, dtype_of(x))]


def compute(
    x: Array, scale: Array, bias: Array | None, *, axis: int, num_axes: int, scale_from_blob: bool
) -> list[Array]:
    shape = () if scale.size == 1 else scale.shape + (1,) * (x.ndim - axis % x.ndim - scale.ndim)
    y = x.astype(np.float32, copy=False) * scale.astype(np.float32).reshape(shape)
    if bias is not None:
        y += bias.astype(np.float32).reshape(shape)
    return [y.astype(x.dtype, copy=False)]


def bprop(
    b: Builder,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None,
    out: ir.Value,
    dout: ir.Value,
    **window: int,
) -> list[ir.Value | None]:
    rank, wide = len(known_shape(x)), b.cast(dout, FLOAT32)
    first = window["axis"] % rank
    count = 0 if window["scale_from_blob"] and window["num_axes"] == 0 else len(known_shape(scale))

    def folded(terms: ir.Value) -> ir.Value:
        total = sum_over(b, terms, [axis for axis in range(rank) if not first <= axis < first + count])
        return b.cast(sum_to(b, total, scale) if count else b.reshape_like(total, scale), dtype_of(x))

    return [
        b.fused(SCALE, dout, scale, **window)[0],
        folded(b.Mul(wide, b.cast(x, FLOAT32))),
        None if bias is None else folded(wide),
    ]


SCALE = register(
    Operator(
        name="Scale",
        summary="y = x * scale + bias, with scale and bias spanning a run of x's axes",
        inputs=(Operand("x", "T"), Operand("scale", "T"), Operand("bias", "T", optional=True)),
        outputs=(Operand("y", "T"),),
        attributes=(Attribute("axis", 1), Attribute("num_axes", 1), Attribute("scale_from_blob", True)),
        types={"T": FLOAT_TYPES},
        chips=ascend.CHIPS,
        infer=infer,
        body=body,
        compute=compute,
        bprop=bprop,
        built_in=True,
        fusion_type="ELEMWISE",
        has_graph_prototype=True,
        tiling=ascend.plan,
        cpu_objection=cpu.objection,
        # Without the body's Casts, which would hide the pattern from ONNX Runtime.
        plain_nodes=multiply_add,
        cases=(
            Case([(2, 3, 4), (3,), (3,)]),
            Case([(2, 3, 4), (3, 4)], {"num_axes": -1}),
            Case([(2, 3), (1, 1), (1, 1)], {"num_axes": 0}),
            Case([(2, 3), (1,), (1,)], {"scale_from_blob": False}),
        ),
    )
)
