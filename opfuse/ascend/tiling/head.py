"""An estimate for the head: how its logits pass through the vector cores. The product's tiling is left out."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opfuse.ascend.tiling.plan import ELEMENT_BYTES, UB_BLOCK_BYTES, Plan, Tile, pieces, row_tiles, share_out
from opfuse.core.graph.facts import Array
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.hardware.chips import Chip

# One byte of target_mask, which two cores must not share.
_ROWS_AT_ONCE = 8
# Logits are double-buffered, and their exponentials need a buffer too.
_BUFFERS = 3
_STATISTICS_BYTES = 2048


def plan(chip: Chip, hidden: tuple[int, int], weight: tuple[int, int], *_: object, **attributes: Any) -> Plan:
    rows, classes = hidden[0], weight[0]
    groups = -(-rows // _ROWS_AT_ONCE)
    cores = max(1, min(groups, chip.vector_cores))
    shares = [share * _ROWS_AT_ONCE for share in share_out(groups, cores)]
    shares[-1] -= sum(shares) - rows
    row_bytes = (chip.usable_ub_bytes - _STATISTICS_BYTES) // (_BUFFERS * _ROWS_AT_ONCE)
    width = row_bytes // UB_BLOCK_BYTES * UB_BLOCK_BYTES // ELEMENT_BYTES
    start, end = attributes["vocab_start_index"], attributes["vocab_end_index"]

    def twin(tiles: Iterable[Tile], x: Array, w: Array, target: Array, *_: None) -> list[Array]:
        """The three statistics. Each tile is a little shard, merged into its rows' running values."""
        maximum, total, logit = np.full(rows, -np.inf), np.zeros(rows), np.zeros(rows)
        for tile in tiles:
            part, columns = tile.index
            first, last = (min(start + column, end) for column in (columns.start, columns.stop))
            own_max, own_sum, predicted, *_rest = LINEAR_ONLINE_MAX_SUM(
                x[part], w[columns], target[part], vocab_start_index=first, vocab_end_index=last
            )
            raised = np.maximum(maximum[part], own_max)
            total[part] = total[part] * np.exp(maximum[part] - raised) + own_sum * np.exp(own_max - raised)
            logit[part] += np.where((target[part] >= first) & (target[part] < last), predicted + own_max, 0)
            maximum[part] = raised
        shifted = np.where((target >= start) & (target < end), logit - maximum, 0)
        return [each.astype(np.float32) for each in (maximum, total, shifted)]

    return Plan(
        is_estimate=True,
        shape=(rows, classes),
        cores=chip.vector_cores,
        block_dim=cores,
        unit="rows",
        shares=tuple(shares),
        tile_length=_ROWS_AT_ONCE * width,
        tail_length=_ROWS_AT_ONCE * (classes % width),
        buffer_bytes=(*[_ROWS_AT_ONCE * width * ELEMENT_BYTES] * _BUFFERS, _STATISTICS_BYTES),
        fields={"rows_per_tile": _ROWS_AT_ONCE, "classes_per_tile": width},
        tiles=lambda: row_tiles(shares, _ROWS_AT_ONCE, pieces(0, classes, width)),
        twin=twin,
    )
