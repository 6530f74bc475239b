"""opfuse's kernels as PyTorch operators, for CPU tensors. Needs `opfuse[torch]`.

They support autograd and `torch.compile`, and `torch.onnx.export` writes them as `ai.opfuse` nodes.
"""

from __future__ import annotations

try:
    import torch
except ImportError as error:
    raise ImportError("opfuse.torch needs PyTorch: install opfuse with its `torch` extra") from error

from opfuse.torch import composites, one_pass, parallel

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
    process_group: torch.distributed.ProcessGroup | None = None,
) -> torch.Tensor:
    """`cross_entropy(F.linear(input, weight, bias), target)`, holding only a block of the logits.

    With a `process_group`, `weight` and `bias` are this rank's slices, in rank order and of any sizes. Every rank
    passes the same `input` and `target`, and gets the whole loss and the whole gradient of `input`.
    """
    if process_group is not None:
        function = parallel.linear_cross_entropy
        function = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return function(input, weight, target, bias, ignore_index, reduction, process_group)
    if one_pass.applies(input, weight, bias, reduction):
        matrix, labels, kept = composites.as_rows(input, target, ignore_index, reduction)
        return composites.reduced(
            one_pass.SummedLoss.apply(kept, matrix, weight, labels, bias), kept, reduction
        )
    return composites.entry("linear_cross_entropy")(input, weight, target, bias, ignore_index, reduction)
