"""The public functions. Each chooses among the registered operator, the training step and a process group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opfuse.torch import composites, one_pass, parallel
from opfuse.torch.options import Options, scale_and_cap
from opfuse.torch.statistics import TokenStatistics


def scale(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = 1,
    num_axes: int = 1,
    scale_from_blob: bool = True,
) -> Tensor:
    """`x * scale + bias`, with scale and bias lying along x's axes from `axis` on."""
    return composites.entry("scale")(x, scale, bias, axis, num_axes, scale_from_blob)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    shift: bool = False,
) -> Tensor:
    """The float32 loss of `logits` [..., classes] for the class indices `target` [...]. The classes come last.

    `label_smoothing` and `class_weight` are those of `F.cross_entropy`. `softcap=c` makes the logits
    `c * tanh(logits / c)`. `z_loss=k` adds `k * logsumexp(logits) ** 2` to each counted token's loss.
    With `shift`, position t predicts `target[..., t + 1]`, and unreduced losses are one position shorter.
    """
    settings = ignore_index, reduction, label_smoothing, softcap, z_loss, class_weight, shift
    Options(*settings)  # PyTorch's dispatcher would answer a wrong type with an error of its own
    return composites.entry("cross_entropy")(logits, target, *settings)


def _uncompiled(function: Callable[..., Any]) -> Any:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    process_group: torch.distributed.ProcessGroup | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    shift: bool = False,
) -> Tensor:
    """`cross_entropy(F.linear(input, weight, bias), target, ...)`, holding only a block of the logits.

    With a `process_group`, `weight` and `bias` are this rank's slices, in rank order and of any sizes. Every rank
    passes the same `input`, `target` and options, with the whole vocabulary's `class_weight`, and gets the whole
    loss and the whole gradient of `input`.
    """
    settings = ignore_index, reduction, label_smoothing, softcap, z_loss, class_weight, shift
    if process_group is not None:
        return _uncompiled(parallel.linear_cross_entropy)(
            input, weight, target, bias, settings, process_group
        )
    options = Options(*settings)
    if one_pass.applies(input, weight, bias, reduction):
        return one_pass.linear_cross_entropy(input, weight, target, bias, options)
    return composites.entry("linear_cross_entropy")(input, weight, target, bias, *settings)


def linear_token_statistics(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    process_group: torch.distributed.ProcessGroup | None = None,
) -> TokenStatistics:
    """Each target's log-probability, or 0 where it is ignored, and every position's entropy and argmax.

    The logits are `F.linear(input, weight, bias)`, capped and then divided by the temperature. They are never held.
    `process_group` is as in `linear_cross_entropy`.
    """
    arguments = input, weight, target, bias, softcap, ignore_index, temperature
    if process_group is not None:
        return TokenStatistics(*_uncompiled(parallel.linear_token_statistics)(*arguments, process_group))
    # PyTorch's dispatcher would answer a wrong type with an error of its own.
    Options(ignore_index)
    scale_and_cap(softcap, temperature)
    return TokenStatistics(*composites.entry("linear_token_statistics")(*arguments))
