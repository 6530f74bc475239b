"""From an onnx-ir model to files, streaming the weights that were never read."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from opfuse.core import signals, wire
from opfuse.core.graph import graphs
from opfuse.core.io import atomic, formats, protos, reads, stash
from opfuse.core.io.blobs import Blob, DeferredTensor, FileRange, OpenFile
from opfuse.core.io.loading import DATA_FILES, IMPLIED_INPUTS, MODEL_FILE
from opfuse.errors import OpfuseError

# Protobuf cannot parse a message of 2 GiB.
MAX_INLINE_BYTES = 2**31 - 2**24
# Shape inference in other tools cannot read external data, so small tensors stay in the model.
MIN_EXTERNAL_BYTES = 1024
# ONNX asks for offsets on a page boundary, so that a runtime can map each weight.
PAGE_BYTES = 4096


def serialize(model: ir.Model) -> Serialized:
    blobs: dict[str, Blob] = {}

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, DeferredTensor):
            blobs[tensor.key] = tensor.blob
        return tensor

    for root in graphs.roots(model):
        for graph in graphs.graphs_within(root):
            graphs.map_tensors(graph, note)
    proto = ir.serde.serialize_model(model)
    if model.ir_version < 4:
        proto.graph.ClearField("input")
        proto.graph.input.extend(model.meta[IMPLIED_INPUTS])
    stash.restore(proto)
    return Serialized(proto, blobs, model.meta.get(MODEL_FILE), model.meta.get(DATA_FILES, ()))


def _places(blobs: Iterable[Blob], scratch: Path) -> dict[Blob, tuple[Path, int]]:
    """The file and offset of each blob. One that a runtime could not find is written to `scratch`."""
    places: dict[Blob, tuple[Path, int]] = {}
    with scratch.open("wb") as spilled:
        for blob in dict.fromkeys(blobs):
            if isinstance(blob, FileRange) and blob.file.is_in_place():
                file = blob.file.path.resolve()
                if file.anchor == scratch.anchor and protos.is_utf8(str(file)):
                    places[blob] = file, blob.offset
                    continue
            spilled.write(bytes(-spilled.tell() % PAGE_BYTES))
            places[blob] = scratch, spilled.tell()
            spilled.writelines(blob.chunks())
    return places


@dataclass(frozen=True)
class Serialized:
    """A ModelProto in which each external tensor's location is a key of `blobs`."""

    skeleton: onnx.ModelProto
    blobs: Mapping[str, Blob]
    # Where the model came from. Saving must not take its data away from it.
    model_file: OpenFile | None = None
    data_files: Sequence[OpenFile] = ()

    def with_proto(self, proto: onnx.ModelProto) -> Serialized:
        """Another model, which holds its own weights, from the same source."""
        return Serialized(proto, {}, self.model_file, self.data_files)

    def _copy(self) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.skeleton)
        return proto

    def _blob(self, tensor: onnx.TensorProto) -> Blob | None:
        return self.blobs.get(protos.external_entries(tensor).get("location", ""))

    def to_proto(self) -> onnx.ModelProto:
        """The model with all its weights in memory."""
        proto = self._copy()
        for tensor in protos.tensors(proto):
            if (blob := self._blob(tensor)) is not None:
                protos.make_inline(tensor, b"".join(blob.chunks()))
        return proto

    def external_blobs(self) -> list[Blob]:
        """The blobs that `to_bytes` asks a place for."""
        blobs = map(self._blob, protos.tensors(self.skeleton))
        return [blob for blob in blobs if blob is not None and blob.length >= MIN_EXTERNAL_BYTES]

    def to_bytes(self, place: Callable[[Blob], tuple[str, int]]) -> bytes:
        """The model, with each blob at the file name and offset that `place` gives it."""
        proto = self._copy()
        for tensor in protos.tensors(proto):
            if (blob := self._blob(tensor)) is not None and blob.length < MIN_EXTERNAL_BYTES:
                protos.make_inline(tensor, b"".join(blob.chunks()))
            elif blob is not None:
                protos.point_at(tensor, *place(blob), blob.length)
        return proto.SerializeToString()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[tuple[str | bytes, str]]:
        """The model for a runtime to load, and the folder that its weights' locations are relative to.

        A weight that lies in a file stays there. Only those that a rewrite works out go to a temporary one.
        """
        is_too_large = self.size() - sum(blob.length for blob in self.blobs.values()) > MAX_INLINE_BYTES
        if not self.blobs and not is_too_large:
            yield self.skeleton.SerializeToString(), ""
            return
        with signals.cleaning_up(), tempfile.TemporaryDirectory(prefix="opfuse-") as temporary:
            scratch = Path(temporary).resolve() / "model"
            if is_too_large:
                self.save(scratch)
                yield str(scratch), ""
                return
            places = _places(self.external_blobs(), scratch)
            folder = os.path.commonpath({file.parent for file, _ in places.values()} or {scratch.parent})

            def place(blob: Blob) -> tuple[str, int]:
                file, offset = places[blob]
                return file.relative_to(folder).as_posix(), offset

            yield self.to_bytes(place), folder

    def save(self, destination: str | os.PathLike[str]) -> None:
        """Write the model. It gets a data file beside it if its source had one, or if it must."""
        path = Path(destination)
        sources = [file.path for file in self.data_files]
        if reads.identities([path]) & reads.identities(sources):
            raise OpfuseError(f"cannot write {path}: it holds the input model's weights")
        outputs = atomic.Outputs(replaceable=[self.model_file.path] if self.model_file else [])
        with outputs.landing(path):
            self.write(outputs, path)

    def write(self, outputs: atomic.Outputs, path: Path) -> None:
        """As `save`, among other files."""
        outputs.check(path)
        chunks: Iterable[bytes]
        if text_format := formats.text_format_for(path):
            if self.size() > MAX_INLINE_BYTES:
                raise OpfuseError(
                    f"cannot write {path}: the model is too large for a text format; name it .onnx"
                )
            chunks = [formats.to_text(self.to_proto(), text_format)]
        elif not self.data_files and self.size() <= MAX_INLINE_BYTES:
            chunks = self._inline_chunks()
        else:
            chunks = [self._write_data(outputs, path).SerializeToString()]
        with outputs.open(path) as file:
            file.writelines(chunks)

    def _write_data(self, outputs: atomic.Outputs, path: Path) -> onnx.ModelProto:
        """Write the data file of the model at `path`, and return the model that names it."""
        if not protos.is_utf8(path.name):
            raise OpfuseError(f"cannot write {path}: ONNX needs a name in UTF-8 for the data file")
        proto = self._copy()
        places = []
        with outputs.open_data(path.with_name(f"{path.name}.data"), path) as data:
            for tensor in protos.tensors(proto):
                blob = self._blob(tensor)
                length = len(tensor.raw_data) if blob is None else blob.length
                if length >= MIN_EXTERNAL_BYTES:
                    data.file.write(bytes(-data.file.tell() % PAGE_BYTES))
                    places.append((tensor, data.file.tell(), length))
                    data.file.writelines([tensor.raw_data] if blob is None else blob.chunks())
                elif blob is not None:
                    protos.make_inline(tensor, b"".join(blob.chunks()))
        for tensor, offset, length in places:
            protos.point_at(tensor, data.path.name, offset, length)
        return proto

    def size(self) -> int:
        # ByteSize fails on a whole message of 2 GiB.
        raw = sum(len(tensor.raw_data) for tensor in protos.tensors(self.skeleton))
        inline = raw if raw > MAX_INLINE_BYTES else self.skeleton.ByteSize()
        return inline + sum(blob.length for blob in self.blobs.values())

    def _inline_chunks(self) -> Iterator[bytes]:
        """The model's bytes. The main graph's initializers go last, each followed by its blob."""
        proto = self._copy()
        weights = []
        for tensor in proto.graph.initializer:
            blob = self._blob(tensor)
            if blob is not None:
                protos.make_inline(tensor, None)
            head = tensor.SerializeToString() + (wire.header(wire.RAW_DATA, blob.length) if blob else b"")
            weights.append(
                (wire.header(wire.INITIALIZER, len(head) + (blob.length if blob else 0)) + head, blob)
            )
        proto.graph.ClearField("initializer")
        for tensor in protos.tensors(proto):
            if (blob := self._blob(tensor)) is not None:
                protos.make_inline(tensor, b"".join(blob.chunks()))
        graph = proto.graph.SerializeToString()
        proto.ClearField("graph")
        yield proto.SerializeToString()
        yield wire.header(
            wire.GRAPH, len(graph) + sum(len(head) + (b.length if b else 0) for head, b in weights)
        )
        yield graph
        for head, blob in weights:
            yield head
            yield from blob.chunks() if blob else ()
