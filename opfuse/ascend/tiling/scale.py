"""Scale on the 950, as Huawei tiles it. Other chips' tiling is not published, so there this is an estimate."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from opfuse.ascend.tiling.plan import ELEMENT_BYTES, UB_BLOCK_BYTES, Plan, Tile, pieces, share_out
from opfuse.core.graph.facts import Array
from opfuse.core.operators.operator import Family
from opfuse.custom_ops.scale import SCALE
from opfuse.hardware.chips import Chip

# x, scale, bias and y.
_BUFFERS = 4


def plan(chip: Chip, x: tuple[int, ...], *_: tuple[int, ...] | None, **attributes: Any) -> Plan:
    buffer_bytes = chip.usable_ub_bytes // _BUFFERS // UB_BLOCK_BYTES * UB_BLOCK_BYTES
    capacity = buffer_bytes // ELEMENT_BYTES
    # From the last axis, the first one at which the block no longer fits.
    split = next((axis for axis in reversed(range(len(x))) if math.prod(x[axis:]) > capacity), 0)
    inner = math.prod(x[split + 1 :])
    step = max(1, min(capacity // max(inner, 1), x[split]))
    chunks = -(-x[split] // step)
    count = math.prod(x[:split]) * chunks if inner else 0
    cores = max(1, min(count, chip.vector_cores))
    shares = share_out(count, cores)

    def tiles() -> Iterator[Tile]:
        axes = [
            pieces(0, size, 1 if axis < split else step if axis == split else size or 1)
            for axis, size in enumerate(x)
        ]
        owners = (core for core, share in enumerate(shares) for _ in range(share))
        return itertools.starmap(Tile, zip(owners, itertools.product(*axes), strict=True))

    def twin(tiles: Iterable[Tile], data: Array, *operands: Array | None) -> list[Array]:
        result = np.full(x, np.nan, data.dtype)
        for tile in tiles:
            window = tile.index[attributes["axis"] % len(x) :]
            parts = (
                each if each is None or each.size == 1 else each[window[: each.ndim]] for each in operands
            )
            [result[tile.index]] = SCALE(data[tile.index], *parts, **attributes)
        return [result]

    return Plan(
        is_estimate=chip.family is not Family.ASCEND_950,
        shape=x,
        cores=chip.vector_cores,
        block_dim=cores,
        unit="tiles",
        shares=shares,
        tile_length=step * inner,
        tail_length=x[split] % step * inner,
        buffer_bytes=(buffer_bytes,) * _BUFFERS,
        fields={
            "split_axis": split,
            "a_i": step,
            "a_o": chunks,
            "a_i_tail": x[split] - step * (chunks - 1),
            "num_cores": cores,
            "total_tiles": count,
            "tiles_main": count // cores,
            "cores_tail": count % cores,
            "per_buf_bytes": buffer_bytes,
            "per_buf_elems": capacity,
        },
        tiles=tiles,
        twin=twin,
    )
