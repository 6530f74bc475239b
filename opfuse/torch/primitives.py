"""The operators that PyTorch treats as opaque, each with its shapes for tracing and its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.linear_cross_entropy_loss_grad import LINEAR_CROSS_ENTROPY_LOSS_GRAD
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.custom_ops.scale import SCALE
from opfuse.errors import OpfuseError
from opfuse.torch.kernels import run


def define(function: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    operator = torch.library.custom_op(
        f"opfuse::{function.__name__}", function, mutates_args=(), device_types="cpu"
    )
    operator.register_fake(shapes)
    return operator


def _three_vectors(matrix: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(matrix.new_empty(matrix.shape[:1], dtype=torch.float32) for _ in range(3))


def _keep_operands_and_statistics(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs, *output[1:])


def require_labels(target: Tensor, classes: int) -> None:
    if target.numel() and not 0 <= target.min() <= target.max() < classes:
        wrong = target[(target < 0) | (target >= classes)][0].item()
        raise OpfuseError(f"the target {wrong} is out of range for {classes} classes")


def _scale(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, num_axes: int, scale_from_blob: bool
) -> Tensor:
    return run(SCALE, x, scale, bias, axis=axis, num_axes=num_axes, scale_from_blob=scale_from_blob)[0]


def _keep_for_scale(ctx: Any, inputs: Any, output: Any) -> None:
    x, factor, _, *ctx.window = inputs
    ctx.save_for_backward(x if factor.requires_grad else None, factor)


def _scale_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, factor), (axis, num_axes, from_blob) = ctx.saved_tensors, ctx.window
    first, count = axis % dy.dim(), 0 if from_blob and num_axes == 0 else factor.dim()
    aligned = (*factor.shape[:count], *[1] * (dy.dim() - first - count))

    def folded(terms: Tensor) -> Tensor:
        return terms.sum_to_size(aligned).reshape(factor.shape).to(factor.dtype)

    wants_x, wants_scale, wants_bias = ctx.needs_input_grad[:3]
    return (
        scale(dy, factor, None, *ctx.window) if wants_x else None,
        folded(dy.float() * x.float()) if wants_scale else None,
        folded(dy.float()) if wants_bias else None,
        *[None] * 3,
    )


scale = define(_scale, lambda x, *_: x.new_empty(x.shape))
scale.register_autograd(_scale_backward, setup_context=_keep_for_scale)


def _row_losses(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require_labels(target, logits.shape[1])
    maximum, total, predicted = run(ONLINE_MAX_SUM, logits, target)
    return run(CROSS_ENTROPY_LOSS, maximum, total, predicted)[0], maximum, total


def _row_losses_backward(
    grad: Tensor, logits: Tensor, target: Tensor, maximum: Tensor, total: Tensor
) -> Tensor:
    # With this for the sum, the softmax output is already times grad.
    _, result = run(CROSS_ENTROPY_LOSS, maximum, total / grad, maximum, None, None, logits)
    return result.scatter_add_(1, target.long()[:, None], -grad[:, None]).to(logits.dtype)


row_losses = define(_row_losses, _three_vectors)
row_losses_backward = define(_row_losses_backward, lambda _, logits, *__: logits.new_empty(logits.shape))
row_losses.register_autograd(
    lambda ctx, grad, *_: (row_losses_backward(grad, *ctx.saved_tensors), None),
    setup_context=_keep_operands_and_statistics,
)


def head_statistics(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, start: int
) -> list[Tensor]:
    """Of the shard whose first class is `start`."""
    shard: dict[str, Any] = {"vocab_start_index": start, "vocab_end_index": start + len(weight)}
    return run(LINEAR_ONLINE_MAX_SUM, input, weight, target, bias, **shard)[:3]


def _head_losses(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    require_labels(target, len(weight))
    maximum, total, predicted = head_statistics(input, weight, target, bias, 0)
    return run(CROSS_ENTROPY_LOSS, maximum, total, predicted)[0], maximum, total


def _head_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    maximum: Tensor,
    total: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The input's, the weight's and the bias's gradients. Targets count from the shard's start.

    One that is not wanted is empty: PyTorch batches an operator only if it returns a fixed number of tensors.
    """
    outside = (target < 0) | (target >= len(weight))
    operands = grad, input, weight, outside, target.masked_fill(outside, 0), maximum, total, None, bias
    results = run(LINEAR_CROSS_ENTROPY_LOSS_GRAD, *operands, skip=[i for i in range(3) if not wanted[i]])
    return three_gradients(results, input)


def three_gradients(results: list[Any], input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    results += [None] * (3 - len(results))  # without a bias there are two
    of_input, of_weight, of_bias = (input.new_empty(0) if each is None else each for each in results)
    return of_input, of_weight, of_bias


def head_backward_shapes(_: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shapes, wanted = (input.shape, weight.shape, weight.shape[:1]), rest[-1]
    return tuple(
        input.new_empty(shape if is_wanted else 0) for shape, is_wanted in zip(shapes, wanted, strict=True)
    )


def head_gradients(needs: Sequence[bool], grad: Tensor, *saved: Tensor | None) -> list[Tensor | None]:
    """One entry each for the input, the weight, the target and the bias."""
    of_input, of_weight, of_bias = head_backward(grad, *saved, [needs[0], needs[1], needs[3]])
    gradients = of_input, of_weight, None, of_bias
    return [each if is_needed else None for each, is_needed in zip(gradients, needs, strict=True)]


head_losses = define(_head_losses, _three_vectors)
head_backward = define(_head_backward, head_backward_shapes)
head_losses.register_autograd(
    lambda ctx, grad, *_: tuple(head_gradients(ctx.needs_input_grad, grad, *ctx.saved_tensors)),
    setup_context=_keep_operands_and_statistics,
)
