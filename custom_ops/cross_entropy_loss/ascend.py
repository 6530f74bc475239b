"""The loss on Ascend. The tiling is Huawei's for A2 and A3. The 950 has another, so there it is an estimate."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.graph.facts import Array
from opfuse.core.operators.operator import OPERATORS
from opfuse.hardware.chips import Chip
from opfuse.hardware.tiling import ELEMENT_BYTES, Plan, Tile, pieces, row_tiles, share_out

CHIPS: dict[Family, dict[str, tuple[ir.DataType, ...]]] = {
    Family.A2: {},
    Family.A3: {},
    Family.ASCEND_950: {},
}
ACLNN_ORDER = (
    *("logits_max", "sum_exp_logits", "predicted_logits", "label_smoothing"),
    *("input", "weight", "vocab_parallel_logits", "loss", "softmax_logits"),
)
_ROWS_AT_ONCE = 128
_FEWEST_ROWS_FOR_A_CORE = 4096
_SPARE_BYTES = 2048


def _twin(
    tiles: Iterable[Tile], maximum: Array, total: Array, predicted: Array, *rest: Array | None
) -> list[Array]:
    logits = rest[2] if len(rest) > 2 else None
    outputs = [np.full(each.shape, np.nan, np.float32) for each in (maximum, logits) if each is not None]
    operator = OPERATORS["FusedCrossEntropyLossWithMaxSum"]
    for tile in tiles:
        rows = tile.index[0]
        part = None if logits is None else logits[tile.index]
        results = operator(maximum[rows], total[rows], predicted[rows], None, None, part)
        for output, result in zip(outputs, results, strict=True):
            output[tile.index[: output.ndim]] = result
    return outputs


def plan(chip: Chip, statistics: tuple[int], *others: tuple[int, ...] | None, **_: float) -> Plan:
    [rows], logits = statistics, others[-1]
    if logits is None:
        cores = max(1, min(chip.vector_cores, -(-rows // _FEWEST_ROWS_FOR_A_CORE)))
        length = batch = (chip.usable_ub_bytes - _SPARE_BYTES) // 8 // 8 * 8
        buffers = [length * ELEMENT_BYTES] * 2
    else:
        cores, batch = chip.vector_cores, _ROWS_AT_ONCE
        length = (chip.usable_ub_bytes - 2 * _SPARE_BYTES) // 3 // 512 * 512 // ELEMENT_BYTES
        buffers = [length * ELEMENT_BYTES] * 3 + [_ROWS_AT_ONCE * ELEMENT_BYTES] * 4

    fewer, shares = rows // cores, share_out(rows, cores)
    fields = {
        "formerbtCountLen": fewer + 1,
        "latterbtCountLen": fewer,
        "formerbtCountTime": (fewer + 1) // batch,
        "latterbtCountTime": fewer // batch,
        "formerCoreNum": rows % cores,
        "formerCoreReservedbtNum": (fewer + 1) % batch,
        "latterCoreReservedbtNum": fewer % batch,
    }
    if logits is None:
        fields["elementsNumber"] = length
    else:
        fields["singleCalculationQuantity"], fields["singleCalculationReservedQuantity"] = divmod(
            logits[1], length
        )
        fields["elementsNumber"], fields["vLen"] = length, logits[1]
    return Plan(
        is_estimate=chip.family not in (Family.A2, Family.A3),
        shape=logits or statistics,
        cores=chip.vector_cores,
        block_dim=cores,
        unit="rows",
        shares=shares,
        tile_length=length,
        tail_length=(logits[1] if logits else shares[0]) % length,
        buffer_bytes=(*buffers, _SPARE_BYTES),
        fields=fields,
        # With logits, the statistics of `batch` rows wait in UB while one row at a time goes through it.
        tiles=lambda: (
            row_tiles(shares, 1, pieces(0, logits[1], length)) if logits else row_tiles(shares, length)
        ),
        twin=_twin,
    )
