"""A head whose vocabulary is split over a torch.distributed process group."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opfuse.core.graph.facts import Array
from opfuse.custom_ops import _statistics as formulas
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.errors import OpfuseError
from opfuse.sharding.collectives import RefusedError, require_same, together
from opfuse.torch import composites, primitives, statistics
from opfuse.torch.kernels import as_array, check
from opfuse.torch.options import Options, scale_and_cap


class ProcessGroup:
    """opfuse's collectives on a process group that takes CPU tensors, such as gloo's."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.size: int = torch.distributed.get_world_size(group)
        self.ranks: Sequence[int] = [torch.distributed.get_rank(group)]
        if self.size < 1:
            raise OpfuseError("this process is not in the process group")
        _GROUPS[id(self)] = self

    def all_gather(self, parts: Sequence[Array]) -> Array:
        [part] = parts
        result = np.empty((self.size, *part.shape), part.dtype)
        torch.distributed.all_gather(list(torch.from_numpy(result)), torch.from_numpy(part), self._group)
        return result

    def all_sum(self, parts: Sequence[Array]) -> Array:
        [result] = map(np.array, parts)
        torch.distributed.all_reduce(torch.from_numpy(result), group=self._group)
        return result


# An operator's arguments cannot hold a group, so they hold its id.
_GROUPS: weakref.WeakValueDictionary[int, ProcessGroup] = weakref.WeakValueDictionary()


def _sum_over_ranks(part: Tensor, group_id: int) -> Tensor:
    total = _GROUPS[group_id].all_sum([as_array(part.float())])
    return torch.tensor(total, dtype=part.dtype, device="cpu")


# As an operator it can be batched, and a second derivative through it is an error.
sum_over_ranks = primitives.define(_sum_over_ranks, lambda part, _: part.new_empty(part.shape))


@dataclass(frozen=True)
class _Split:
    """How the vocabulary is split."""

    group: ProcessGroup
    # Where each rank's classes end, and where this one's start.
    ends: Tensor
    start: int

    def gathered(self, own: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each vector as [ranks, rows]."""
        of_ranks: Sequence[Tensor] = torch.from_numpy(
            self.group.all_gather([as_array(torch.stack(own))])
        ).unbind(1)
        return of_ranks

    def owners(self, labels: Tensor) -> Tensor:
        owner = torch.bucketize(labels.long(), self.ends, right=True)
        return owner == torch.arange(self.group.size, device="cpu")[:, None]

    def summed(self, of_input: Tensor | None) -> Tensor | None:
        return None if of_input is None else sum_over_ranks(of_input, id(self.group))


class _Losses(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, split: _Split
    ) -> Tensor:
        of_ranks = split.gathered(primitives.head_statistics(input, weight, labels, bias, split.start))
        maximum, total, predicted = formulas.merged(statistics.IN_TORCH, of_ranks, split.owners(labels))
        shift = maximum.clamp(min=formulas.LOWEST)
        ctx.split = split
        ctx.save_for_backward(input, weight, labels - split.start, bias, shift, total)
        return total.log() - predicted

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_input, *others = primitives.head_gradients(ctx.needs_input_grad[:4], grad, *ctx.saved_tensors)
        return ctx.split.summed(of_input), *others, None


class _Statistics(torch.autograd.Function):  # type: ignore[misc]
    """`statistics.head_statistics` of the whole vocabulary, with the split as one more argument."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *operands, scale, softcap, split = arguments
        *own, argmax = statistics.of_shard(operands, split.start, scale, softcap)
        of_ranks, [argmaxes] = split.gathered(own), split.gathered([argmax])
        merged = (
            *formulas.merged(
                statistics.IN_TORCH, of_ranks, split.owners(operands[2]), formulas.ALL_STATISTICS
            ),
            formulas.merged_argmax(statistics.IN_TORCH, of_ranks[0], argmaxes),
        )
        ctx.split = split
        statistics.keep(ctx, arguments[:-1], merged)
        return merged

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        of_input, *others = statistics.head_gradients(ctx, *douts, start=ctx.split.start)
        return ctx.split.summed(of_input), *others, None


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_array(tensor).data)


def _agreed_rows(
    group: ProcessGroup, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor, _Split]:
    """As `Options.as_rows`, once every rank's operands are known to fit together."""

    def checked_rows() -> tuple[Tensor, Tensor, Tensor]:
        composites.require_head(input, weight, target, bias, options.class_weight)
        matrix, labels, kept = options.as_rows(input, target)
        check(LINEAR_ONLINE_MAX_SUM, matrix, weight, labels, bias, vocab_start_index=0, vocab_end_index=0)
        return matrix, labels, kept

    matrix, labels, kept = together(group, checked_rows)
    summary = len(weight), *matrix.shape, matrix.requires_grad, _checksum(labels.long()), _checksum(kept)
    summaries = group.all_gather([np.array(summary, np.int64)])
    if (summaries[:, 1:] != summaries[0, 1:]).any():
        raise RefusedError("every rank must pass the same input and target, and its own slice of the weight")
    ends = torch.from_numpy(summaries[:, 0].cumsum())
    primitives.require_labels(labels, int(ends[-1]))
    return matrix, labels, kept, _Split(group, ends, int(ends[group.ranks[0]]) - len(weight))


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    settings: Sequence[Any],
    process_group: Any,
) -> Tensor:
    group = ProcessGroup(process_group)
    options = together(group, lambda: Options(*settings))
    input, weight, bias = composites.autocast(input, weight, bias)
    matrix, labels, kept, split = _agreed_rows(group, input, weight, target, bias, options)
    classes, scaling = int(split.ends[-1]), scale_and_cap(options.softcap)
    weights = together(group, lambda: options.weights_for(classes))
    numbers = float(options.label_smoothing), float(options.z_loss), *scaling
    require_same(group, repr((numbers, weights is not None and _checksum(weights))), "different options")
    if options.is_plain:
        losses = _Losses.apply(matrix, weight, labels, bias, split)
    else:
        own_weights = None if weights is None else weights[split.start : split.start + len(weight)]
        of_rows = _Statistics.apply(matrix, weight, labels, bias, own_weights, *scaling, split)
        losses = statistics.losses_from(of_rows, labels, classes, options)
    return options.reduced_rows(losses, labels, kept, target)


def linear_token_statistics(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    ignore_index: int,
    temperature: float,
    process_group: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    group = ProcessGroup(process_group)
    scaling = together(group, lambda: scale_and_cap(softcap, temperature))
    require_same(group, repr(scaling), "different options")
    input, weight, bias = composites.autocast(input, weight, bias)
    matrix, labels, kept, split = _agreed_rows(group, input, weight, target, bias, Options(ignore_index))
    of_rows = _Statistics.apply(matrix, weight, labels, bias, None, *scaling, split)
    return statistics.tokens_from(of_rows, kept, target)
