"""Just enough of protobuf's wire format to step over a model's weights, and to splice them back in."""

import mmap
import secrets
from collections.abc import Iterator
from typing import NamedTuple

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # in ModelProto, GraphProto and TensorProto
_EXTERNAL_DATA, _IS_EXTERNAL = 13, b"\x70\x01"  # in TensorProto
# The ways from a model to its tensors: for each kind of message, what its fields hold, by their numbers.
_PARTS = {
    "model": {GRAPH: "graph"},
    "graph": {1: "node", INITIALIZER: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}

# Smaller weights are parsed with the graph.
LARGE_BYTES = 64 << 10
# The location of a weight that was left in the model's own file. It is random, so that no file can pose as it.
OWN_FILE = secrets.token_hex()

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

Buffer = bytes | mmap.mmap


class WireError(Exception):
    """The bytes are not a message that this reader can walk."""


class Field(NamedTuple):
    number: int  # 0 unless the field is length-delimited
    start: int
    payload: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.payload


def _varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    if position < end and data[position] < 0x80:  # as nearly all tags and lengths are
        return data[position], position + 1
    value = 0
    for shift, index in enumerate(range(position, min(position + 10, end))):
        value |= (data[index] & 0x7F) << 7 * shift
        if data[index] < 0x80:
            return value, index + 1
    raise WireError


def _fields(data: Buffer, position: int, end: int) -> Iterator[Field]:
    while position < end:
        start = position
        tag, payload = _varint(data, position, end)
        kind = tag & 7
        if kind == _DELIMITED:
            length, payload = _varint(data, payload, end)
            position = payload + length
        elif kind == _VARINT:
            position = _varint(data, payload, end)[1]
        elif kind in (_FIXED64, _FIXED32):
            position = payload + (8 if kind == _FIXED64 else 4)
        else:
            raise WireError
        if position > end:
            raise WireError
        yield Field(tag >> 3 if kind == _DELIMITED else 0, start, payload, position)


def header(number: int, length: int) -> bytes:
    """The tag and length that open a length-delimited field."""
    encoded = bytearray()
    for value in number << 3 | _DELIMITED, length:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def _delimited(number: int, payload: bytes) -> bytes:
    return header(number, len(payload)) + payload


def without_graph(data: Buffer) -> bytes:
    """A model's opsets, metadata and functions."""
    return b"".join(data[f.start : f.end] for f in _fields(data, 0, len(data)) if f.number != GRAPH)


def without_weights(data: Buffer, threshold: int = LARGE_BYTES) -> bytes:
    """A model in which each large tensor is external data at OWN_FILE, with its offset in `data`."""

    def tensor(start: int, end: int) -> bytes:
        stores = [field for field in _fields(data, start, end) if field.number in (RAW_DATA, _EXTERNAL_DATA)]
        if [field.number for field in stores] != [RAW_DATA] or stores[0].length < threshold:
            return data[start:end]
        [raw] = stores
        pieces = [data[start : raw.start], data[raw.end : end], _IS_EXTERNAL]
        for key, value in ("location", OWN_FILE), ("offset", raw.payload), ("length", raw.length):
            entry = _delimited(1, key.encode()) + _delimited(2, str(value).encode())
            pieces.append(_delimited(_EXTERNAL_DATA, entry))
        return b"".join(pieces)

    def message(kind: str, start: int, end: int) -> bytes:
        if kind == "tensor":
            return tensor(start, end)
        pieces = []
        for field in _fields(data, start, end):
            inner = _PARTS[kind].get(field.number)
            if inner and field.length >= threshold:
                pieces.append(_delimited(field.number, message(inner, field.payload, field.end)))
            else:
                pieces.append(data[field.start : field.end])
        return b"".join(pieces)

    try:
        return message("model", 0, len(data))
    except RecursionError:
        raise WireError("the nesting depth is too great") from None
