"""Single fused sites against stock ONNX Runtime on the original model."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from harness import memory, print_heading, print_row, race

import opfuse
from opfuse.core.facts import FLOAT16, FLOAT32, Array, dtype_name
from opfuse.models import sites

Case = tuple[onnx.ModelProto, dict[str, Array]]
random = np.random.default_rng(0)


def normal(shape: tuple[int, ...], dtype: ir.DataType) -> Array:
    return random.standard_normal(shape, np.float32).astype(dtype.numpy())


def scale(shape: tuple[int, ...], operand: tuple[int, ...], dtype: ir.DataType) -> Case:
    return sites.affine(shape, operand, dtype), {"x": normal(shape, dtype)}


def loss(rows: int, vocabulary: int, dtype: ir.DataType) -> Case:
    inputs = {"logits": normal((rows, vocabulary), dtype), "labels": random.integers(0, vocabulary, rows)}
    return sites.cross_entropy(vocabulary, dtype), inputs


def head(rows: int, hidden: int, vocabulary: int, dtype: ir.DataType) -> Case:
    inputs = {"hidden": normal((rows, hidden), dtype), "labels": random.integers(0, vocabulary, rows)}
    return sites.head_and_loss(hidden, vocabulary, dtype), inputs


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    for shape, operand, dtype in (
        ((32, 64, 112, 112), (64, 1, 1), FLOAT32),
        ((32, 64, 112, 112), (64, 1, 1), FLOAT16),
        ((8, 512, 768), (768,), FLOAT32),
        ((1, 128, 384), (384,), FLOAT32),
        ((8, 224, 224, 3), (3,), FLOAT32),
        ((1, 16), (16,), FLOAT32),
    ):
        yield f"Scale {list(shape)} {dtype_name(dtype)}", partial(scale, shape, operand, dtype)
    for rows, vocabulary, dtype in (
        (2048, 50257, FLOAT32),
        (2048, 50257, FLOAT16),
        (512, 151936, FLOAT32),
        (262144, 21, FLOAT32),
        (8, 10, FLOAT32),
    ):
        yield f"Loss {[rows, vocabulary]} {dtype_name(dtype)}", partial(loss, rows, vocabulary, dtype)
    for sizes, dtype in (
        ((1024, 768, 50257), FLOAT32),
        ((1024, 768, 50257), FLOAT16),
        ((16, 768, 50257), FLOAT32),
        ((4, 768, 50257), FLOAT32),
        ((1, 768, 50257), FLOAT32),
        ((512, 4096, 32000), FLOAT32),
    ):
        yield f"Head and loss {' x '.join(map(str, sizes))} {dtype_name(dtype)}", partial(head, *sizes, dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each case")
    parser.add_argument("--only", default="", help="only cases whose name contains this")
    arguments = parser.parse_args()
    print_heading(["Case", "ONNX Runtime, ms", "opfuse, ms", "Speed", "Peak memory, MiB"], arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        original, fused = Path(folder, "original.onnx"), Path(folder, "fused.onnx")
        for name, build in cases():
            if arguments.only in name:
                model, inputs = build()
                original.with_suffix(".data").unlink(missing_ok=True)
                onnx.save(model, original, save_as_external_data=True, location="original.data")
                opfuse.optimize(original, verify=False).save(fused)
                job = original, fused, inputs, arguments.threads
                print_row([name, *race(*job, arguments.seconds), memory(*job)])


if __name__ == "__main__":
    main()
