"""Scale on Ascend. The tiling is Huawei's for the 950. Other chips' is not published, so there it is an estimate."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from opfuse.chip_families import Family
from opfuse.core.graph.facts import FLOAT16, FLOAT32, Array
from opfuse.core.operators.operator import OPERATORS
from opfuse.hardware.chips import Chip
from opfuse.hardware.tiling import ELEMENT_BYTES, UB_BLOCK_BYTES, Plan, Tile, pieces, share_out

CHIPS = {
    Family.A2: {},
    Family.A3: {},
    Family.ASCEND_950: {},
    Family.INFERENCE: {"T": (FLOAT32, FLOAT16)},
}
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
        lengths = [*[1] * split, step, *x[split + 1 :]]
        axes = [pieces(0, size, length or 1) for size, length in zip(x, lengths, strict=True)]
        owners = (core for core, share in enumerate(shares) for _ in range(share))
        return itertools.starmap(Tile, zip(owners, itertools.product(*axes), strict=True))

    def twin(tiles: Iterable[Tile], data: Array, *operands: Array | None) -> list[Array]:
        result = np.full(x, np.nan, data.dtype)
        for tile in tiles:
            window = tile.index[attributes["axis"] % len(x) :]
            parts = (
                each if each is None or each.size == 1 else each[window[: each.ndim]] for each in operands
            )
            [result[tile.index]] = OPERATORS["Scale"](data[tile.index], *parts, **attributes)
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
