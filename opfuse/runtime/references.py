"""Edits a model while its external tensors stay references, for ONNX Runtime to resolve.

A session's options may supply those tensors by name, by file name or by folder, and cannot be asked which.
"""

import contextlib
import copy
import math
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from opfuse.core import io
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import MAX_TRACKED_ELEMENTS
from opfuse.core.io import atomic, protos, validity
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


def _small_data(tensor: onnx.TensorProto, folder: Path) -> bytes | None:
    """None unless the data is on disk."""
    try:
        data = onnx.numpy_helper.to_array(copy.deepcopy(tensor), str(folder)).tobytes()
    except (OSError, ValueError, TypeError, onnx.checker.ValidationError):
        return None
    return data if len(data) == validity.byte_size(tensor) else None


class Referring:
    """A loaded model whose external tensors have a dtype and a shape, but data only if they are small."""

    def __init__(self, proto: onnx.ModelProto, path: Path | None, folder: Path, absent: list[str]) -> None:
        self._path = path
        # The data files that are not on disk.
        self.absent = absent
        self._inputs = [each.name for each in proto.graph.input]
        # The external tensors, by the doc string of what stands in for each.
        self._references: dict[str, onnx.TensorProto] = {}
        stand_ins = self._detach(proto, folder)
        try:
            self.model = io.load(proto)
        except OpfuseError as error:
            raise OpfuseError(str(error).replace("the model", str(path or "the model"), 1)) from error
        for root in graphs.roots(self.model):
            for graph in graphs.graphs_within(root):
                graphs.map_tensors(graph, lambda tensor: stand_ins.get(tensor.doc_string or "", tensor))

    def _detach(self, proto: onnx.ModelProto, folder: Path) -> dict[str, ir.TensorProtocol]:
        """Empty the external tensors, so that the model loads, and return what stands in for them."""
        stand_ins: dict[str, ir.TensorProtocol] = {}
        weights = {each.name for each in proto.graph.initializer}
        for tensor in filter(protos.is_external, protos.tensors(proto)):
            # Inference reads small tensors, which may hold shapes, unless a feed can override them.
            is_small = math.prod(tensor.dims) <= MAX_TRACKED_ELEMENTS
            data = _small_data(tensor, folder) if is_small else None
            if is_small and data is None:
                if tensor.name not in weights:
                    continue
                if tensor.name not in self._inputs:
                    info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                    proto.graph.input.append(info)
            key = secrets.token_hex()
            self._references[key] = copy.deepcopy(tensor)
            header: dict[str, Any] = {"name": tensor.name, "data_type": tensor.data_type, "doc_string": key}
            stand_in = onnx.TensorProto(dims=tensor.dims, raw_data=data, **header)
            stand_ins[key] = ir.serde.TensorProtoTensor(stand_in)
            tensor.CopyFrom(onnx.TensorProto(dims=[0], **header))
        return stand_ins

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
            if (reference := self._references.get(tensor.doc_string)) is not None:
                reference.name = tensor.name  # loading renames a weight that hides an outer value
                tensor.CopyFrom(reference)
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
