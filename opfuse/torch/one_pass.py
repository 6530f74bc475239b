"""A reduced float32 head loss whose gradients are worked out with it, in three matrix products and not four.

The gradient of a sum or a mean is known up to one factor before the backward pass brings that factor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, LABEL_TYPES, Facts
from opfuse.core.operators.operator import Operand, Operator
from opfuse.custom_ops.linear_online_max_sum import head_sizes
from opfuse.runtime import library
from opfuse.torch.kernels import run
from opfuse.torch.primitives import head_gradients, head_losses, require_labels


def _infer(
    grad: Facts, hidden: Facts, weight: Facts, target: Facts, bias: Facts | None
) -> list[Shape | None]:
    rows, classes = head_sizes(hidden, weight, bias)
    return [(rows,), hidden.shape, weight.shape, (classes,)]


# Not registered, since no model holds it.
_STEP = Operator(
    name="LinearCrossEntropyStep",
    summary="each row's loss, and the gradients of their sum weighted by grad",
    inputs=(
        *map(Operand, ("grad", "input", "weight")),
        Operand("target", "I"),
        Operand("bias", optional=True),
    ),
    outputs=tuple(map(Operand, ("loss", "input_grad", "weight_grad", "bias_grad"))),
    types={"T": (FLOAT32,), "I": LABEL_TYPES},
    infer=_infer,
)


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
    return run(_STEP, *operands, skip=[place for place, index in enumerate((1, 2, 4), 1) if not needs[index]])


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
        if (
            torch.is_grad_enabled()
        ):  # the registered operator refuses a second derivative, and does not drop it
            grad, statistics = torch.where(kept > 0, factor, 0.0), head_losses(*head)[1:]
            return None, *head_gradients(ctx.needs_input_grad[1:], grad, *head, *statistics)
        # They are handed over, not copied, so a second backward pass works them out again.
        gradients, ctx.gradients = ctx.gradients or _step(ctx.needs_input_grad, *operands)[1:], None
        times = Tensor.mul if _is_batched(factor) else Tensor.mul_
        factor = factor if kept.any() else 0  # the mean of no rows brings an infinite one
        of_input, of_weight, of_bias = (None if each is None else times(each, factor) for each in gradients)
        return None, of_input, of_weight, None, of_bias
