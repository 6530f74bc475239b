"""RmsNorm: `y = x * rstd * gamma`, where `rstd = 1 / sqrt(mean(x * x) + epsilon)` over gamma's axes."""

import math

import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, dtype_of
from opfuse.core.operators.npu_plugin import NpuPlugin, Setting
from opfuse.core.operators.operator import Case, Operand, Operator, register, require
from opfuse.custom_ops import _norm as norm


def chip_dtype_clash(family: Family, x: ir.DataType, gamma: ir.DataType) -> str | None:
    if gamma == x:
        return None
    if family is Family.INFERENCE:
        return "RmsNorm's gamma must have x's dtype"
    return None if gamma == FLOAT32 else "RmsNorm's gamma must have x's dtype or be float32"


def bprop(
    b: Builder, x: ir.Value, gamma: ir.Value, out: list[ir.Value], dout: list[ir.Value | None], **_: float
) -> list[ir.Value | None]:
    of_x, of_gamma = norm.gradients(b, x, gamma, out[1], *dout)
    return [b.cast(of_x, dtype_of(x)), of_gamma]


def npu_nodes(b: Builder, _: Setting, x: ir.Value, gamma: ir.Value, *, epsilon: float) -> list[ir.Value]:
    """ATC's plugin always takes an epsilon of 1e-6. Shrinking x has the effect of a larger one."""
    if norm.is_npu_epsilon(epsilon):
        return list(b.fused(RMS_NORM, x, gamma))
    require(
        norm.NPU_EPSILON < epsilon < math.inf,
        f"NPURmsNorm's epsilon is always {norm.NPU_EPSILON:g}, and scaling x to make it {epsilon:g} could overflow",
    )
    factor = math.sqrt(norm.NPU_EPSILON / epsilon)
    # In 16 bits the product would be rounded, and a small x lost.
    y, rstd = b.fused(RMS_NORM, b.Mul(b.cast(x, FLOAT32), factor), b.cast(gamma, FLOAT32))
    return [b.cast(y, dtype_of(x)), b.Mul(rstd, factor)]


RMS_NORM = register(
    Operator(
        name="RmsNorm",
        summary="y = x / sqrt(mean(x * x) + epsilon) * gamma, over gamma's axes",
        inputs=(Operand("x", "T"), Operand("gamma", "G")),
        outputs=(Operand("y", "T"), Operand("rstd", FLOAT32)),
        attributes=(norm.EPSILON,),
        types={"T": FLOAT_TYPES, "G": FLOAT_TYPES},
        chips=norm.chips("T", "G"),
        family_limits={Family.INFERENCE: norm.limits_on_310p},
        chip_dtype_clash=chip_dtype_clash,
        infer=norm.infer,
        body=norm.body,
        compute=norm.compute,
        bprop=bprop,
        built_in=True,
        has_graph_prototype=True,
        npu_plugin=NpuPlugin("NPURmsNorm", nodes=npu_nodes),
        aclnn_types={"epsilon": "double"},
        cases=(Case([(2, 3, 20), (20,)]), Case([(2, 3, 4), (3, 4)], {"epsilon": 0.5})),
    )
)
