"""RmsNorm: `y = x * rstd * gamma`, where `rstd = 1 / sqrt(mean(x * x) + epsilon)` over gamma's axes."""

import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, dtype_of
from opfuse.core.operators.operator import Case, Operand, Operator, register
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
        aclnn_types={"epsilon": "double"},
        cases=(Case([(2, 3, 20), (20,)]), Case([(2, 3, 4), (3, 4)], {"epsilon": 0.5})),
    )
)
