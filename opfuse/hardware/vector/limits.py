"""Whether a generated kernel can serve a call."""

import itertools
from collections.abc import Sequence

from opfuse.chip_families import Family
from opfuse.core.expressions import Expression
from opfuse.core.graph import dims
from opfuse.core.graph.facts import Facts
from opfuse.core.operators.operands import require
from opfuse.hardware.vector.lowering import lower
from opfuse.hardware.vector.units import UNITS

# These four are in the kernels' opfuse_layout.h too.
BLOCK_BYTES = 32
MAX_RANK = 8
SHORTEST_TILE = 1024
SPARE_BYTES = 2048

# A kernel that copies one row at a time is only worth it for so many short ones.
_MOST_SHORT_ROWS = 1024


def _rows(shapes: Sequence[dims.Shape]) -> tuple[dims.Dim, dims.Dim]:
    """Their count and length. A row is the last axes, for as long as the same inputs are broadcast."""
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sized = [
        (tuple(size == 1 for size in axis), dims.broadcast(*((size,) for size in axis))[0]) for axis in axes
    ]
    runs = [
        dims.product(size for _, size in run)
        for _, run in itertools.groupby((each for each in sized if each[1] != 1), key=lambda each: each[0])
    ]
    return dims.product(runs[:-1]), runs[-1] if runs else 1


def _require_copyable(expression: Expression, shapes: Sequence[dims.Shape]) -> None:
    narrowest = min(port.dtype.numpy().itemsize for port in (*expression.inputs, *expression.outputs))
    count, length = _rows(shapes)
    is_short = isinstance(length, int) and 0 < length * narrowest < BLOCK_BYTES
    require(
        not is_short or (isinstance(count, int) and count <= _MOST_SHORT_ROWS),
        f"an input is broadcast over rows of {length} elements, less than the {BLOCK_BYTES} bytes of one copy",
    )


def require_kernel(family: Family, expression: Expression, inputs: Sequence[Facts]) -> None:
    """Raises IllegalOperandsError with what these chips lack."""
    require(family in UNITS, "opfuse generates no kernels for this family")
    unit = UNITS[family]
    bits = lower(expression, unit).bits_per_element
    require(
        bits * SHORTEST_TILE <= 8 * (unit.safe_ub_bytes - SPARE_BYTES),
        "the operands and intermediate values do not fit the unified buffer",
    )
    shapes = [facts.shape for facts in inputs if facts.shape is not None]
    require(len(shapes) == len(inputs), "the rank of an input is unknown")
    require(max(map(len, shapes)) <= MAX_RANK, f"an input has more than {MAX_RANK} axes")
    if not unit.has_padded_copy:
        _require_copyable(expression, shapes)
