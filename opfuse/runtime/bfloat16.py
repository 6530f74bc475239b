"""bfloat16 inputs and outputs, which ONNX Runtime cannot exchange with NumPy by itself.

A bfloat16 output comes only from `run_with_ort_values`, where every other value is an OrtValue too. Python can
neither make one of strings or of a sequence, nor read one of a sequence, so tiny models do that.
"""

import ctypes
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from opfuse.core.graph.facts import BFLOAT16, Array
from opfuse.errors import BadInputsError

_TYPE = "tensor(bfloat16)"


def _present(kind: str) -> str:
    """The type of an optional's value. Types are spelled as ONNX Runtime does: `seq(tensor(float))`."""
    return kind[len("optional(") : -1] if kind.startswith("optional(") else kind


def _element_type(kind: str) -> int:
    return int(onnx.TensorProto.DataType.Value(kind.rstrip(")").rpartition("(")[2].upper()))


def _tiny_session(graph: str, kind: str, tensors: Sequence[onnx.TensorProto] = ()) -> Any:
    """`graph` is in ONNX's syntax, with TYPE for the type `kind`."""
    text = graph.replace("TYPE", re.sub(r"tensor\((\w+)\)", r"\1[]", kind))
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 16]> tiny {text}')
    model.graph.initializer.extend(tensors)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


@functools.cache
def _reader(kind: str) -> Any:
    return _tiny_session("(TYPE value) => (TYPE value) {}", kind)


def _array(value: Any, kind: str) -> Array:
    """Lists take the input's dtype. Arrays keep theirs, for ONNX Runtime to refuse a wrong one."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(_element_type(kind))
    is_kept = hasattr(value, "dtype") and dtype.kind != "O"
    return np.asarray(value, None if is_kept else dtype, order="C")


def _made_by_model(arrays: Sequence[Array], kind: str) -> Any:
    tensors = [onnx.numpy_helper.from_array(array, f"part{index}") for index, array in enumerate(arrays)]
    operator = "SequenceConstruct" if kind.startswith("seq(") else "Identity"
    if not tensors:
        operator = f"SequenceEmpty<dtype = {_element_type(kind)}>"
    graph = f"() => (TYPE value) {{ value = {operator}({', '.join(each.name for each in tensors)}) }}"
    return _tiny_session(graph, kind, tensors).run_with_ort_values(None, {})[0]


def _to_ort(name: str, value: Any, kind: str) -> Any:
    if isinstance(value, ort.OrtValue):
        return value
    if "map(" in kind:
        raise BadInputsError(
            f"the input '{name}' is a map, which cannot be fed in a run with a bfloat16 output"
        )
    if kind.startswith("seq("):
        return _made_by_model([_array(each, kind) for each in value], kind)
    array = _array(value, kind)
    if kind == "tensor(string)":
        return _made_by_model([array], kind)
    if array.dtype == BFLOAT16.numpy():
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), int(BFLOAT16))
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_python(value: Any, kind: str) -> Any:
    if not value.has_value():
        return None
    if not value.is_tensor():
        return _reader(kind).run(None, {"value": value})[0]
    if kind != _TYPE:
        return np.array(value.numpy())
    array = np.empty(value.shape(), BFLOAT16.numpy())
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def run(
    session: Any, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
) -> list[Any]:
    declared = (*session.get_inputs(), *session.get_overridable_initializers())
    inputs = {each.name: _present(each.type) for each in declared}
    outputs = {each.name: _present(each.type) for each in session.get_outputs()}
    names = output_names or list(outputs)
    # With a name that the model lacks, `run` gives ONNX Runtime's own error.
    gives_bfloat16 = _TYPE in map(outputs.get, names) and input_feed.keys() <= inputs.keys()
    feed = {
        name: _to_ort(name, value, inputs[name]) if gives_bfloat16 or inputs.get(name) == _TYPE else value
        for name, value in input_feed.items()
        if value is not None
    }
    if not gives_bfloat16:
        return list(ort.InferenceSession.run(session, names, feed, run_options))
    results = session.run_with_ort_values(names, feed, run_options)
    return [_to_python(value, outputs[name]) for name, value in zip(names, results, strict=True)]
