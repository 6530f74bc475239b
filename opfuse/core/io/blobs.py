"""Tensor data that stays in its file until somebody needs it."""

from __future__ import annotations

import abc
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from opfuse.core.graph.facts import Array
from opfuse.errors import OpfuseError

CHUNK_BYTES = 8 << 20
# Transposing this many rows at a time stays in the cache.
_BAND = 32
_serials = itertools.count()
_MAX_HELD = 256
_held: weakref.WeakSet[OpenFile] = weakref.WeakSet()


def _may_stay_open() -> int:
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(limit // 4, _MAX_HELD) if limit > 0 else _MAX_HELD


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class OpenFile:
    """A file as it was when it was first opened.

    It is held open, so that its contents outlive its being replaced or deleted. Once too many are held,
    one that is not `always_held` is opened anew for each read.
    """

    def __init__(self, path: Path, always_held: bool = False) -> None:
        self.path = path.absolute()
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.status = os.fstat(self._file.fileno())
        _held.add(self)
        if not always_held and len(_held) > _may_stay_open():
            self.release()

    def release(self) -> None:
        self._file.close()
        _held.discard(self)

    def fileno(self) -> int:
        return self._file.fileno()

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file, as it was."""
        return self.path.exists() and _version(self.path.stat()) == _version(self.status)

    def read(self, offset: int, length: int) -> bytes:
        if not self._file.closed:
            with self._lock:
                return self._read_from(self._file, offset, length)
        try:
            with self.path.open("rb", buffering=0) as file:
                return self._read_from(file, offset, length)
        except OSError as error:
            raise OpfuseError(f"{self.path} cannot be read any more: {error.strerror}") from error

    def _read_from(self, file: BinaryIO, offset: int, length: int) -> bytes:
        file.seek(offset)
        data = file.read(length)
        while len(data) < length and (more := file.read(length - len(data))):
            data += more
        if len(data) < length or _version(os.fstat(file.fileno())) != _version(self.status):
            raise OpfuseError(f"{self.path} was overwritten after it was opened; load the model again")
        return data


class Blob(abc.ABC):
    """Bytes that are fetched or worked out piece by piece."""

    length: int

    @abc.abstractmethod
    def read(self, offset: int, length: int) -> bytes: ...

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.length, CHUNK_BYTES):
            yield self.read(start, min(CHUNK_BYTES, self.length - start))


@dataclass(frozen=True)
class FileRange(Blob):
    file: OpenFile
    offset: int
    length: int

    def read(self, offset: int, length: int) -> bytes:
        return self.file.read(self.offset + offset, length)

    def is_same_place(self, other: FileRange) -> bool:
        return self.offset == other.offset and os.path.samestat(self.file.status, other.file.status)


class InMemory(Blob):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.length = len(data)

    def read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]


class Transposed(Blob):
    """A row-major matrix of `rows` by `columns`, read column by column."""

    def __init__(self, source: Blob, rows: int, columns: int) -> None:
        self._source, self._rows, self._columns = source, rows, columns
        self.length = source.length

    def read(self, offset: int, length: int) -> bytes:
        if not length:
            return b""
        item = self.length // (self._rows * self._columns)
        line = self._rows * item
        first, count = offset // line, (offset + length - 1) // line + 1 - offset // line
        block = np.empty((count, self._rows), f"u{item}")
        for start in range(0, self._rows, _BAND):
            band = range(start, min(start + _BAND, self._rows))
            data = b"".join(
                self._source.read((row * self._columns + first) * item, count * item) for row in band
            )
            block[:, band.start : band.stop] = np.frombuffer(data, block.dtype).reshape(len(band), count).T
        return block.reshape(-1).view(np.uint8)[offset - first * line :][:length].tobytes()


class Joined(Blob):
    """Row by row, one range of bytes from each source. Every source has `rows` rows of one length."""

    def __init__(self, parts: Sequence[tuple[Blob, range]], rows: int) -> None:
        self._parts, self._rows = parts, rows
        self._line = sum(len(span) for _, span in parts)
        self.length = rows * self._line

    def read(self, offset: int, length: int) -> bytes:
        pieces = []
        for row in range(offset // self._line, -(-(offset + length) // self._line)) if length else ():
            position = row * self._line
            for source, span in self._parts:
                if wanted := span[max(offset - position, 0) : max(offset + length - position, 0)]:
                    pieces.append(
                        source.read(row * (source.length // self._rows) + wanted.start, len(wanted))
                    )
                position += len(span)
        return b"".join(pieces)


class DeferredTensor(ir.ExternalTensor):
    """A tensor backed by a blob. It serialises as external data whose location is `key`."""

    __slots__ = ("blob", "key")

    def __init__(
        self, blob: Blob, dtype: ir.DataType, shape: ir.Shape, name: str = "", **details: Any
    ) -> None:
        self.blob = blob
        self.key = f"blob-{next(_serials)}"
        super().__init__(self.key, 0, blob.length, dtype, shape=shape, name=name, **details)

    def tobytes(self) -> bytes:
        return b"".join(self.blob.chunks())

    def numpy(self) -> Array:
        proto = onnx.TensorProto(data_type=self.dtype, dims=self.shape.numpy(), raw_data=self.tobytes())
        return onnx.numpy_helper.to_array(proto)


def blob_of(tensor: ir.TensorProtocol) -> Blob:
    return tensor.blob if isinstance(tensor, DeferredTensor) else InMemory(tensor.tobytes())
