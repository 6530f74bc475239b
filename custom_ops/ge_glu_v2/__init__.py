"""GeGluV2: `y = a * gelu(b)`, or `gelu(a) * b`, where a and b are the two halves of x."""

import math

import numpy as np
import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, Array, Facts, dtype_of, known_shape, shape_of
from opfuse.core.operators.npu_plugin import NpuPlugin, Setting
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.custom_ops._gate import CHIPS, INPUTS, array_halves, halves, joined, shape_of_half

# The tanh form is x / 2 * (1 + tanh(SLOPE * (x + CUBIC * x**3))).
SLOPE, CUBIC = math.sqrt(2 / math.pi), 0.044715
_OPSET_WITH_GELU = 20
_MAX_RANK_ON_CHIPS = 8


def infer(
    x: Facts, right: Facts | None, *, dim: int, approximate: int, activate_left: bool
) -> list[Shape | None]:
    require(approximate in (0, 1), f"approximate must be 0 (erf) or 1 (tanh), not {approximate}")
    return [shape_of_half(x, right, dim)] * 2


def chip_limits(x: Facts, right: Facts | None, **_: int) -> None:
    require((x.rank or 0) <= _MAX_RANK_ON_CHIPS, f"GeGluV2 takes rank {_MAX_RANK_ON_CHIPS} at most")


def limits_on_310p(x: Facts, right: Facts | None, *, approximate: int, **_: int) -> None:
    require(approximate == 1, "GeGluV2 has only the tanh form of GELU")


def _gelu(b: Builder, x: ir.Value, approximate: int) -> ir.Value:
    """Spelled so that ONNX Runtime makes one node of it."""
    if b.opset >= _OPSET_WITH_GELU:
        return b.Gelu(x, approximate="tanh" if approximate else "none")
    if approximate:
        growth = b.Add(b.Mul(b.Mul(x, CUBIC), x), 1.0)
        odd = b.Tanh(b.Mul(b.Mul(x, SLOPE), growth))
    else:
        odd = b.Erf(b.Div(x, math.sqrt(2)))
    return b.Mul(b.Mul(x, 0.5), b.Add(odd, 1.0))


def body(
    b: Builder, x: ir.Value, right: ir.Value | None, *, dim: int, approximate: int, activate_left: bool
) -> list[ir.Value]:
    parts = halves(b, b.cast(x, FLOAT32), None if right is None else b.cast(right, FLOAT32), dim)
    gate, linear = parts if activate_left else parts[::-1]
    gelu = _gelu(b, gate, approximate)
    return [b.cast(each, dtype_of(x)) for each in (b.Mul(gelu, linear), gelu)]


def compute(x: Array, right: Array | None, *, dim: int, approximate: int, activate_left: bool) -> list[Array]:
    parts = array_halves(x, right, dim)
    gate, linear = parts if activate_left else parts[::-1]
    if approximate:
        gelu = gate / (1 + np.exp(-2 * SLOPE * gate * (1 + CUBIC * gate * gate)))
    else:
        gelu = gate / 2 * np.vectorize(math.erfc, otypes=[np.float64])(-gate / math.sqrt(2))
    return [(gelu * linear).astype(x.dtype), gelu.astype(x.dtype)]


def _joined_halves(x: ir.Value) -> list[ir.Value] | None:
    """The two halves of the last axis, if a Concat has just joined them."""
    concat = graphs.producer(x, "Concat")
    if concat is None or concat.attributes.get_int("axis") not in (-1, len(known_shape(x)) - 1):
        return None
    parts = [graphs.operand(concat, index) for index in range(len(concat.inputs))]
    shapes = [shape_of(part) for part in parts]
    return parts if len(parts) == 2 and shapes[0] is not None and shapes[0] == shapes[1] else None


def npu_nodes(
    b: Builder,
    _: Setting,
    x: ir.Value,
    right: ir.Value | None,
    *,
    dim: int,
    approximate: int,
    activate_left: bool,
) -> list[ir.Value]:
    """ATC's plugin reads no attribute, so the node must have the defaults."""
    last = len(known_shape(x)) - 1
    require(approximate == 1, "NPUGeglu has only the tanh form of GELU")
    require(dim in (-1, last), "NPUGeglu halves only the last axis")
    if right is not None:
        x = b.Concat(x, right, axis=last)
    if activate_left:
        first, second = _joined_halves(x) or halves(b, x, None, dim)
        x = b.Concat(second, first, axis=last)
    return list(b.fused(GE_GLU, x))


GE_GLU = register(
    Operator(
        name="GeGluV2",
        summary="y = a * gelu(b), or gelu(a) * b, for the two halves a and b of x",
        inputs=INPUTS,
        outputs=(Operand("y", "T"), Operand("gelu", "T")),
        attributes=(Attribute("dim", -1), Attribute("approximate", 1), Attribute("activate_left", False)),
        chips=CHIPS,
        infer=infer,
        body=body,
        compute=compute,
        min_opset=9,
        built_in=True,
        has_graph_prototype=True,
        npu_plugin=NpuPlugin("NPUGeglu", nodes=npu_nodes),
        chip_limits=chip_limits,
        family_limits={Family.INFERENCE: limits_on_310p},
        chip_inputs=joined,
        aclnn_name="aclnnGeGluV3",
        skips_unnamed_outputs=True,
        eager_order=("x", "dim", "approximate", "activate_left"),
        cases=(
            Case([(3, 10)]),
            Case([(2, 4, 3)], {"dim": 1, "approximate": 0, "activate_left": True}),
            Case([(2, 5), (2, 5)], {"approximate": 0}),
        ),
    )
)
