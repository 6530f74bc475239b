"""A reduced float32 head loss whose gradients are worked out with it, in three matrix products and not four.

The gradient of a sum or a mean is known up to one factor before the backward pass brings that factor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opfuse.custom_ops.linear_cross_entropy_step import LINEAR_CROSS_ENTROPY_STEP
from opfuse.runtime import library
from opfuse.torch import composites
from opfuse.torch.kernels import run
from opfuse.torch.options import Options
from opfuse.torch.primitives import require_labels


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


def _step(needs: tuple[bool, ...], options: Options, *operands: Tensor | None) -> list[Any]:
    """The losses, then the gradients of the input, the weight and the bias: None for those not needed."""
    _, for_input, for_weight, _, for_bias, *_ = needs
    wanted = True, for_input, for_weight, for_bias
    skip = [index for index, is_wanted in enumerate(wanted) if not is_wanted]
    settings: dict[str, Any] = {
        name: float(getattr(options, name) or 0) for name in ("softcap", "label_smoothing", "z_loss")
    }
    return run(LINEAR_CROSS_ENTROPY_STEP, *operands, skip=skip, **settings)


def _is_batched(tensor: Tensor) -> bool:
    """`is_grads_batched` and `torch.vmap` each wrap tensors in their own way."""
    wrappers = torch._C._functorch
    return bool(wrappers.is_legacy_batchedtensor(tensor) or wrappers.is_functorch_wrapped_tensor(tensor))


class _SummedLoss(torch.autograd.Function):  # type: ignore[misc]
    """The sum of the losses of the rows that are not ignored."""

    @staticmethod
    def forward(
        ctx: Any,
        kept: Tensor,
        input: Tensor,
        weight: Tensor,
        labels: Tensor,
        bias: Tensor | None,
        options: Options,
    ) -> Tensor:
        require_labels(labels, len(weight))
        operands = kept.float(), input, weight, labels, bias, options.weights_for(len(weight))
        ctx.save_for_backward(*operands)
        ctx.options = options
        losses, *ctx.gradients = _step(ctx.needs_input_grad, options, *operands)
        return losses.masked_fill(~kept, 0).sum()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        kept, *head, class_weight = operands = ctx.saved_tensors
        options, needs = ctx.options, ctx.needs_input_grad
        if torch.is_grad_enabled():
            # PyTorch's registered operators refuse a second derivative, and do not drop it.
            # Views keep each operand's gradient apart, should one be made from another.
            head = [None if each is None else each.view_as(each) for each in head]
            with torch.autocast("cpu", enabled=False):
                settings = options.label_smoothing, options.softcap, options.z_loss, class_weight
                losses = torch.ops.opfuse.linear_cross_entropy(*head, -1, "none", *settings)
            leaves = [each for each, is_needed in zip(head, needs[1:5], strict=True) if is_needed]
            found = iter(
                torch.autograd.grad(losses, leaves, torch.where(kept > 0, factor, 0.0), create_graph=True)
            )
            return tuple(next(found) if is_needed else None for is_needed in needs)
        # They are handed over, not copied, so a second backward pass works them out again.
        gradients = ctx.gradients or _step(needs, options, *operands)[1:]
        ctx.gradients = None
        times = Tensor.mul if _is_batched(factor) else Tensor.mul_
        factor = factor if kept.any() else 0  # the mean of no rows brings an infinite one
        of_input, of_weight, of_bias = (None if each is None else times(each, factor) for each in gradients)
        return None, of_input, of_weight, None, of_bias, None


def linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, options: Options
) -> Tensor:
    composites.require_head(input, weight, target, options.class_weight)
    matrix, labels, kept = options.as_rows(input, target)
    return options.reduced(_SummedLoss.apply(kept, matrix, weight, labels, bias, options), labels, kept)
