"""The single-site cases: each as an ONNX model, as PyTorch code, and as work for the bare hardware."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import limits
import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, Array, dtype_name
from opfuse.models import sites

random = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    inputs: dict[str, Array]
    # Takes the inputs and then the model's float weights. None where PyTorch has no usable kernel.
    function: Callable[..., Any] | None
    # The thread count -> a job at the hardware's limit.
    limit: Callable[[int], limits.Job]

    def tensors(self) -> list[torch.Tensor]:
        weights = [onnx.numpy_helper.to_array(each).copy() for each in self.model.graph.initializer]
        arrays = [*self.inputs.values(), *(each for each in weights if each.dtype.kind == "f")]
        return [
            torch.from_numpy(each.view(np.int16)).view(torch.bfloat16)
            if each.dtype == BFLOAT16.numpy()
            else torch.from_numpy(each)
            for each in arrays
        ]


def normal(shape: tuple[int, ...], dtype: ir.DataType) -> Array:
    return random.standard_normal(shape, np.float32).astype(dtype.numpy(), copy=False)


def scale(shape: tuple[int, ...], operand: tuple[int, ...], dtype: ir.DataType) -> Case:
    x = normal(shape, dtype)
    return Case(
        sites.affine(shape, operand, dtype), {"x": x}, lambda x, s, b: x * s + b, partial(limits.copy, x)
    )


def _mean_loss(logits: Any, labels: Any) -> Any:
    return cross_entropy(logits.float(), labels)


def _loss_and_softmax(logits: Any, labels: Any) -> Any:
    return cross_entropy(logits, labels, reduction="none"), logits.softmax(-1)


def loss(rows: int, vocabulary: int, dtype: ir.DataType, form: str) -> Case:
    logits = normal((rows, vocabulary), dtype)
    inputs = {"logits": logits, "labels": random.integers(0, vocabulary, rows)}
    if form == "with softmax":
        model = sites.decomposed_loss(vocabulary, dtype, softmax=True)
        return Case(model, inputs, _loss_and_softmax, partial(limits.copy, logits))
    build = sites.decomposed_loss if form == "decomposed" else sites.cross_entropy
    return Case(build(vocabulary, dtype), inputs, _mean_loss, partial(limits.read, logits))


def head(rows: int, hidden: int, vocabulary: int, dtype: ir.DataType) -> Case:
    inputs = {"hidden": normal((rows, hidden), dtype), "labels": random.integers(0, vocabulary, rows)}
    model = sites.head_and_loss(hidden, vocabulary, dtype)
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0])
    # With few tokens, reading the weight takes longer than the arithmetic.
    limit = (
        partial(limits.read, weight)
        if rows < 8
        else partial(limits.multiply_add, 2 * rows * hidden * vocabulary)
    )
    # PyTorch's 16-bit product takes minutes on a processor without 16-bit arithmetic.
    return Case(model, inputs, (lambda x, t, w: _mean_loss(x @ w, t)) if dtype == FLOAT32 else None, limit)


def attention(batch: int, heads: int, length: int, size: int, dtype: ir.DataType = FLOAT32) -> Case:
    inputs = {name: normal((batch, heads, length, size), dtype) for name in ("query", "key", "value")}
    limit = partial(limits.multiply_add, 4 * batch * heads * length * length * size)
    return Case(
        sites.attention(size, dtype), inputs, lambda q, k, v, _: scaled_dot_product_attention(q, k, v), limit
    )


def _suffix(dtype: ir.DataType) -> str:
    return "" if dtype == FLOAT32 else f" {dtype_name(dtype)}"


def all_cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    for shape, operand, dtype in (
        ((32, 64, 112, 112), (64, 1, 1), FLOAT32),
        ((32, 64, 112, 112), (64, 1, 1), FLOAT16),
        ((8, 512, 768), (768,), FLOAT32),
        ((1, 128, 384), (384,), FLOAT32),
        ((8, 224, 224, 3), (3,), FLOAT32),
        ((64, 512, 7, 7), (512, 1, 1), FLOAT32),
        ((1, 16), (16,), FLOAT32),
    ):
        yield f"Scale {list(shape)}{_suffix(dtype)}", partial(scale, shape, operand, dtype)
    for rows, vocabulary, dtype, form in (
        (2048, 50257, FLOAT32, ""),
        (2048, 50257, FLOAT16, ""),
        (2048, 50257, BFLOAT16, ""),
        (2048, 50257, FLOAT32, "decomposed"),
        (2048, 50257, FLOAT32, "with softmax"),
        (512, 151936, FLOAT32, ""),
        (512, 151936, FLOAT32, "decomposed"),
        (1, 151936, FLOAT32, ""),
    ):
        yield (
            f"Loss {[rows, vocabulary]}{_suffix(dtype)} {form}".strip(),
            partial(loss, rows, vocabulary, dtype, form),
        )
    for sizes, dtype in (
        ((1024, 768, 50257), FLOAT32),
        ((1024, 768, 50257), FLOAT16),
        ((16, 768, 50257), FLOAT32),
        ((1, 768, 50257), FLOAT32),
        ((256, 4096, 32000), FLOAT32),
    ):
        yield f"Head {' x '.join(map(str, sizes))}{_suffix(dtype)}", partial(head, *sizes, dtype)
    for shape in ((1, 8, 4096, 64), (8, 12, 256, 32)):
        yield f"Attention {list(shape)}", partial(attention, *shape)
