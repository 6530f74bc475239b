"""A head whose vocabulary is split over a torch.distributed process group."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opfuse.core.graph.facts import Array
from opfuse.custom_ops import _statistics as statistics
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.errors import OpfuseError
from opfuse.sharding.collectives import RefusedError, together
from opfuse.torch import composites, primitives
from opfuse.torch.kernels import as_array, check

_IN_TORCH: statistics.Arithmetic[Tensor] = statistics.Arithmetic(
    add=torch.add,
    subtract=torch.sub,
    multiply=torch.mul,
    exp=torch.exp,
    at_least=torch.clamp_min,
    only_where=lambda condition, values: torch.where(condition, values, 0),
    max_of_shards=lambda values: values.amax(0),
    sum_of_shards=lambda values: values.sum(0),
    divide=torch.div,
    log=torch.log,
    is_nonzero=lambda values: values != 0,
    at_largest=lambda keys, values: values.gather(0, keys.argmax(0, keepdim=True))[0],
)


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


class _Losses(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        labels: Tensor,
        bias: Tensor | None,
        group: ProcessGroup,
        ends: Tensor,
    ) -> Tensor:
        start = int(ends[group.ranks[0]]) - len(weight)
        own = torch.stack(primitives.head_statistics(input, weight, labels, bias, start))
        of_ranks = torch.from_numpy(group.all_gather([as_array(own)])).unbind(1)
        owner = torch.bucketize(labels.long(), ends, right=True)
        is_owner = owner == torch.arange(group.size, device="cpu")[:, None]
        maximum, total, predicted = statistics.merged(_IN_TORCH, of_ranks, is_owner)
        shift = maximum.clamp(min=statistics.LOWEST)
        ctx.group = group
        ctx.save_for_backward(input, weight, labels - start, bias, shift, total)
        return total.log() - predicted

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_input, *others = primitives.head_gradients(ctx.needs_input_grad[:4], grad, *ctx.saved_tensors)
        if of_input is not None:
            of_input = sum_over_ranks(of_input, id(ctx.group))
        return of_input, *others, None, None


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    process_group: Any,
) -> Tensor:
    group = ProcessGroup(process_group)
    input, weight, bias = composites.autocast(input, weight, bias)

    def checked_rows() -> tuple[Tensor, Tensor, Tensor]:
        matrix, labels, kept = composites.as_rows(input, target, ignore_index, reduction)
        check(LINEAR_ONLINE_MAX_SUM, matrix, weight, labels, bias, vocab_start_index=0, vocab_end_index=0)
        return matrix, labels, kept

    matrix, labels, kept = together(group, checked_rows)
    summary = len(weight), *matrix.shape, matrix.requires_grad, zlib.crc32(as_array(labels.long()).data)
    summaries = group.all_gather([np.array(summary, np.int64)])
    if (summaries[:, 1:] != summaries[0, 1:]).any():
        raise RefusedError("every rank must pass the same input and target, and its own slice of the weight")
    ends = torch.from_numpy(summaries[:, 0].cumsum())
    primitives.require_labels(labels, int(ends[-1]))
    return composites.reduced_rows(
        _Losses.apply(matrix, weight, labels, bias, group, ends), kept, target, reduction
    )
