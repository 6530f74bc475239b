"""Runs one kernel on arrays that the caller owns. Nothing is copied: ONNX Runtime only lends its threads."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnxruntime as ort

from opfuse.core.graph.facts import Array, Facts
from opfuse.core.operators.operator import DOMAIN, DOMAIN_VERSION, Operand, Operator
from opfuse.runtime import library
from opfuse.runtime.runner import quiet_options, translated

# Each operand's name and dtype, or None where it is absent.
_Side = tuple[tuple[str, int] | None, ...]


@functools.lru_cache(maxsize=64)
def _session(
    name: str, operands: tuple[_Side, _Side], attributes: tuple[tuple[str, Any], ...], threads: int, pid: int
) -> Any:
    """For any shapes. A forked child has none of its parent's threads, so `pid` gives it its own session."""
    sides = [
        [onnx.helper.make_tensor_value_info(*each, None) if each else onnx.ValueInfoProto() for each in side]
        for side in operands
    ]
    inputs, outputs = ([info.name for info in side] for side in sides)
    node = onnx.helper.make_node(name, inputs, outputs, domain=DOMAIN, **dict(attributes))
    inputs_given, outputs_given = ([info for info in side if info.name] for side in sides)
    graph = onnx.helper.make_graph([node], name, inputs_given, outputs_given)
    imports = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
    options = quiet_options(threads)
    options.register_custom_ops_library(library.library_path())
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _side(slots: Sequence[Operand], arrays: Sequence[Array | None]) -> _Side:
    return tuple(
        None if array is None else (slot.name, int(Facts.of_array(array).dtype or 0))
        for slot, array in zip(slots, arrays, strict=False)
    )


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
    operands = _side(operator.inputs, inputs), _side(operator.outputs, outputs)
    session = _session(operator.name, operands, tuple(attributes.items()), threads, os.getpid())
    binding = session.io_binding()
    for bind, side, arrays in zip(
        (binding.bind_input, binding.bind_output), operands, (inputs, outputs), strict=True
    ):
        for operand, array in zip(side, arrays, strict=True):
            if operand is not None and array is not None:
                bind(operand[0], "cpu", 0, operand[1], array.shape, array.ctypes.data)
    with translated(f"run {operator.name}"):
        session.run_with_iobinding(binding)
