"""`torch.ops.opfuse.scale` and its siblings: the primitives, with ordinary PyTorch around them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.custom_ops.scale import SCALE
from opfuse.errors import OpfuseError
from opfuse.torch import primitives
from opfuse.torch.kernels import export


def _require_supported(*tensors: Tensor | None) -> None:
    """PyTorch would answer these two with uninitialised memory and with zeros."""
    if len(devices := {str(each.device) for each in tensors if each is not None}) > 1:
        raise OpfuseError(f"the tensors must all be on the CPU, not on {' and '.join(sorted(devices))}")
    if torch.autograd.forward_ad._current_level >= 0:
        raise OpfuseError("opfuse's operators have no forward-mode derivatives")


def scale(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = 1,
    num_axes: int = 1,
    scale_from_blob: bool = True,
) -> Tensor:
    _require_supported(x, scale, bias)
    window = axis, num_axes, scale_from_blob
    operands = [each for each in (x, scale, bias) if each is not None]
    if not torch.is_autocast_enabled("cpu") or not all(each.is_floating_point() for each in operands):
        return _scale_of_one_dtype(x, scale, bias, *window)
    # Autocast leaves `x * scale + bias` to type promotion, where a tensor without axes has no say.
    wide = _promoted(operands)
    y = _scale_of_one_dtype(x.to(wide), scale.to(wide), None if bias is None else bias.to(wide), *window)
    return y.to(_promoted([each for each in operands if each.dim()] or operands))


def _promoted(tensors: Sequence[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, (each.dtype for each in tensors))


def _scale_of_one_dtype(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, num_axes: int, scale_from_blob: bool
) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        window = {"axis": axis, "num_axes": num_axes, "scale_from_blob": scale_from_blob}
        return export(SCALE, [x, scale, bias], [(x.dtype, x.shape)], **window)[0]
    return primitives.scale(x, scale, bias, axis, num_axes, scale_from_blob)


def as_rows(rows: Tensor, target: Tensor, ignore_index: int, reduction: str) -> tuple[Tensor, Tensor, Tensor]:
    """A matrix, its labels with 0 for the ignored ones, and which rows are kept."""
    if reduction not in ("mean", "sum", "none"):
        raise OpfuseError(f"the reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if target.dtype not in (torch.int64, torch.int32):
        raise OpfuseError(f"the target must hold class indices as int64 or int32, not {target.dtype}")
    if not torch.jit.is_tracing() and (rows.dim() == 0 or rows.shape[:-1] != target.shape):
        raise OpfuseError(
            f"a target of shape {list(target.shape)} does not fit {list(rows.shape)}: "
            "it needs every axis but the last, which holds the classes or the hidden size"
        )
    labels = target.reshape(-1)
    ignored = labels == ignore_index
    return rows.flatten(0, -2) if rows.dim() > 1 else rows[None], labels.masked_fill(ignored, 0), ~ignored


def reduced(total: Tensor, kept: Tensor, reduction: str) -> Tensor:
    return total / kept.float().sum() if reduction == "mean" else total


def reduced_rows(losses: Tensor, kept: Tensor, target: Tensor, reduction: str) -> Tensor:
    losses = torch.where(kept, losses, 0.0)
    return losses.reshape(target.shape) if reduction == "none" else reduced(losses.sum(), kept, reduction)


def labelled(
    losses_for: Callable[[Tensor, Tensor], Tensor],
    rows: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    """PyTorch's label conventions around a function from a matrix and a vector of labels to each row's loss."""
    matrix, labels, kept = as_rows(rows, target, ignore_index, reduction)
    return reduced_rows(losses_for(matrix, labels), kept, target, reduction)


def _exported_loss(statistics: Sequence[Tensor]) -> Tensor:
    return export(CROSS_ENTROPY_LOSS, statistics[:3], [(torch.float32, statistics[0].shape)])[0]


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    _require_supported(logits, target)

    def losses_for(matrix: Tensor, labels: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return _exported_loss(
                export(ONLINE_MAX_SUM, [matrix, labels], [(torch.float32, labels.shape)] * 3)
            )
        return primitives.row_losses(matrix, labels)[0]

    return labelled(losses_for, logits, target, ignore_index, reduction)


def _exported_head(input: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> Tensor:
    classes, rows = int(weight.shape[0]), labels.shape[0]
    # As `checked_labels` does: a label out of range fails in the Gather.
    wrapped = labels % classes
    labels = wrapped + torch.zeros(1, dtype=labels.dtype).index_select(0, (labels - wrapped) // classes)
    results = [*[(torch.float32, [rows])] * 3, (torch.uint8, [(rows + 7) // 8]), (labels.dtype, [rows])]
    shard = {"vocab_start_index": 0, "vocab_end_index": classes}
    return _exported_loss(export(LINEAR_ONLINE_MAX_SUM, [input, weight, labels, bias], results, **shard))


def autocast(*tensors: Tensor | None) -> list[Any]:
    """As F.linear's operands would be. Autocast leaves float64 and integers as they are."""
    if not torch.is_autocast_enabled("cpu"):
        return list(tensors)
    dtype, castable = torch.get_autocast_dtype("cpu"), (torch.float32, torch.float16, torch.bfloat16)
    return [each.to(dtype) if each is not None and each.dtype in castable else each for each in tensors]


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    _require_supported(input, weight, target, bias)
    input, weight, bias = autocast(input, weight, bias)

    def losses_for(matrix: Tensor, labels: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return _exported_head(matrix, weight, labels, bias)
        return primitives.head_losses(matrix, weight, labels, bias)[0]

    return labelled(losses_for, input, target, ignore_index, reduction)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    each.__name__: each for each in (scale, cross_entropy, linear_cross_entropy)
}
_library = torch.library.Library("opfuse", "FRAGMENT")
for _name, _function in _FUNCTIONS.items():
    _library.define(torch.library.infer_schema(_function, mutates_args=(), op_name=_name))
    _library.impl(_name, _function, "CompositeImplicitAutograd")


def entry(name: str) -> Callable[..., Tensor]:
    """The TorchScript tracer would record the operator whole, and its exporter could not look inside."""
    return _FUNCTIONS[name] if torch.jit.is_tracing() else getattr(torch.ops.opfuse, name)
