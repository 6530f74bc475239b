"""From a file, bytes or a ModelProto to a sorted onnx-ir model whose weights are still on disk."""

import contextlib
import functools
import hashlib
import logging
import mmap
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from opfuse.core import wire
from opfuse.core.graph import collector, graphs, limits
from opfuse.core.graph.names import Names
from opfuse.core.io import formats, protos, reads, stash, validity
from opfuse.core.io.blobs import DeferredTensor, FileRange, OpenFile
from opfuse.core.operators.operator import DOMAIN, DOMAIN_VERSION
from opfuse.errors import OpfuseError

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

DEFER_BYTES = wire.LARGE_BYTES
# Keys of model.meta: the files that the model was read from.
MODEL_FILE = "opfuse.model_file"
DATA_FILES = "opfuse.data_files"
# Also a key of model.meta: the input list of a model older than IR version 4, weights included.
IMPLIED_INPUTS = "opfuse.implied_inputs"

# While loading, the location of a tensor that stays on disk. Its offset is then an index into a list
# of ranges. The name is random, so that no file can pose as one.
_DEFERRED = secrets.token_hex()


@collector.paused()
def load(source: ModelSource) -> ir.Model:
    """Raises OpfuseError, naming the file, for anything that is not a usable model."""
    with naming(source):
        path = _path_of(source)
        file = None if path is None else _open(path, always_held=True)
        proto = _parse(source, file)
        validity.check(proto)
        ranges = _locate_own_data(proto, file) if file else []
        if file is not None and not ranges:
            file.release()
        data_files = _locate_external_data(proto, path.parent if path else Path(), ranges)
        model = deserialize(proto, ranges)
    model.meta[MODEL_FILE] = file
    model.meta[DATA_FILES] = data_files
    return model


def parse(source: ModelSource) -> onnx.ModelProto:
    """A checked copy of the model. No data file is opened, and large weights stay at `wire.OWN_FILE`."""
    path = _path_of(source)
    proto = _parse(source, None if path is None else _open(path, always_held=True))
    validity.check(proto)
    return proto


@contextlib.contextmanager
def naming(source: ModelSource) -> Iterator[None]:
    """Put the source's name before any OpfuseError of the block."""
    path = _path_of(source)
    try:
        yield
    except OpfuseError as error:
        raise OpfuseError(f"{path or 'the model'}: {error}") from error.__cause__


