"""RotaryPositionEmbedding on Ascend.

x is [B, S, N, D], [B, N, S, D] or [S, B, N, D], for batch, sequence, heads and head size. No attribute says which:
a chip tells from the axes along which the tables vary.
"""

from collections.abc import Callable

from opfuse.chip_families import Family
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import FLOAT16, FLOAT32, Facts
from opfuse.core.operators.operator import require

CHIPS = {
    Family.A2: {},
    Family.A3: {},
    Family.ASCEND_950: {},
    Family.INFERENCE: {"T": (FLOAT32, FLOAT16)},
}
_LAYOUTS = "BSN", "BNS", "SBN"
# For each mode, the axes along which the tables may vary.
_VARYING = ("S", "BS", "BSN"), ("S",)
_COUNT_LIMIT = 1000
_BLOCK_BYTES = 32
_MOST_CORES = 48
_SHORT_SEQUENCE = "a rotation of [batch, heads, sequence, size] needs a sequence that is proven long enough"
_FIX_THE_SIZES = "fix the batch and the sequence with --dim"


def _may_be_below(size: Dim, limit: int) -> bool:
    return not dims.is_nonnegative(size - limit)


def _check_tables(x: Shape, table: Shape, mode: int) -> None:
    varying = {axis for axis in range(3) if table[axis] != 1}
    longer = {axis for axis in range(3) if x[axis] != 1}
    layouts = [
        (x[layout.index("B")], x[layout.index("N")])
        for layout in _LAYOUTS
        if any(varying == longer.intersection(map(layout.index, axes)) for axes in _VARYING[mode])
    ]
    allowed = "the sequence alone" if mode else "the sequence, the batch and the sequence, or every axis"
    require(layouts, f"in mode {mode}, cos and sin must vary with {allowed}")
    counts = [(batch * heads,) if mode else (batch, heads) for batch, heads in layouts]
    require(
        any(all(_may_be_below(size, _COUNT_LIMIT) for size in sizes) for sizes in counts),
        f"a rotation's batch {'times' if mode else 'and'} its heads must be below {_COUNT_LIMIT}",
    )


def chip_limits(x: Facts, *_: Facts, **__: int) -> None:
    require(x.rank == 4, f"a rotation's x must have rank 4, not {x.rank}")


def _limits_on_a2(x: Facts, cos: Facts, sin: Facts, *, mode: int) -> None:
    if not x.shape or not cos.shape or not x.dtype:
        return
    batch, heads, sequence, width = x.shape
    require(_may_be_below(width, 896), "a rotation's last axis must be below 896")
    _check_tables(x.shape, cos.shape, mode)
    if mode or cos.shape[:2] != (1, 1) or 1 in (batch, heads, sequence):
        return
    # Here Huawei's tiling fails for short sequences, so unknown sizes do not pass.
    if isinstance(width, int) and width // 2 * x.dtype.itemsize % _BLOCK_BYTES:
        fits = width >= 80 or dims.is_nonnegative(sequence - 1 - (2 * batch * heads - 1) * _MOST_CORES)
    else:
        fits = isinstance(width, int) and dims.is_nonnegative(8 * sequence - batch * heads)
    require(fits, _SHORT_SEQUENCE, _FIX_THE_SIZES)


def _limits_on_310p(x: Facts, cos: Facts, sin: Facts, *, mode: int) -> None:
    if not x.shape or not cos.shape:
        return
    batch, heads, sequence, width = x.shape
    require(mode == 0, "only halves can be rotated, and not neighbours")
    require(width in (32, 64, 96, 128), "a rotation's last axis must be 32, 64, 96 or 128")
    _check_tables(x.shape, cos.shape, mode)
    is_heads_first = cos.shape[1] == 1 and cos.shape[2] != 1
    fits = not is_heads_first or dims.is_nonnegative(8 * sequence - batch * heads)
    require(fits, _SHORT_SEQUENCE, _FIX_THE_SIZES)


def _limits_on_950(x: Facts, *_: Facts, **__: int) -> None:
    require(x.shape and _may_be_below(x.shape[-1], 1025), "a rotation's last axis is 1024 at most")


FAMILY_LIMITS: dict[Family, Callable[..., None]] = {
    Family.A2: _limits_on_a2,
    Family.A3: _limits_on_a2,
    Family.ASCEND_950: _limits_on_950,
    Family.INFERENCE: _limits_on_310p,
}
