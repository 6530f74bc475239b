"""Models that hold one fusible site and nothing else."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from opfuse.core.graph.facts import FLOAT32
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


def head_and_loss(hidden: int, vocabulary: int, dtype: ir.DataType = FLOAT32) -> onnx.ModelProto:
    """An LM head with the mean loss behind it."""
    weight = np.random.default_rng(0).standard_normal((hidden, vocabulary), np.float32)
    weight /= hidden**0.5
    return from_text(
        f"""({_tensor(dtype, ["rows", hidden])} hidden, int64[rows] labels) => (float loss) {{
            logits = MatMul(hidden, weight)
            wide = Cast<to = 1>(logits)
            loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(wide, labels)
        }}""",
        weight=weight.astype(dtype.numpy(), copy=False),
    )


def head_with_given_weight(hidden: int, vocabulary: int) -> onnx.ModelProto:
    """The same as in training, where each run brings its own [vocabulary, hidden] weight."""
    return from_text(
        f"""(float[rows, {hidden}] hidden, float[{vocabulary}, {hidden}] weight, int64[rows] labels) => (float loss) {{
            logits = Gemm<transB = 1>(hidden, weight)
            loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(logits, labels)
        }}"""
    )


def decomposed_loss(vocabulary: int, dtype: ir.DataType = FLOAT32, softmax: bool = False) -> onnx.ModelProto:
    """Each row's loss, and optionally the softmax, spelled out as in a textbook."""
    outputs = "float[rows] loss" + (f", float[rows, {vocabulary}] softmax" if softmax else "")
    return from_text(
        f"""({_tensor(dtype, ["rows", vocabulary])} logits, int64[rows] labels) => ({outputs}) {{
            wide = Cast<to = 1>(logits)
            highest = ReduceMax(wide, last)
            shifted = Sub(wide, highest)
            powers = Exp(shifted)
            total = ReduceSum(powers, last)
            column = Unsqueeze(labels, last)
            predicted = GatherElements<axis = 1>(shifted, column)
            logarithm = Log(total)
            difference = Sub(logarithm, predicted)
            loss = Squeeze(difference, last)
            {"softmax = Div(powers, total)" if softmax else ""}
        }}""",
        last=np.array([-1], np.int64),
    )


def attention(head_size: int, dtype: ir.DataType = FLOAT32) -> onnx.ModelProto:
    """Unmasked attention on [batch, heads, sequence, head size]."""
    tensor = _tensor(dtype, ["B", "N", "S", head_size])
    return from_text(
        f"""({tensor} query, {tensor} key, {tensor} value) => ({tensor} y) {{
            columns = Transpose<perm = [0, 1, 3, 2]>(key)
            products = MatMul(query, columns)
            scores = Mul(products, scale)
            weights = Softmax<axis = -1>(scores)
            y = MatMul(weights, value)
        }}""",
        scale=np.array(head_size**-0.5, dtype.numpy()),
    )
