"""RotaryPositionEmbedding: `y = x * cos + turned(x) * sin`, where each pair (a, b) of a row turns into (-b, a)."""

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import sum_to
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, Array, Facts, dtype_of, facts_of, known_shape, set_facts
from opfuse.core.operators.npu_plugin import NpuPlugin
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.custom_ops.rotary_position_embedding import ascend

MAX_RANK = 8
# The modes. A pair is one element from each half of the row, or two neighbours.
HALF, INTERLEAVED = 0, 1


def infer(x: Facts, cos: Facts, sin: Facts, *, mode: int) -> list[Shape | None]:
    require(mode in (HALF, INTERLEAVED), f"mode must be 0 or 1, not {mode}")
    require(
        dims.may_equal(sin.shape, cos.shape),
        f"sin has shape {dims.describe(sin.shape)}, but cos has {dims.describe(cos.shape)}",
    )
    if x.shape is None:
        return [None]
    require(1 <= len(x.shape) <= MAX_RANK, f"x must have rank 1 to 8, not {len(x.shape)}")
    width = x.shape[-1]
    require(not isinstance(width, int) or width % 2 == 0, f"x's last axis must be even, not {width}")
    if cos.shape is not None:
        leading = zip(cos.shape[:-1], x.shape, strict=False)
        clashes = any(dims.differ(own, 1) and dims.differ(own, full) for own, full in leading)
        require(
            cos.rank == x.rank and not clashes and not dims.differ(cos.shape[-1], width),
            f"cos has shape {dims.describe(cos.shape)}, but needs x's {dims.describe(x.shape)}, "
            "with 1 allowed on all axes but the last",
        )
    return [x.shape]


def _turned(b: Builder, x: ir.Value, mode: int) -> ir.Value:
    last = len(known_shape(x)) - 1
    shape = b.Shape(x)
    width = b.Gather(shape, b.constant([last]))

    def part(start: ir.Value, end: ir.Value, step: int) -> ir.Value:
        return b.Slice(x, start, end, b.constant([last]), b.constant([step]))

    if mode == HALF:
        middle = b.Div(width, 2)
        turned = b.Concat(b.Neg(part(middle, width, 1)), part(b.constant([0]), middle, 1), axis=last)
    else:
        pair = b.Neg(part(b.constant([1]), width, 2)), part(b.constant([0]), width, 2)
        stacked = b.Concat(*(b.unsqueeze(each, [last + 1]) for each in pair), axis=last + 1)
        turned = b.Reshape(stacked, shape)
    set_facts(turned, Facts(dtype_of(x), facts_of(x).shape))
    return turned


def body(b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, *, mode: int) -> list[ir.Value]:
    wide = b.cast(x, FLOAT32)
    y = b.Add(b.Mul(wide, b.cast(cos, FLOAT32)), b.Mul(_turned(b, wide, mode), b.cast(sin, FLOAT32)))
    return [b.cast(y, dtype_of(x))]


def compute(x: Array, cos: Array, sin: Array, *, mode: int) -> list[Array]:
    half = x.shape[-1] // 2
    first, second = (
        (np.s_[..., :half], np.s_[..., half:]) if mode == HALF else (np.s_[..., ::2], np.s_[..., 1::2])
    )
    wide, sin = x.astype(np.float32), sin.astype(np.float32)
    y = wide * cos.astype(np.float32)
    y[first] -= wide[second] * sin[first]
    y[second] += wide[first] * sin[second]
    return [y.astype(x.dtype, copy=False)]


def bprop(
    b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, out: ir.Value, dout: ir.Value, *, mode: int
) -> list[ir.Value]:
    wide, dy = b.cast(x, FLOAT32), b.cast(dout, FLOAT32)
    # The transpose of a quarter turn is its negative.
    of_x = b.Sub(b.Mul(dy, b.cast(cos, FLOAT32)), _turned(b, b.Mul(dy, b.cast(sin, FLOAT32)), mode))
    of_cos = sum_to(b, b.Mul(dy, wide), cos, own_axes=1)
    of_sin = sum_to(b, b.Mul(dy, _turned(b, wide, mode)), sin, own_axes=1)
    return [b.cast(each, dtype_of(x)) for each in (of_x, of_cos, of_sin)]


ROTARY = register(
    Operator(
        name="RotaryPositionEmbedding",
        summary="y = x * cos + turned(x) * sin, where each pair (a, b) of a row turns into (-b, a)",
        inputs=(Operand("x"), Operand("cos"), Operand("sin")),
        outputs=(Operand("y"),),
        attributes=(Attribute("mode", HALF),),
        chips=ascend.CHIPS,
        chip_limits=ascend.chip_limits,
        family_limits=ascend.FAMILY_LIMITS,
        infer=infer,
        body=body,
        compute=compute,
        bprop=bprop,
        min_opset=10,
        built_in=True,
        has_graph_prototype=True,
        npu_plugin=NpuPlugin("NPURotaryPositionEmbedding", ("mode",)),
        cases=(
            Case([(2, 3, 2, 8), (1, 3, 1, 8), (1, 3, 1, 8)]),
            Case([(2, 2, 3, 6), (1, 1, 3, 6), (1, 1, 3, 6)], {"mode": INTERLEAVED}),
        ),
    )
)
