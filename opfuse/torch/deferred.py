"""Logits that are never worked out: a model's own code runs on a record of what they would be.

Each step that such code takes is either understood exactly or refused, so nothing is assumed about a model.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from opfuse.errors import OpfuseError
from opfuse.torch.functional import linear_cross_entropy


def _refuse(step: str, error: type[OpfuseError] = OpfuseError) -> NoReturn:
    raise error(
        f"cannot patch this model: it applies {step} to its logits, and only a constant scale, "
        "a soft cap and the cross-entropy of class indices can be fused"
    )


def _refusing(step: str) -> Callable[..., NoReturn]:
    return lambda *_: _refuse(step)


class _UnknownAttributeError(OpfuseError, AttributeError):
    """Also an AttributeError, so that `hasattr` can ask."""


@dataclass(frozen=True, eq=False, repr=False)
class DeferredLogits:
    """`factor * F.linear(hidden, weight, bias)`, or once capped, `cap * tanh` of that."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    factor: float = 1.0
    cap: float | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.weight.shape[0]])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, number: Any) -> DeferredLogits:
        if not isinstance(number, int | float) or not 0 < abs(number) < math.inf:
            _refuse("a factor that is no finite number other than 0")
        if self.cap is None:
            return replace(self, factor=self.factor * number)
        return replace(self, cap=self.cap * number)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> DeferredLogits:
        if not isinstance(number, int | float) or number == 0:
            _refuse("a divisor that is no number other than 0")
        return self * (1 / number)

    def tanh(self) -> DeferredLogits:
        return replace(self, cap=1.0) if self.cap is None else _refuse("a second tanh")

    def contiguous(self) -> DeferredLogits:
        return self

    def reshape(self, *shape: Any) -> DeferredLogits:
        *rows, classes = shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape
        if classes != self.weight.shape[0]:
            _refuse(f"a reshape from {self.weight.shape[0]} classes to {classes}")
        return replace(self, hidden=self.hidden.reshape(*rows, self.hidden.shape[-1]))

    view = reshape

    def __getitem__(self, index: Any) -> DeferredLogits:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(each, slice | int) or each is ... for each in parts):
            _refuse("an index that is no slice")
        reaches_classes = len(parts) >= self.hidden.dim() or ... in parts
        if reaches_classes and parts[-1] not in (slice(None), ...):
            _refuse("a choice of classes")
        return replace(self, hidden=self.hidden[index])

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """With the arguments of `F.cross_entropy`."""
        if self.hidden.dim() != 2 or size_average is not None or reduce is not None:
            _refuse("a cross-entropy along another axis, or with deprecated arguments,")
        hidden, bias = self.hidden, self.bias
        # cap * tanh(factor * r) is a soft cap of |cap| on cap * factor * r, since tanh is odd.
        scale = self.factor * (self.cap or 1)
        if abs(scale - 1) > 1e-12:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        return linear_cross_entropy(
            *(hidden, self.weight, target, bias, ignore_index, reduction),
            label_smoothing=label_smoothing,
            softcap=None if self.cap is None else abs(self.cap),
            class_weight=weight,
        )

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], cls):
            if function is torch.tanh and not kwargs:
                return args[0].tanh()
            if function is torch.nn.functional.cross_entropy:
                return args[0].cross_entropy(*args[1:], **kwargs or {})
        _refuse(f"`{function.__name__}`")

    def __getattr__(self, name: str) -> Any:
        if name == "float":  # the kernels' logits are float32 already
            return self.contiguous
        _refuse(f"`.{name}`", _UnknownAttributeError)

    __add__ = __radd__ = __sub__ = __rsub__ = _refusing("an addition")
    __neg__ = __abs__ = __pow__ = __rpow__ = __rtruediv__ = __matmul__ = _refusing("other arithmetic")
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refusing("a comparison")
    __setitem__ = _refusing("an assignment")
    __hash__ = object.__hash__


class Deferring(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Within it, on this thread, the product with a head's weight gives `DeferredLogits`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and len(args) == 3 and args[1] is self.weight:
            return DeferredLogits(*args)
        return function(*args, **kwargs or {})
