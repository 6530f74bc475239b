"""What SwiGlu and GeGluV2 share. Each multiplies one half of x by an activation of the other.

On a CPU the halves may also be two tensors, x and `right`, which spares the copy that would join them.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT16, FLOAT32, Array, Facts, known_shape
from opfuse.core.operators.operator import Operand, require

INPUTS = Operand("x", "T"), Operand("right", "T", optional=True, cpu_only=True)
CHIPS = {
    Family.A2: {},
    Family.A3: {},
    Family.ASCEND_950: {},
    Family.INFERENCE: {"T": (FLOAT32, FLOAT16)},
}


def shape_of_half(x: Facts, right: Facts | None, dim: int) -> Shape | None:
    if x.shape is None:
        return None
    rank = len(x.shape)
    require(-rank <= dim < rank, f"dim {dim} is outside x's rank of {rank}")
    if right is not None:
        require(
            dims.may_equal(right.shape, x.shape),
            f"right has shape {dims.describe(right.shape)}, but x has {dims.describe(x.shape)}",
        )
        return x.shape
    shape, size = list(x.shape), x.shape[dim]
    is_odd = isinstance(size, int) and size % 2 == 1
    require(not is_odd, f"x has the odd size {size} on dim {dim}, so it has no halves")
    shape[dim] = dims.divide(size, 2)
    return tuple(shape)


def halves(b: Builder, x: ir.Value, right: ir.Value | None, dim: int) -> Sequence[ir.Value]:
    if right is not None:
        return x, right
    count = {"num_outputs": 2} if b.opset >= 18 else {}
    return b.node("", "Split", [x], {"axis": dim % len(known_shape(x)), **count}, output_count=2).outputs


def array_halves(x: Array, right: Array | None, dim: int) -> list[Array]:
    """In float64."""
    parts = np.split(x, 2, dim) if right is None else [x, right]
    return [part.astype(np.float64) for part in parts]


def joined(b: Builder, x: ir.Value, right: ir.Value, *, dim: int, **_: int) -> ir.Value:
    return b.Concat(x, right, axis=dim % len(known_shape(x)))
