"""What RmsNorm and AddRmsNorm share. A row is x's last axes, as many as gamma has."""

import numpy as np
import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.adjoints import sum_over
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT16, FLOAT32, Array, Facts, dtype_of, known_shape
from opfuse.core.operators.operator import Attribute, require

MAX_RANK = 8
EPSILON = Attribute("epsilon", 1e-6)
# What ATC's own plugins take, whatever the node says.
NPU_EPSILON = 1e-6
_FEWEST_BYTES_ON_310P = 32


def chips(*type_variables: str) -> dict[Family, dict[str, tuple[ir.DataType, ...]]]:
    without_bfloat16 = dict.fromkeys(type_variables, (FLOAT32, FLOAT16))
    return {Family.A2: {}, Family.A3: {}, Family.ASCEND_950: {}, Family.INFERENCE: dict(without_bfloat16)}


def infer(x: Facts, gamma: Facts, **_: float) -> list[Shape | None]:
    """The shapes of y and rstd."""
    require(x.rank is None or 1 <= x.rank <= MAX_RANK, f"x must have rank 1 to 8, not {x.rank}")
    require(gamma.rank != 0, "gamma must have rank 1 or more")
    if x.shape is None or gamma.shape is None:
        return [x.shape, None]
    count = len(gamma.shape)
    require(
        dims.may_equal(gamma.shape, x.shape[-count:]),
        f"gamma has shape {dims.describe(gamma.shape)}, which is not the end of x's {dims.describe(x.shape)}",
    )
    return [x.shape, x.shape[:-count] + (1,) * count]


def limits_on_310p(x: Facts, *others: Facts, **_: float) -> None:
    width = x.shape[-1] if x.shape else None
    require(
        isinstance(width, int) and x.dtype and width * x.dtype.itemsize >= _FEWEST_BYTES_ON_310P,
        f"a norm's last axis must be proven to hold {_FEWEST_BYTES_ON_310P} bytes or more",
    )


def is_npu_epsilon(epsilon: float) -> bool:
    """A stored attribute is float32."""
    return bool(np.float32(epsilon) == np.float32(NPU_EPSILON))


def compute(x: Array, gamma: Array, *, epsilon: float) -> list[Array]:
    wide = x.astype(np.float32)
    row_axes = tuple(range(-gamma.ndim, 0))
    total = np.sum(wide * wide, row_axes, np.float64, keepdims=True)
    rstd = (1 / np.sqrt(total / max(gamma.size, 1) + epsilon)).astype(np.float32)
    return [(wide * rstd * gamma.astype(np.float32)).astype(x.dtype), rstd]


def _row_axes(x: ir.Value, gamma: ir.Value) -> list[int]:
    rank = len(known_shape(x))
    return list(range(rank - len(known_shape(gamma)), rank))


def body(b: Builder, x: ir.Value, gamma: ir.Value, *, epsilon: float) -> list[ir.Value]:
    """Spelled so that a stock ONNX Runtime makes one SimplifiedLayerNormalization of it."""
    wide = b.cast(x, FLOAT32)
    mean_square = b.reduce("ReduceMean", b.Pow(wide, 2), _row_axes(x, gamma), keep=True)
    rstd = b.Div(1, b.Sqrt(b.Add(mean_square, epsilon)))
    y = b.Mul(b.Mul(wide, rstd), b.cast(gamma, FLOAT32))
    return [b.cast(y, dtype_of(x)), rstd]


def gradients(
    b: Builder, x: ir.Value, gamma: ir.Value, rstd: ir.Value, dy: ir.Value | None, drstd: ir.Value | None
) -> tuple[ir.Value, ir.Value | None]:
    """Those of x, in float32, and of gamma. At least one of dy and drstd must be given."""
    axes = _row_axes(x, gamma)
    unit = b.Mul(b.cast(x, FLOAT32), rstd)
    terms, of_gamma = [], None
    if dy is not None:
        dy = b.cast(dy, FLOAT32)
        of_unit = b.Mul(dy, b.cast(gamma, FLOAT32))
        along_row = b.reduce("ReduceMean", b.Mul(of_unit, unit), axes, keep=True)
        terms.append(b.Sub(of_unit, b.Mul(unit, along_row)))
        of_gamma = b.cast(sum_over(b, b.Mul(dy, unit), list(range(axes[0]))), dtype_of(gamma))
    if drstd is not None:
        length = b.cast(b.Size(b.cast(gamma, FLOAT32)), FLOAT32)
        terms.append(b.Mul(unit, b.Div(b.Mul(drstd, b.Neg(rstd)), length)))
    return b.Mul(b.Add(*terms) if len(terms) > 1 else terms[0], rstd), of_gamma
