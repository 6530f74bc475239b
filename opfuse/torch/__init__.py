"""opfuse's kernels as PyTorch operators, for CPU tensors. Needs `opfuse[torch]`.

They support autograd and `torch.compile`, and `torch.onnx.export` writes them as `ai.opfuse` nodes.
"""

from __future__ import annotations

try:
    import torch
except ImportError as error:
    raise ImportError("opfuse.torch needs PyTorch: install opfuse with its `torch` extra") from error

from opfuse.torch import composites, one_pass

__all__ = ["cross_entropy", "linear_cross_entropy", "scale"]


def scale(
    x: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    axis: int = 1,
    num_axes: int = 1,
    scale_from_blob: bool = True,
) -> torch.Tensor:
    """`x * scale + bias`, with scale and bias lying along x's axes from `axis` on."""
    return composites.entry("scale")(x, scale, bias, axis, num_axes, scale_from_blob)


def cross_entropy(
    logits: torch.Tensor, target: torch.Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> torch.Tensor:
    """The float32 loss of `logits` [..., classes] for the class indices `target` [...]. The classes come last."""
    return composites.entry("cross_entropy")(logits, target, ignore_index, reduction)


def linear_cross_entropy(
    input: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> torch.Tensor:
    """`cross_entropy(F.linear(input, weight, bias), target)`, without ever holding all the logits."""
    if one_pass.applies(input, weight, bias, reduction):
        matrix, labels, kept = composites.as_rows(input, target, ignore_index, reduction)
        return composites.reduced(
            one_pass.SummedLoss.apply(kept, matrix, weight, labels, bias), kept, reduction
        )
    return composites.entry("linear_cross_entropy")(input, weight, target, bias, ignore_index, reduction)
