"""Runs one kernel on arrays that the caller owns. Nothing is copied: ONNX Runtime only lends its threads."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnxruntime as ort

from opfuse.core.facts import Array, Facts
from opfuse.core.operator import DOMAIN, DOMAIN_VERSION, OPERATORS, Operator
from opfuse.runtime import library
from opfuse.runtime.runner import quiet_options, translated

_Dtypes = tuple[int | None, ...]


@functools.lru_cache(maxsize=64)
def _session(
    name: str, dtypes: _Dtypes, attributes: tuple[tuple[str, Any], ...], threads: int, pid: int
) -> Any:
    """For any shapes. A forked child has none of its parent's threads, so `pid` gives it its own session."""
    operator = OPERATORS[name]
    infos = [
        onnx.helper.make_tensor_value_info(slot.name, dtype, None) if dtype else onnx.ValueInfoProto()
        for slot, dtype in zip(operator.operands, dtypes, strict=False)
    ]
    sides = infos[: len(operator.inputs)], infos[len(operator.inputs) :]
    inputs, outputs = ([info.name for info in side] for side in sides)
    node = onnx.helper.make_node(name, inputs, outputs, domain=DOMAIN, **dict(attributes))
    inputs_given, outputs_given = ([info for info in side if info.name] for side in sides)
    graph = onnx.helper.make_graph([node], name, inputs_given, outputs_given)
    imports = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
    options = quiet_options(threads)
    options.register_custom_ops_library(library.library_path())
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run_into(
    operator: Operator,
    inputs: Sequence[Array | None],
    outputs: Sequence[Array | None],
    attributes: Mapping[str, Any],
    threads: int,
) -> None:
    """Every array must be contiguous, and the call already checked. An output of None is not wanted."""
    if library.find("kernels") is None:
        for output, result in zip(outputs, operator(*inputs, **attributes), strict=False):
            if output is not None:
                output[...] = result
        return
    arrays = [*operator.padded(inputs), *outputs]
    dtypes = tuple(None if each is None else int(Facts.of_array(each).dtype or 0) for each in arrays)
    session = _session(operator.name, dtypes, tuple(attributes.items()), threads, os.getpid())
    binding = session.io_binding()
    for index, (slot, array, dtype) in enumerate(zip(operator.operands, arrays, dtypes, strict=False)):
        if array is not None:
            bind = binding.bind_input if index < len(operator.inputs) else binding.bind_output
            bind(slot.name, "cpu", 0, dtype, array.shape, array.ctypes.data)
    with translated(f"run {operator.name}"):
        session.run_with_iobinding(binding)
