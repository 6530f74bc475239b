"""AddRmsNorm: the sum `x = x1 + x2`, as of a residual connection, and its RmsNorm."""

import numpy as np
import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import BFLOAT16, FLOAT32, Array, Facts, dtype_of
from opfuse.core.operators.npu_plugin import NpuPlugin, Setting
from opfuse.core.operators.operator import Case, Operand, Operator, register, require
from opfuse.custom_ops import _norm as norm
from opfuse.custom_ops.rms_norm import RMS_NORM
from opfuse.custom_ops.rms_norm import npu_nodes as npu_norm


def infer(x1: Facts, x2: Facts, gamma: Facts, **_: float) -> list[Shape | None]:
    require(
        dims.may_equal(x1.shape, x2.shape),
        f"x2 has shape {dims.describe(x2.shape)}, but x1 has {dims.describe(x1.shape)}",
    )
    return [*norm.infer(x1, gamma), x1.shape]


def _sum(b: Builder, x1: ir.Value, x2: ir.Value) -> ir.Value:
    return b.cast(b.Add(b.cast(x1, FLOAT32), b.cast(x2, FLOAT32)), dtype_of(x1))


def body(b: Builder, x1: ir.Value, x2: ir.Value, gamma: ir.Value, *, epsilon: float) -> list[ir.Value]:
    x = _sum(b, x1, x2)
    return [*norm.body(b, x, gamma, epsilon=epsilon), x]


def compute(x1: Array, x2: Array, gamma: Array, *, epsilon: float) -> list[Array]:
    x = (x1.astype(np.float32) + x2.astype(np.float32)).astype(x1.dtype)
    return [*norm.compute(x, gamma, epsilon=epsilon), x]


def bprop(
    b: Builder,
    x1: ir.Value,
    x2: ir.Value,
    gamma: ir.Value,
    out: list[ir.Value],
    dout: list[ir.Value | None],
    epsilon: float,
) -> list[ir.Value | None]:
    dy, drstd, dx = dout
    if dy is None and drstd is None:
        return [dx, dx, None]
    # On a 310P this operator's own rstd is invalid.
    _, rstd = b.fused(RMS_NORM, out[2], gamma, epsilon=epsilon)
    of_sum, of_gamma = norm.gradients(b, out[2], gamma, rstd, dy, drstd)
    if dx is not None:
        of_sum = b.Add(of_sum, b.cast(dx, FLOAT32))
    of_sum = b.cast(of_sum, dtype_of(x1))
    return [of_sum, of_sum, of_gamma]


def npu_nodes(
    b: Builder, setting: Setting, x1: ir.Value, x2: ir.Value, gamma: ir.Value, *, epsilon: float
) -> list[ir.Value]:
    """The sum is a node of its own where the plugin's fixed epsilon or a 310P's invalid rstd would show."""
    lacks_rstd = setting.family is Family.INFERENCE and "rstd" in setting.read_outputs
    if norm.is_npu_epsilon(epsilon) and not lacks_rstd:
        return list(b.fused(ADD_RMS_NORM, x1, x2, gamma))
    x = _sum(b, x1, x2) if dtype_of(x1) == BFLOAT16 else b.Add(x1, x2)
    return [*npu_norm(b, setting, x, gamma, epsilon=epsilon), x]


ADD_RMS_NORM = register(
    Operator(
        name="AddRmsNorm",
        summary="x = x1 + x2, and y = RmsNorm(x, gamma)",
        inputs=(Operand("x1"), Operand("x2"), Operand("gamma")),
        outputs=(Operand("y"), Operand("rstd", FLOAT32), Operand("x")),
        attributes=(norm.EPSILON,),
        chips=norm.chips("T"),
        family_limits={Family.INFERENCE: norm.limits_on_310p},
        infer=infer,
        body=body,
        compute=compute,
        bprop=bprop,
        built_in=True,
        has_graph_prototype=True,
        npu_plugin=NpuPlugin("NPUAddRmsNorm", nodes=npu_nodes),
        aclnn_types={"epsilon": "double"},
        cases=(
            Case([(2, 3, 20), (2, 3, 20), (20,)]),
            Case([(2, 3, 4), (2, 3, 4), (3, 4)], {"epsilon": 0.5}),
        ),
    )
)
