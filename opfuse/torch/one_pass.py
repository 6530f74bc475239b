"""A reduced float32 head loss whose gradients are worked out with it, in three matrix products and not four.

The gradient of a sum or a mean is known up to one factor before the backward pass brings that factor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opfuse.custom_ops.linear_cross_entropy_step import LINEAR_CROSS_ENTROPY_STEP
from opfuse.runtime import library
from opfuse.torch.kernels import run
from opfuse.torch.primitives import head_gradients, head_losses, require_labels


def applies(input: Tensor, weight: Tensor, bias: Tensor | None, reduction: str) -> bool:
    """Only in plain eager mode: a tracer or a transform must see the registered operators."""
    operands = [each for each in (input, weight, bias) if each is not None]
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not (torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())
        and reduction != "none"
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and any(each.requires_grad for each in operands)
        and all(
            type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu and each.dtype == torch.float32
            for each in operands
        )
        and library.find("kernels") is not None
    )


def _step(needs: tuple[bool, ...], *operands: Tensor | None) -> list[Any]:
    """The losses, then the gradients of the input, the weight and the bias: None for those not needed."""
    _, for_input, for_weight, _, for_bias = needs
    wanted = True, for_input, for_weight, for_bias
    skip = [index for index, is_wanted in enumerate(wanted) if not is_wanted]
    return run(LINEAR_CROSS_ENTROPY_STEP, *operands, skip=skip)


def _is_batched(tensor: Tensor) -> bool:
    """`is_grads_batched` and `torch.vmap` each wrap tensors in their own way."""
    wrappers = torch._C._functorch
    return bool(wrappers.is_legacy_batchedtensor(tensor) or wrappers.is_functorch_wrapped_tensor(tensor))


class SummedLoss(torch.autograd.Function):  # type: ignore[misc]
    """The sum of the losses of the rows that are not ignored."""

    @staticmethod
    def forward(
        ctx: Any, kept: Tensor, input: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None
    ) -> Tensor:
        require_labels(labels, len(weight))
        ctx.save_for_backward(kept.float(), input, weight, labels, bias)
        losses, *ctx.gradients = _step(ctx.needs_input_grad, kept.float(), input, weight, labels, bias)
        return losses.masked_fill(~kept, 0).sum()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        kept, *head = operands = ctx.saved_tensors
        if torch.is_grad_enabled():
            # PyTorch's registered operator refuses a second derivative, and does not drop it.
            grad, statistics = torch.where(kept > 0, factor, 0.0), head_losses(*head)[1:]
            return None, *head_gradients(ctx.needs_input_grad[1:], grad, *head, *statistics)
        # They are handed over, not copied, so a second backward pass works them out again.
        gradients = ctx.gradients or _step(ctx.needs_input_grad, *operands)[1:]
        ctx.gradients = None
        times = Tensor.mul if _is_batched(factor) else Tensor.mul_
        factor = factor if kept.any() else 0  # the mean of no rows brings an infinite one
        of_input, of_weight, of_bias = (None if each is None else times(each, factor) for each in gradients)
        return None, of_input, of_weight, None, of_bias
