"""ONNX's protobuf classes, without the second that importing the onnx package takes."""

import importlib.machinery
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["FunctionProto", "GraphProto", "ModelProto", "NodeProto", "TensorProto"]


def _generated_module() -> ModuleType:
    """Protobuf keeps one class for each message, so these are the ones that onnx has, or will have."""
    package = importlib.util.find_spec("onnx")
    assert package is not None
    spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto
else:
    _module = _generated_module()
    FunctionProto, GraphProto, ModelProto = _module.FunctionProto, _module.GraphProto, _module.ModelProto
    NodeProto, TensorProto = _module.NodeProto, _module.TensorProto
