"""Just enough of protobuf's wire format to step over a model's weights, and to splice them back in."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

GRAPH, OPSET_IMPORT, METADATA, FUNCTION = 7, 8, 14, 25  # in ModelProto
NODE, INITIALIZER, VALUE_INFO = 1, 5, 13  # in GraphProto
RAW_DATA, EXTERNAL_DATA = 9, 13  # in TensorProto

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

Buffer = bytes | mmap.mmap


class WireError(Exception):
    """The bytes are not a message that this reader can walk."""


class Field(NamedTuple):
    number: int  # 0 unless the field is length-delimited
    start: int
    payload: int
    end: int


def _varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift, index in enumerate(range(position, min(position + 10, end))):
        value |= (data[index] & 0x7F) << 7 * shift
        if data[index] < 0x80:
            return value, index + 1
    raise WireError


def fields(data: Buffer, position: int, end: int) -> Iterator[Field]:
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


def delimited(number: int, payload: bytes) -> bytes:
    return header(number, len(payload)) + payload


def strip_weights(data: Buffer, threshold: int) -> tuple[bytes, dict[int, tuple[int, int]]]:
    """A model without its large raw_data, and each one's (offset, length) by its initializer's index."""
    ranges: dict[int, tuple[int, int]] = {}
    count = 0

    def tensor(field: Field) -> bytes:
        parts = list(fields(data, field.payload, field.end))
        raw = [part for part in parts if part.number == RAW_DATA]
        if len(raw) != 1 or raw[0].end - raw[0].payload < threshold:
            return data[field.start : field.end]
        ranges[count] = raw[0].payload, raw[0].end - raw[0].payload
        rest = data[field.payload : raw[0].start] + data[raw[0].end : field.end]
        return delimited(INITIALIZER, rest)

    def graph(field: Field) -> bytes:
        nonlocal count
        pieces = []
        for part in fields(data, field.payload, field.end):
            is_large = part.number == INITIALIZER and part.end - part.payload >= threshold
            pieces.append(tensor(part) if is_large else data[part.start : part.end])
            count += part.number == INITIALIZER
        rest = b"".join(pieces)
        return delimited(GRAPH, rest)

    parts = fields(data, 0, len(data))
    return b"".join(graph(f) if f.number == GRAPH else data[f.start : f.end] for f in parts), ranges


def top_level(data: Buffer, number: int) -> list[bytes]:
    """The contents of one repeated field of a message."""
    return [data[field.payload : field.end] for field in fields(data, 0, len(data)) if field.number == number]
