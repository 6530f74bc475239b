"""Edits a model while its external tensors stay references, for ONNX Runtime to resolve.

A session's options may supply those tensors by name, by file name or by folder, and cannot be asked which.
"""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from opfuse.core import io
from opfuse.core.facts import MAX_TRACKED_ELEMENTS
from opfuse.core.io import atomic, protos
from opfuse.errors import OpfuseError
from opfuse.runtime import traits

FOLDER_SETTING = "session.model_external_initializers_file_folder_path"


def config_entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def _parsed(source: io.ModelSource) -> onnx.ModelProto | None:
    """A copy of the model, if it has external weights."""
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        if any(map(protos.is_external, source.graph.initializer)):
            proto.CopyFrom(source)
            return proto
    elif traits.holds(traits.has_external_data, source):
        with contextlib.suppress(DecodeError):  # `io.load` names the fault
            proto.ParseFromString(source if isinstance(source, bytes) else Path(source).read_bytes())
            return proto
    return None


def _read(tensor: onnx.TensorProto, folder: Path) -> bool:
    """Give a tensor its data beside its reference, if the data is on disk."""
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    try:
        tensor.raw_data = onnx.numpy_helper.to_array(copy, str(folder)).tobytes()
    except (OSError, ValueError, TypeError, onnx.checker.ValidationError):
        return False
    return len(tensor.raw_data) == math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)


class Referring:
    """A loaded model whose external tensors have a dtype and a shape, but data only if they are small."""

    def __init__(self, proto: onnx.ModelProto, path: Path | None, folder: Path, absent: list[str]) -> None:
        self._path = path
        # The data files that are not on disk.
        self.absent = absent
        self._inputs = [each.name for each in proto.graph.input]
        weights = {each.name for each in proto.graph.initializer}
        for tensor in filter(protos.is_external, protos.tensors(proto)):
            # Inference reads small tensors, which may hold shapes, unless a feed can override them.
            if math.prod(tensor.dims) <= MAX_TRACKED_ELEMENTS and not _read(tensor, folder):
                tensor.ClearField("raw_data")
                if tensor.name not in weights:
                    continue
                if tensor.name not in self._inputs:
                    info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                    proto.graph.input.append(info)
            tensor.ClearField("data_location")
        try:
            self.model = io.load(proto)
        except OpfuseError as error:
            raise OpfuseError(str(error).replace("the model", str(path or "the model"), 1)) from error

    @staticmethod
    def of(source: io.ModelSource, options: Any) -> "Referring | None":
        """None if there is nothing to refer to, or if ONNX Runtime could not follow the references."""
        proto = _parsed(source)
        if proto is None:
            return None
        path = None if isinstance(source, bytes | onnx.ModelProto) else Path(source)
        chosen = config_entry(options, FOLDER_SETTING)
        folder = Path(chosen) if chosen else path.parent if path else Path()
        external = filter(protos.is_external, protos.tensors(proto))
        locations = {protos.external_entries(each).get("location", "") for each in external}
        absent = [each for each in locations if not os.path.isfile(folder / each)]
        is_linked = any(os.path.islink(folder / each) for each in locations)
        is_read_only = path is not None and not os.access(folder, os.W_OK)
        if (is_linked or is_read_only) and not chosen and not absent:
            return None
        return Referring(proto, path, folder, absent)

    def _edited(self) -> bytes:
        proto = io.serialize(self.model).to_proto()
        inputs = [each for each in proto.graph.input if each.name in self._inputs]
        proto.graph.ClearField("input")
        proto.graph.input.extend(inputs)
        for tensor in protos.tensors(proto):
            if tensor.external_data:
                tensor.ClearField("raw_data")
                tensor.data_location = onnx.TensorProto.EXTERNAL
        return bytes(proto.SerializeToString())

    @contextlib.contextmanager
    def loadable(self) -> Iterator[str | bytes]:
        """The edited model, in its source's folder, where ONNX Runtime looks for the data."""
        if self._path is None:
            yield self._edited()
            return
        with contextlib.ExitStack() as stack:
            folder = self._path.parent
            if not os.access(folder, os.W_OK):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opfuse-")))
            path = atomic.scratch_beside(folder / "model")
            with path.open("xb") as file:
                stack.callback(path.unlink)
                file.write(self._edited())
            yield str(path)
