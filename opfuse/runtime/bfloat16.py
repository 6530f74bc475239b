"""bfloat16 inputs and outputs, which ONNX Runtime cannot exchange with NumPy by itself."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from opfuse.core.facts import BFLOAT16, Array

_TYPE = "tensor(bfloat16)"


def _to_ort(value: Any) -> Any:
    if isinstance(value, ort.OrtValue):
        return value
    array = np.asarray(value, order="C")
    if array.dtype == BFLOAT16.numpy():
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), int(BFLOAT16))
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_numpy(value: Any) -> Array:
    if value.data_type() != _TYPE:
        return np.array(value.numpy())
    array = np.empty(value.shape(), BFLOAT16.numpy())
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def run(
    session: Any, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
) -> list[Array]:
    inputs = {name: _to_ort(value) for name, value in input_feed.items()}
    return [_to_numpy(value) for value in session.run_with_ort_values(output_names, inputs, run_options)]