def _path_of(source: ModelSource) -> Path | None:
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise OpfuseError(f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    return None if isinstance(source, bytes | onnx.ModelProto) else Path(source)


def files_of(model: ir.Model) -> list[Path]:
    """The files that the model was read from."""
    return [file.path for file in (model.meta.get(MODEL_FILE), *model.meta.get(DATA_FILES, ())) if file]


def _open(path: Path, always_held: bool = False) -> OpenFile:
    reads.note(path)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise OpfuseError("not a regular file")
        return OpenFile(path, always_held)
    except (OSError, ValueError) as error:
        raise OpfuseError(f"cannot be read: {getattr(error, 'strerror', error)}") from error


def _head(file: OpenFile | None) -> bytes:
    return file.read(0, min(formats.HEAD_BYTES, file.status.st_size)) if file else b""


def is_text(source: ModelSource) -> bool:
    """Whether the source is in a text format, which runtimes cannot load."""
    if isinstance(source, bytes | onnx.ModelProto):
        return isinstance(source, bytes) and formats.is_text(source[: formats.HEAD_BYTES])
    return formats.is_text(_head(_open(Path(source))))


def _parse(source: ModelSource, file: OpenFile | None) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    head = source[: formats.HEAD_BYTES] if isinstance(source, bytes) else _head(file)
    formats.refuse_mistakes(head)
    try:
        if isinstance(source, onnx.ModelProto):
            limits.check(source)  # copying recurses too
            proto.CopyFrom(source)
        elif formats.is_text(head):
            proto = formats.parse_text(source if isinstance(source, bytes) else Path(source).read_bytes())
        elif isinstance(source, bytes):
            proto.ParseFromString(source)
        elif file is not None and file.status.st_size:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                proto.ParseFromString(wire.without_weights(mapped))
    except (DecodeError, wire.WireError) as error:
        if "depth" in str(error).lower():
            raise OpfuseError(limits.TOO_DEEP) from error
        raise OpfuseError("not an ONNX model, or cut short; export or download it again") from error
    if not proto.HasField("graph"):
        raise OpfuseError("empty, or not an ONNX model: it holds no graph")
    if not proto.opset_import and proto.ir_version >= 3:
        raise OpfuseError("cut short or not valid: it names no opset; export or download it again")
    limits.check(proto)
    return proto


def _locate_own_data(proto: onnx.ModelProto, file: OpenFile) -> list[FileRange]:
    ranges: list[FileRange] = []
    for tensor in filter(protos.is_external, protos.tensors(proto)):
        entries = protos.external_entries(tensor)
        if entries.get("location") == wire.OWN_FILE:
            ranges.append(FileRange(file, int(entries["offset"]), int(entries["length"])))
            protos.point_at(tensor, _DEFERRED, len(ranges) - 1, ranges[-1].length)
    return ranges


def _sha1(blob: FileRange) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for chunk in blob.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def _locate_external_data(proto: onnx.ModelProto, folder: Path, ranges: list[FileRange]) -> list[OpenFile]:
    files: dict[str, OpenFile] = {}
    sha1 = functools.cache(_sha1)

    def locate(tensor: onnx.TensorProto) -> FileRange:
        entries = protos.external_entries(tensor)
        location = entries.get("location", "")
        what = f"the external data '{location}' of tensor '{tensor.name}'"
        if protos.leads_outside(location):
            raise OpfuseError(f"{what} lies outside the model's folder")
        try:
            if location not in files:
                files[location] = _open(folder / location)
            size = validity.byte_size(tensor)
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        except (OpfuseError, TypeError, ValueError) as error:
            raise OpfuseError(f"{what}: {error}; keep the data file beside the model") from error
        if offset < 0 or length != size or offset + length > files[location].status.st_size:
            raise OpfuseError(f"{what} is too short or does not fit the tensor's shape; copy it again")
        own = FileRange(file := files[location], offset, length)
        # ONNX defines the checksum over the whole file, but some writers take the tensor's own bytes.
        checksum = entries.get("checksum", "").lower()
        is_sha1 = len(checksum) == 40
        if is_sha1 and checksum != sha1(FileRange(file, 0, file.status.st_size)) and checksum != sha1(own):
            raise OpfuseError(f"{what} does not match its checksum; copy it again")
        return own

    for tensor in filter(protos.is_external, protos.other_tensors(proto)):
        protos.make_inline(tensor, b"".join(locate(tensor).chunks()))
    for tensor in filter(protos.is_external, protos.tensors(proto)):
        if protos.external_entries(tensor).get("location") != _DEFERRED:
            ranges.append(locate(tensor))
            protos.point_at(tensor, _DEFERRED, len(ranges) - 1, ranges[-1].length)
    return list(files.values())


def deserialize(proto: onnx.ModelProto, ranges: Sequence[FileRange] = ()) -> ir.Model:
    """Uses up a checked proto. An external tensor that was not located stays a reference."""
    for entry in proto.opset_import:
        if entry.domain == "ai.onnx":
            entry.domain = ""
        if entry.domain == DOMAIN and entry.version > DOMAIN_VERSION:
            if any(node.domain == DOMAIN for node in protos.nodes(proto)):
                raise OpfuseError(
                    f"uses {DOMAIN} version {entry.version}, from a newer opfuse; upgrade opfuse"
                )
            entry.version = DOMAIN_VERSION  # ONNX Runtime saves every domain that it has seen as version 1000
    declared = {info.name for graph in protos.graphs(proto) for info in graph.value_info}
    stash.hide(proto)
    # onnx-ir logs the faults that are refused below. With a handler, Python does not print them unasked.
    log, silence = logging.getLogger("onnx_ir"), logging.NullHandler()
    log.addHandler(silence)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise OpfuseError(f"not a valid ONNX model: {str(cause)[:300]}") from error
    finally:
        log.removeHandler(silence)

    def deferred(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor) or tensor.location != _DEFERRED:
            return tensor
        details = {"doc_string": tensor.doc_string, "metadata_props": tensor.metadata_props}
        return DeferredTensor(
            ranges[tensor.offset or 0], tensor.dtype, tensor.shape, tensor.name or "", **details
        )

    for root in graphs.roots(model):
        for graph in graphs.graphs_within(root):
            graphs.map_tensors(graph, deferred)
            for value in graph.initializers.values():
                if not value.is_graph_input() and not value.is_graph_output() and value.name not in declared:
                    value.type = value.shape = None  # or every weight would gain a value_info
        _require_defined(root)
        graphs.sort(root)
    _rename_shadowing(model.graph, set(), Names(model))
    if model.ir_version < 4:
        _drop_implied_inputs(model)
    return model


def _require_defined(root: ir.Graph) -> None:
    def is_defined(value: ir.Value) -> bool:
        return value.producer() is not None or value.is_graph_input() or value.is_initializer()

    for graph in graphs.graphs_within(root):
        for node in graph:
            for value in node.inputs:
                if value is not None and not is_defined(value):
                    raise OpfuseError(f"{graphs.describe(node)} reads '{value.name}', which nothing defines")
    for value in root.outputs:
        if not is_defined(value):
            raise OpfuseError(f"nothing computes the output '{value.name}'")


def _rename_shadowing(graph: ir.Graph, outer: set[str | None], names: Names) -> None:
    """A rewrite may hand a subgraph any outer value, so no inner name may hide one."""
    own = set()
    for value in list(graphs.defined_values(graph)):
        if value.name in outer:
            value.name = names.fresh(value.name or "")
        own.add(value.name)
    outer |= own
    for node in graph:
        for inner in graphs.subgraphs(node):
            _rename_shadowing(inner, outer, names)
    outer -= own


def _drop_implied_inputs(model: ir.Model) -> None:
    """Before IR version 4 every weight is listed as an input without being one."""
    model.meta[IMPLIED_INPUTS] = [ir.serde.serialize_value(value) for value in model.graph.inputs]
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
        value.type = value.shape = None
