"""Models that hold one fusible site and nothing else."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from opfuse.core.facts import FLOAT32
from opfuse.models.text import from_text


def _tensor(dtype: ir.DataType, shape: Sequence[int | str]) -> str:
    return f"{dtype.name.lower()}[{', '.join(map(str, shape))}]"


def affine(
    shape: Sequence[int], operand_shape: Sequence[int], dtype: ir.DataType = FLOAT32
) -> onnx.ModelProto:
    """y = x * scale + bias."""
    scale, bias = np.random.default_rng(0).standard_normal((2, *operand_shape)).astype(dtype.numpy())
    tensor = _tensor(dtype, shape)
    return from_text(
        f"({tensor} x) => ({tensor} y) {{ p = Mul(x, scale) y = Add(p, bias) }}", scale=scale, bias=bias
    )


def cross_entropy(vocabulary: int, dtype: ir.DataType = FLOAT32) -> onnx.ModelProto:
    """The mean loss as PyTorch exports it, with 16-bit logits widened first."""
    return from_text(
        f"""({_tensor(dtype, ["rows", vocabulary])} logits, int64[rows] labels) => (float loss) {{
            wide = Cast<to = 1>(logits)
            loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(wide, labels)
        }}"""
    )
