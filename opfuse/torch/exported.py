"""The losses and statistics as nodes of a model that `torch.onnx.export` is writing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.custom_ops.linear_row_statistics import LINEAR_ROW_STATISTICS
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.custom_ops.row_statistics import ROW_STATISTICS
from opfuse.torch.kernels import export


def _loss(statistics: Sequence[Tensor]) -> Sequence[Tensor]:
    return export(CROSS_ENTROPY_LOSS, statistics[:3], [(torch.float32, statistics[0].shape)])


def _checked(labels: Tensor, classes: int) -> Tensor:
    """As `checked_labels` does: a label out of range fails in the Gather."""
    wrapped = labels % classes
    return wrapped + torch.zeros(1, dtype=labels.dtype).index_select(0, (labels - wrapped) // classes)


def _seven_vectors(labels: Tensor) -> list[tuple[torch.dtype, Sequence[int]]]:
    return [*[(torch.float32, labels.shape)] * 6, (torch.int64, labels.shape)]


def row_losses(logits: Tensor, labels: Tensor) -> Sequence[Tensor]:
    return _loss(export(ONLINE_MAX_SUM, [logits, labels], [(torch.float32, labels.shape)] * 3))


def head_losses(input: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
    classes, rows = int(weight.shape[0]), labels.shape[0]
    labels = _checked(labels, classes)
    results = [*[(torch.float32, [rows])] * 3, (torch.uint8, [(rows + 7) // 8]), (labels.dtype, [rows])]
    shard = {"vocab_start_index": 0, "vocab_end_index": classes}
    return _loss(export(LINEAR_ONLINE_MAX_SUM, [input, weight, labels, bias], results, **shard))


def row_statistics(
    logits: Tensor, labels: Tensor, class_weight: Tensor | None, scale: float, softcap: float
) -> Sequence[Tensor]:
    operands = logits, labels, class_weight
    return export(ROW_STATISTICS, operands, _seven_vectors(labels), scale=scale, softcap=softcap)


def head_statistics(
    input: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    scale: float,
    softcap: float,
) -> Sequence[Tensor]:
    classes = int(weight.shape[0])
    operands = input, weight, _checked(labels, classes), bias, class_weight
    settings = {"vocab_start_index": 0, "vocab_end_index": classes, "scale": scale, "softcap": softcap}
    return export(LINEAR_ROW_STATISTICS, operands, _seven_vectors(labels), **settings)
