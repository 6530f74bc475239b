"""`torch.ops.opfuse.scale` and its siblings: the primitives, with ordinary PyTorch around them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opfuse.custom_ops.scale import SCALE
from opfuse.errors import OpfuseError
from opfuse.torch import exported, primitives, statistics
from opfuse.torch.kernels import export
from opfuse.torch.options import Options, scale_and_cap


def require_supported(*tensors: Tensor | None) -> None:
    """PyTorch would answer these two with uninitialised memory and with zeros."""
    if len(devices := {str(each.device) for each in tensors if each is not None}) > 1:
        raise OpfuseError(f"the tensors must all be on the CPU, not on {' and '.join(sorted(devices))}")
    if torch.autograd.forward_ad._current_level >= 0:
        raise OpfuseError("opfuse's operators have no forward-mode derivatives")


def require_head(input: Tensor, weight: Tensor, *others: Tensor | None) -> None:
    """Labels and class weights are checked against the weight's rows before the operator sees it."""
    require_supported(input, weight, *others)
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise OpfuseError(
            f"weight must be [classes, hidden] with at least one class, not {list(weight.shape)}"
        )


def scale(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = 1,
    num_axes: int = 1,
    scale_from_blob: bool = True,
) -> Tensor:
    require_supported(x, scale, bias)
    window = axis, num_axes, scale_from_blob
    operands = [each for each in (x, scale, bias) if each is not None]
    if not torch.is_autocast_enabled("cpu") or not all(each.is_floating_point() for each in operands):
        return _scale_of_one_dtype(x, scale, bias, *window)
    # Autocast leaves `x * scale + bias` to type promotion, where a tensor without axes has no say.
    wide = _promoted(operands)
    y = _scale_of_one_dtype(x.to(wide), scale.to(wide), None if bias is None else bias.to(wide), *window)
    return y.to(_promoted([each for each in operands if each.dim()] or operands))


def _promoted(tensors: Sequence[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, (each.dtype for each in tensors))


def _scale_of_one_dtype(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, num_axes: int, scale_from_blob: bool
) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        window = {"axis": axis, "num_axes": num_axes, "scale_from_blob": scale_from_blob}
        return export(SCALE, [x, scale, bias], [(x.dtype, x.shape)], **window)[0]
    return primitives.scale(x, scale, bias, axis, num_axes, scale_from_blob)


def size_of(tensor: Tensor, axis: int) -> int:
    """The TorchScript tracer would give a tensor."""
    size: int = tensor.shape[axis]
    return int(size) if torch.jit.is_tracing() else size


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
    options = Options(ignore_index, reduction, label_smoothing, softcap, z_loss, class_weight, shift)
    require_supported(logits, target, class_weight)
    matrix, labels, kept = options.as_rows(logits, target)
    if options.is_plain:
        losses = _either(primitives.row_losses, exported.row_losses)(matrix, labels)[0]
    else:
        classes = size_of(matrix, 1)
        of_rows = _either(statistics.row_statistics, exported.row_statistics)(
            matrix, labels, options.weights_for(classes), *scale_and_cap(softcap)
        )
        losses = statistics.losses_from(of_rows, labels, classes, options)
    return options.reduced_rows(losses, labels, kept, target)


def _either(to_run: Callable[..., Any], to_export: Callable[..., Any]) -> Callable[..., Any]:
    return to_export if torch.onnx.is_in_onnx_export() else to_run


def autocast(*tensors: Tensor | None) -> list[Any]:
    """As F.linear's operands would be. Autocast leaves float64 and integers as they are."""
    if not torch.is_autocast_enabled("cpu"):
        return list(tensors)
    dtype, castable = torch.get_autocast_dtype("cpu"), (torch.float32, torch.float16, torch.bfloat16)
    return [each.to(dtype) if each is not None and each.dtype in castable else each for each in tensors]


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
    shift: bool = False,
) -> Tensor:
    options = Options(ignore_index, reduction, label_smoothing, softcap, z_loss, class_weight, shift)
    require_head(input, weight, target, bias, class_weight)
    input, weight, bias = autocast(input, weight, bias)
    matrix, labels, kept = options.as_rows(input, target)
    if options.is_plain:
        losses = _either(primitives.head_losses, exported.head_losses)(matrix, weight, labels, bias)[0]
    else:
        classes = size_of(weight, 0)
        of_rows = _either(statistics.head_statistics, exported.head_statistics)(
            matrix, weight, labels, bias, options.weights_for(classes), *scale_and_cap(softcap)
        )
        losses = statistics.losses_from(of_rows, labels, classes, options)
    return options.reduced_rows(losses, labels, kept, target)


def linear_token_statistics(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    softcap: float | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    require_head(input, weight, target, bias)
    input, weight, bias = autocast(input, weight, bias)
    matrix, labels, kept = Options(ignore_index).as_rows(input, target)
    of_rows = _either(statistics.head_statistics, exported.head_statistics)(
        matrix, weight, labels, bias, None, *scale_and_cap(softcap, temperature)
    )
    return statistics.tokens_from(of_rows, kept, target)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (scale, cross_entropy, linear_cross_entropy, linear_token_statistics)
}
_library = torch.library.Library("opfuse", "FRAGMENT")
for _name, _function in _FUNCTIONS.items():
    _library.define(torch.library.infer_schema(_function, mutates_args=(), op_name=_name))
    _library.impl(_name, _function, "CompositeImplicitAutograd")


def entry(name: str) -> Callable[..., Any]:
    """The TorchScript tracer would record the operator whole, and its exporter could not look inside."""
    return _FUNCTIONS[name] if torch.jit.is_tracing() else getattr(torch.ops.opfuse, name)
