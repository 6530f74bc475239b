"""A loss's options: their checks, PyTorch's conventions for labels, and the reduction."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from opfuse.errors import OpfuseError

# An operator's attributes are float32.
_SMALLEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def _require_between(name: str, value: Any, low: float, high: float, in_words: str) -> None:
    is_number = isinstance(value, Real | torch.SymFloat)
    if not (is_number and low <= value <= high):
        raise OpfuseError(f"{name} must be a number {in_words}, not {value!r}")


def _require_positive(name: str, value: Any) -> None:
    _require_between(name, value, _SMALLEST, _LARGEST, "that is positive and finite in float32")


def scale_and_cap(softcap: float | None, temperature: float = 1.0) -> tuple[float, float]:
    """The operators' two attributes. They scale and then cap, whereas a temperature divides capped logits."""
    _require_positive("temperature", temperature)
    _require_positive("1 / temperature", 1 / temperature)
    if softcap is None:
        return 1 / temperature, 0.0
    _require_positive("softcap", softcap)
    _require_positive("softcap / temperature", softcap / temperature)
    return 1 / temperature, softcap / temperature


@dataclass(frozen=True)
class Options:
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0
    class_weight: Tensor | None = None
    shift: bool = False

    def __post_init__(self) -> None:
        if self.reduction not in ("mean", "sum", "none"):
            raise OpfuseError(f"the reduction must be 'mean', 'sum' or 'none', not {self.reduction!r}")
        if not isinstance(self.ignore_index, Real | torch.SymInt | Tensor):
            raise OpfuseError(f"ignore_index must be an integer, not {self.ignore_index!r}")
        if self.shift not in (False, True):
            raise OpfuseError(f"shift must be True or False, not {self.shift!r}")
        _require_between("label_smoothing", self.label_smoothing, 0, 1, "from 0 to 1")
        _require_between("z_loss", self.z_loss, 0, _LARGEST, "that is finite and not negative")
        scale_and_cap(self.softcap)
        if (weights := self.class_weight) is None:
            return
        if not isinstance(weights, Tensor) or not weights.is_floating_point():
            raise OpfuseError("class_weight must be a tensor of floats")
        if weights.requires_grad and torch.is_grad_enabled():
            raise OpfuseError("class_weight has no gradient, as in F.cross_entropy: detach it")

    @property
    def is_plain(self) -> bool:
        """Whether the three statistics of the raw logits give the loss."""
        return (
            self.label_smoothing == 0
            and self.z_loss == 0
            and self.softcap is None
            and self.class_weight is None
        )

    def weights_for(self, classes: int) -> Tensor | None:
        """The class weights in float32, which must fit the whole vocabulary."""
        if self.class_weight is None:
            return None
        if self.class_weight.dim() != 1 or self.class_weight.shape[0] != classes:
            raise OpfuseError(
                f"class_weight must have one entry for each of all {classes} classes, "
                f"not shape {list(self.class_weight.shape)}"
            )
        return self.class_weight.detach().float()

    def as_rows(self, rows: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A matrix, its labels with 0 for the ignored ones, and which rows are kept."""
        if target.dtype not in (torch.int64, torch.int32):
            raise OpfuseError(f"the target must hold class indices as int64 or int32, not {target.dtype}")
        if not torch.jit.is_tracing() and (rows.dim() == 0 or rows.shape[:-1] != target.shape):
            raise OpfuseError(
                f"a target of shape {list(target.shape)} does not fit {list(rows.shape)}: "
                "it needs every axis but the last, which holds the classes or the hidden size"
            )
        if self.shift:
            if target.dim() == 0:
                raise OpfuseError("shift needs a sequence axis, but the target is a single label")
            # Moving the labels spares a copy of the rows. The last position has nothing to predict.
            target = torch.cat([target[..., 1:], torch.full_like(target[..., :1], self.ignore_index)], -1)
        labels = target.reshape(-1)
        ignored = labels == self.ignore_index
        return rows.flatten(0, -2) if rows.dim() > 1 else rows[None], labels.masked_fill(ignored, 0), ~ignored

    def weighted(self, values: Tensor, labels: Tensor) -> Tensor:
        """Each row's value times its label's weight."""
        if self.class_weight is None:
            return values
        # A compiler may run this before the kernel that refuses a label out of range.
        safe = labels.long().clamp(0, self.class_weight.shape[0] - 1)
        return values * self.class_weight.detach().float().index_select(0, safe)

    def reduced(self, total: Tensor, labels: Tensor, kept: Tensor) -> Tensor:
        return total / self.weighted(kept.float(), labels).sum() if self.reduction == "mean" else total

    def reduced_rows(self, losses: Tensor, labels: Tensor, kept: Tensor, target: Tensor) -> Tensor:
        losses = torch.where(kept, losses, 0.0)
        if self.reduction != "none":
            return self.reduced(losses.sum(), labels, kept)
        losses = losses.reshape(target.shape)
        return losses[..., :-1].contiguous() if self.shift else losses
