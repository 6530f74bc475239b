"""SwiGlu: `y = silu(a) * b`, where a and b are the two halves of x."""

import numpy as np
import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, Array, Facts, dtype_of
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.custom_ops._gate import CHIPS, INPUTS, array_halves, halves, joined, shape_of_half

_HALF_BYTES_ON_310P = 64


def infer(x: Facts, right: Facts | None, *, dim: int) -> list[Shape | None]:
    return [shape_of_half(x, right, dim)]


def limits_on_310p(x: Facts, right: Facts | None, *, dim: int) -> None:
    half = shape_of_half(x, right, dim)
    size = half[dim] if half and 0 not in half else None
    require(
        isinstance(size, int) and x.dtype and size * x.dtype.itemsize % _HALF_BYTES_ON_310P == 0,
        f"each half of SwiGlu's input must be a multiple of {_HALF_BYTES_ON_310P} bytes wide, and not empty",
    )


def body(b: Builder, x: ir.Value, right: ir.Value | None, *, dim: int) -> ir.Value:
    gate, linear = halves(b, b.cast(x, FLOAT32), None if right is None else b.cast(right, FLOAT32), dim)
    return b.cast(b.Mul(b.Mul(gate, b.Sigmoid(gate)), linear), dtype_of(x))


def compute(x: Array, right: Array | None, *, dim: int) -> list[Array]:
    gate, linear = array_halves(x, right, dim)
    return [(gate / (1 + np.exp(-gate)) * linear).astype(x.dtype)]


SWI_GLU = register(
    Operator(
        name="SwiGlu",
        summary="y = silu(a) * b, for the two halves a and b of x",
        inputs=INPUTS,
        outputs=(Operand("y", "T"),),
        attributes=(Attribute("dim", -1),),
        chips=CHIPS,
        infer=infer,
        body=body,
        compute=compute,
        built_in=True,
        has_graph_prototype=True,
        family_limits={Family.INFERENCE: limits_on_310p},
        chip_inputs=joined,
        eager_order=("x", "dim"),
        cases=(Case([(3, 10)]), Case([(2, 4, 3)], {"dim": 1}), Case([(2, 5), (2, 5)])),
    )
)
