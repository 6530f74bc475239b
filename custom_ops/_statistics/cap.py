"""What turns raw logits r into z = scale * r, or with a soft cap c into z = c * tanh(scale * r / c)."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import Array
from opfuse.core.operators.operator import Attribute, require

CAP_ATTRIBUTES = Attribute("scale", 1.0), Attribute("softcap", 0.0)
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def _is_normal(number: float) -> bool:
    return _SMALLEST <= number <= _LARGEST


@dataclass(frozen=True)
class Cap:
    scale: float = 1.0
    # 0 is none.
    softcap: float = 0.0

    def check(self) -> None:
        require(_is_normal(abs(self.scale)), f"scale must be finite and not 0, not {self.scale}")
        if self.softcap:
            require(
                _is_normal(self.softcap), f"softcap must be 0, or positive and finite, not {self.softcap}"
            )
            require(_is_normal(abs(self.scale) / self.softcap), "scale / softcap is beyond float32's range")

    def of_value(self, b: Builder, raw: ir.Value) -> ir.Value:
        scaled = raw if self.scale == 1 else b.Mul(raw, self.scale)
        return b.Mul(b.Tanh(b.Div(scaled, self.softcap)), self.softcap) if self.softcap else scaled

    def of_array(self, raw: Array) -> Array:
        if self.softcap:
            return np.asarray(np.tanh(raw * (self.scale / self.softcap)) * self.softcap)
        return raw if self.scale == 1 else raw * self.scale

    def back_through_value(self, b: Builder, gradient: ir.Value, logits: ir.Value) -> ir.Value:
        """The gradient of r from that of z, which is `logits`."""
        if self.softcap:
            ratio = b.Div(logits, self.softcap)
            gradient = b.Mul(gradient, b.Sub(1, b.Mul(ratio, ratio)))
        return gradient if self.scale == 1 else b.Mul(gradient, self.scale)

    def back_through_array(self, gradient: Array, logits: Array) -> Array:
        if self.softcap:
            gradient = gradient * (1 - np.square(logits / self.softcap))
        return gradient if self.scale == 1 else gradient * self.scale
