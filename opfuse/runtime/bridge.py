"""The `python` back end: each operator's NumPy implementation as an ONNX Runtime custom op.

Inputs are read-only views of ONNX Runtime's buffers. custom_ops/_kernels/bridge.cpp is the other half.
"""

import ctypes
import functools
import json
import math
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.graph.facts import Array
from opfuse.core.operators.operator import DOMAIN_VERSION, OPERATORS, FusedNode, Operator
from opfuse.errors import OpfuseError
from opfuse.runtime import library


class _TensorView(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("shape", POINTER(c_int64)), ("rank", c_int32), ("dtype", c_int32))


class _OperandView(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("optional", c_int32))


_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, POINTER(_TensorView), c_size_t)
_lock = threading.Lock()
_defined: dict[str, list[object]] = {}
# By identity, since a plugin may take an operator's name while a session is open.
_records: dict[int, Operator] = {}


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
    bridge.opfuse_bridge_domain.restype = c_char_p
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
    key, attributes = json.loads(node)
    for index, result in enumerate(_records[key](*inputs, **attributes)):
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


def _defined_name(operator: Operator) -> str:
    """The bridge's op for this operator. A definition lasts as long as the process, so a changed one is new."""
    count = len(operator.inputs)
    optional = [slot.optional for slot in operator.inputs] + [True] * len(operator.outputs)
    signatures = {
        tuple(zip(dtypes, optional, strict=True)) for dtypes in operator.combinations(operator.types)
    }
    known = _defined.setdefault(operator.name, [])
    is_new = (count, signatures) not in known
    known += [(count, signatures)] * is_new
    version = known.index((count, signatures))
    name = f"{operator.name}.{version}" if version else operator.name
    for signature in sorted(signatures) if is_new else ():
        inputs, outputs = (
            (_OperandView * len(part))(*(_OperandView(*each) for each in part))
            for part in (signature[:count], signature[count:])
        )
        _bridge().opfuse_bridge_define(name.encode(), inputs, len(inputs), outputs, len(outputs), _callback)
    return name


def route_to_python(model: ir.Model, nodes: Sequence[FusedNode], options: Any) -> None:
    """Point these nodes at the bridge, which learns each one's operator and attributes from one string."""
    with _lock:
        # Defining them all at once keeps the domain the same for the next session.
        records = [*OPERATORS.values(), *(fused.operator for fused in nodes)]
        distinct = {id(each): each for each in records if not each.specialised}
        names = {key: _defined_name(operator) for key, operator in distinct.items()}
        # A domain of its own lets one SessionOptions serve both this back end and the native one.
        domain = _bridge().opfuse_bridge_domain().decode()
        options.register_custom_ops_library(library_path())
    model.opset_imports[domain] = DOMAIN_VERSION
    for fused in nodes:
        fused.node.domain, fused.node.op_type, fused.node.overload = domain, names[id(fused.operator)], ""
        fused.node.attributes.clear()
        _records[id(fused.operator)] = fused.operator
        fused.node.attributes.add(ir.AttrString("node", json.dumps([id(fused.operator), fused.attributes])))
