"""The `python` back end: each operator's NumPy implementation as an ONNX Runtime custom op.

Inputs are read-only views of ONNX Runtime's buffers. custom_ops/kernels/bridge.cpp is the other half.
"""

import ctypes
import functools
import itertools
import json
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.facts import Array
from opfuse.core.operator import DOMAIN_VERSION, OPERATORS, FusedNode, Operand, Operator
from opfuse.errors import OpfuseError
from opfuse.runtime import library

# A domain of its own lets one SessionOptions serve both this back end and the native one.
DOMAIN = "ai.opfuse.python"


class _TensorView(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("shape", POINTER(c_int64)), ("rank", c_int32), ("dtype", c_int32))


class _OperandView(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("optional", c_int32))


_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, POINTER(_TensorView), c_size_t)
_lock = threading.Lock()
_defined: set[str] = set()


def library_path() -> str:
    path = library.find("bridge")
    if path is None:
        raise OpfuseError(f"the python back end needs opfuse's compiled bridge; {library.REINSTALL_HINT}")
    return str(path)


@functools.cache
def _bridge() -> ctypes.CDLL:
    bridge = ctypes.CDLL(library_path())
    operands: list[Any] = [POINTER(_OperandView), c_size_t]
    bridge.opfuse_bridge_define.argtypes = [c_char_p, *operands, *operands, _Callback]
    bridge.opfuse_bridge_output.argtypes = [c_void_p, c_size_t, POINTER(c_int64), c_size_t, POINTER(c_void_p)]
    bridge.opfuse_bridge_finish.argtypes = [c_void_p, c_char_p]
    return bridge


def _view(address: int | None, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if not size or not address:
        return np.empty(shape, dtype)
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


def _input(tensor: _TensorView) -> Array | None:
    if tensor.rank < 0:
        return None
    array = _view(tensor.data, tensor.shape[: tensor.rank], ir.DataType(tensor.dtype).numpy())
    array.flags.writeable = False
    return array


def _run(call: int, node: bytes, inputs: list[Array | None]) -> None:
    name, attributes = json.loads(node)
    for index, result in enumerate(OPERATORS[name](*inputs, **attributes)):
        shape, address = (c_int64 * result.ndim)(*result.shape), c_void_p()
        status = _bridge().opfuse_bridge_output(call, index, shape, result.ndim, ctypes.byref(address))
        if status < 0:
            raise MemoryError(f"ONNX Runtime could not provide output {index} with shape {result.shape}")
        if status:
            _view(address.value, result.shape, result.dtype)[...] = result


def _answer(call: int, node: bytes, inputs: Any, count: int) -> None:
    message = ""
    try:
        _run(call, node, [_input(inputs[index]) for index in range(count)])
    except BaseException as error:  # nothing may unwind into C++
        message = str(error) if isinstance(error, OpfuseError) else f"{type(error).__name__}: {error}"
    _bridge().opfuse_bridge_finish(call, message.encode(errors="replace"))


_callback = _Callback(_answer)


def _operand_views(slots: Sequence[Operand], types: Mapping[str, ir.DataType]) -> tuple[Any, int]:
    views = [_OperandView(types[s.dtype] if isinstance(s.dtype, str) else s.dtype, s.optional) for s in slots]
    return (_OperandView * len(views))(*views), len(views)


def _define(operator: Operator) -> None:
    for choice in itertools.product(*operator.types.values()):
        types = dict(zip(operator.types, choice, strict=True))
        operands = *_operand_views(operator.inputs, types), *_operand_views(operator.outputs, types)
        _bridge().opfuse_bridge_define(operator.name.encode(), *operands, _callback)


def route_to_python(model: ir.Model, nodes: Iterable[FusedNode]) -> None:
    """Point these nodes at the bridge, which learns each one's operator and attributes from one string."""
    with _lock:
        for name in sorted(OPERATORS.keys() - _defined):
            _define(OPERATORS[name])
            _defined.add(name)
    model.opset_imports[DOMAIN] = DOMAIN_VERSION
    for fused in nodes:
        fused.node.domain, fused.node.overload = DOMAIN, ""
        fused.node.attributes.clear()
        fused.node.attributes.add(ir.AttrString("node", json.dumps([fused.operator.name, fused.attributes])))
