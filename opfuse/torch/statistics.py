"""Every row statistic as an opaque operator with a backward pass, and what follows from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opfuse.custom_ops import _statistics as formulas
from opfuse.custom_ops._head import LOGITS_AT_ONCE
from opfuse.custom_ops.linear_row_statistics import LINEAR_ROW_STATISTICS
from opfuse.custom_ops.linear_row_statistics_grad import LINEAR_ROW_STATISTICS_GRAD
from opfuse.custom_ops.row_statistics import ROW_STATISTICS, coefficients
from opfuse.torch.kernels import run
from opfuse.torch.options import Options
from opfuse.torch.primitives import define, head_backward_shapes, require_labels, three_gradients

IN_TORCH: formulas.Arithmetic[Tensor] = formulas.Arithmetic(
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
_Seven = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


class TokenStatistics(NamedTuple):
    """Each has the target's shape. The first two are float32 and have gradients."""

    log_prob: Tensor
    entropy: Tensor
    argmax: Tensor


def losses_from(statistics: Sequence[Tensor], labels: Tensor, classes: int, options: Options) -> Tensor:
    maximum, total, predicted, _, sum_logits, sum_weights, _ = statistics
    losses = options.weighted(total.log() - predicted, labels)
    if smoothing := options.label_smoothing:
        of_all = formulas.sum_of_log_probabilities(IN_TORCH, total, sum_logits, sum_weights)
        losses = (1 - smoothing) * losses - smoothing * of_all / classes
    if options.z_loss:
        losses = losses + options.z_loss * (maximum + total.log()).square()
    return losses


def tokens_from(statistics: Sequence[Tensor], kept: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _, total, predicted, weighted, _, _, argmax = statistics
    log_prob = torch.where(kept, predicted - total.log(), 0.0)
    entropy = formulas.entropy(IN_TORCH, total, weighted)
    argmax = argmax.clone()  # the backward pass reads the original, and the caller may mask this one in place
    return log_prob.reshape(target.shape), entropy.reshape(target.shape), argmax.reshape(target.shape)


def _seven_vectors(matrix: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(
        matrix.new_empty(matrix.shape[:1], dtype=dtype) for dtype in (*[torch.float32] * 6, torch.int64)
    )


def keep(ctx: Any, inputs: Any, output: Any) -> None:
    """The last two inputs are the scale and the soft cap."""
    *tensors, ctx.scale, ctx.softcap = inputs
    ctx.mark_non_differentiable(*output[5:])
    ctx.save_for_backward(*tensors, *output)


def _saved(ctx: Any, douts: Sequence[Tensor]) -> tuple[list[Any], Tensor, Tensor, Tensor]:
    """The operands, the maximum, the argmax, and the five coefficients as [5, rows]."""
    saved = ctx.saved_tensors
    operands, (*statistics, argmax) = list(saved[:-7]), saved[-7:]
    return operands, statistics[0], argmax, torch.stack(list(coefficients(IN_TORCH, statistics, douts[:6])))


def _row_statistics(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, scale: float, softcap: float
) -> _Seven:
    require_labels(target, logits.shape[1])
    return tuple(run(ROW_STATISTICS, logits, target, class_weight, scale=scale, softcap=softcap))


def _row_statistics_backward(
    factors: Tensor,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    maximum: Tensor,
    argmax: Tensor,
    scale: float,
    softcap: float,
) -> Tensor:
    """A few rows at a time, so that only the result is as large as the logits. No loss reads the entropy."""
    result = logits.new_empty(logits.shape)
    step = max(1, LOGITS_AT_ONCE // 16 // logits.shape[1])
    for first in range(0, len(logits), step):
        part = slice(first, first + step)
        of_total, _, of_sum, of_predicted, of_largest = factors[:, part, None]
        z, slope = logits[part].float() * scale, scale
        if softcap:
            tanh = z.div_(softcap).tanh_()
            z, slope = tanh * softcap, scale * (1 - tanh * tanh)
        of_z = z.sub_(maximum[part, None].clamp(min=formulas.LOWEST)).exp_().mul_(of_total)
        of_z += of_sum if class_weight is None else of_sum * class_weight
        of_z.scatter_add_(1, target[part, None].long(), of_predicted)
        of_z.scatter_add_(1, argmax[part, None], of_largest)
        result[part] = of_z.mul_(slope)
    return result


def _of_logits(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
    operands, maximum, argmax, factors = _saved(ctx, douts)
    return row_statistics_backward(factors, *operands, maximum, argmax, ctx.scale, ctx.softcap), *[None] * 4


row_statistics = define(_row_statistics, _seven_vectors)
row_statistics_backward = define(
    _row_statistics_backward, lambda _, logits, *__: logits.new_empty(logits.shape)
)
row_statistics.register_autograd(_of_logits, setup_context=keep)


def _settings(weight: Tensor, start: int, scale: float, softcap: float) -> dict[str, Any]:
    shard = {"vocab_start_index": start, "vocab_end_index": start + len(weight)}
    return {**shard, "scale": scale, "softcap": softcap}


def of_shard(operands: Sequence[Any], start: int, scale: float, softcap: float) -> list[Tensor]:
    """Of the slice of a head whose first class is `start`."""
    return run(LINEAR_ROW_STATISTICS, *operands, **_settings(operands[1], start, scale, softcap))


def _head_statistics(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    scale: float,
    softcap: float,
) -> _Seven:
    require_labels(target, len(weight))
    return tuple(of_shard([input, weight, target, bias, class_weight], 0, scale, softcap))


def _head_statistics_backward(
    factors: Tensor,
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    maximum: Tensor,
    argmax: Tensor,
    start: int,
    scale: float,
    softcap: float,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The input's, the weight's and the bias's gradients. One that is not wanted is empty."""
    operands = input, weight, target, maximum, argmax, *factors, bias, class_weight
    skip = [index for index in range(3) if not wanted[index]]
    results = run(
        LINEAR_ROW_STATISTICS_GRAD, *operands, skip=skip, **_settings(weight, start, scale, softcap)
    )
    return three_gradients(results, input)


def head_gradients(ctx: Any, *douts: Tensor, start: int = 0) -> tuple[Tensor | None, ...]:
    """One entry for each of `head_statistics`'s inputs."""
    operands, maximum, argmax, factors = _saved(ctx, douts)
    wanted = [ctx.needs_input_grad[index] for index in (0, 1, 3)]
    gradients = head_statistics_backward(
        factors, *operands, maximum, argmax, start, ctx.scale, ctx.softcap, wanted
    )
    of_input, of_weight, of_bias = (
        each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)
    )
    return of_input, of_weight, None, of_bias, None, None, None


head_statistics = define(_head_statistics, _seven_vectors)
head_statistics_backward = define(_head_statistics_backward, head_backward_shapes)
head_statistics.register_autograd(head_gradients, setup_context=keep)
