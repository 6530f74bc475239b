"""What a session can tell about its model without importing onnx."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator

from opfuse.core import wire

# An opset import of our domain, and how one ends that ONNX Runtime added: it lists every domain
# that the process has registered in the models that it saves, at version 1000.
_DOMAIN = wire.delimited(1, b"ai.opfuse")
_VERSION_1000 = b"\x10\xe8\x07"


def is_ort_format(data: wire.Buffer) -> bool:
    return data[4:8] == b"ORTM"


def is_unfused(data: wire.Buffer) -> bool:
    imports = wire.top_level(data, wire.OPSET_IMPORT)
    return bool(imports) and all(_DOMAIN not in entry or entry.endswith(_VERSION_1000) for entry in imports)


def has_external_data(data: wire.Buffer) -> bool:
    def within(parents: Iterator[wire.Field], number: int) -> Iterator[wire.Field]:
        return (each for f in parents if f.number == number for each in wire.fields(data, f.payload, f.end))

    tensors = within(within(wire.fields(data, 0, len(data)), wire.GRAPH), wire.INITIALIZER)
    return any(field.number == wire.EXTERNAL_DATA for field in tensors)


def holds(trait: Callable[[wire.Buffer], bool], source: object) -> bool:
    """Whether the source, a path or bytes, is a binary model with this trait."""
    with contextlib.suppress(OSError, ValueError, wire.WireError):
        if isinstance(source, bytes):
            return trait(source)
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):
            with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return trait(data)
    return False
