"""The head on Ascend. The tiling estimates how its logits pass through the vector cores, and omits the product."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opfuse.core.graph.facts import Array, Facts
from opfuse.core.operators.operator import OPERATORS, require
from opfuse.custom_ops import _statistics as statistics
from opfuse.custom_ops._statistics.arithmetic import IN_NUMPY
from opfuse.hardware.chips import Chip
from opfuse.hardware.tiling import ELEMENT_BYTES, UB_BLOCK_BYTES, Plan, Tile, pieces, row_tiles, share_out

ACLNN_ORDER = (
    *("input", "weight", "target", "vocab_start_index", "vocab_end_index"),
    *("logits_max_local", "sum_exp_logits_local", "predicted_logits_local"),
    *("target_mask", "masked_target", "vocab_parallel_logits_out"),
)
MAX_HIDDEN_ON_CHIPS = 65534
# One byte of target_mask, which two cores must not share.
_ROWS_AT_ONCE = 8
# Logits are double-buffered, and their exponentials need a buffer too.
_BUFFERS = 3
_STATISTICS_BYTES = 2048


def chip_limits(hidden: Facts, *_: Facts | None, **__: int) -> None:
    size = hidden.shape[1] if hidden.shape else None
    require(
        not isinstance(size, int) or size <= MAX_HIDDEN_ON_CHIPS,
        f"the hidden size is {MAX_HIDDEN_ON_CHIPS} at most",
    )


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
        running = np.zeros((len(statistics.STATISTICS), rows), np.float32)
        running[0] = -np.inf
        head = OPERATORS["FusedLinearOnlineMaxSum"]
        for tile in tiles:
            part, columns = tile.index
            first, last = (min(start + column, end) for column in (columns.start, columns.stop))
            labels = target[part]
            own = head(x[part], w[columns], labels, vocab_start_index=first, vocab_end_index=last)
            both = np.stack([running[:, part], own[: len(running)]], axis=1)
            owned = np.stack([(labels >= start) & (labels < first), (labels >= first) & (labels < last)])
            running[:, part] = statistics.merged(IN_NUMPY, list(both), owned)
        return list(running)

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
