"""Opens a marked model without importing onnx, which alone costs about a second.

The marks only choose between a node's kernel and its own function, which is what a stock session would run.
"""

import contextlib
import json
import mmap
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opfuse.core import wire
from opfuse.runtime.traits import has_external_data

# Keys of the model's metadata. READY: no fused node would be faster expanded, except those in PLAIN.
READY = "opfuse.ready_for_cpu"
# A JSON list of the outputs of the main graph's nodes that are faster as their functions.
PLAIN = "opfuse.plain_on_cpu"

_DOMAIN = b"ai.opfuse"
# No kernel is registered here, so ONNX Runtime inlines the function before it optimises.
PLAIN_DOMAIN = "ai.opfuse.plain"
_PLAIN_DOMAIN = PLAIN_DOMAIN.encode()
_VERSION_1 = b"\x10\x01"
_DECLARED_BY_US = b"opfuse.declared"
_NAME, _VALUE, _NODE_OUTPUT = 1, 2, 2
# The fields that hold the name, the domain and the overload.
_IN_NODE, _IN_FUNCTION = (4, 7, 8), (1, 10, 13)
_CHUNK_BYTES = 8 << 20


def _plain_outputs(data: wire.Buffer) -> set[bytes] | None:
    """None unless this is a binary model that is unfused or carries the mark."""
    metadata = {
        b"".join(wire.top_level(entry, _NAME)).decode(): b"".join(wire.top_level(entry, _VALUE))
        for entry in wire.top_level(data, wire.METADATA)
    }
    imports = wire.top_level(data, wire.OPSET_IMPORT)
    ours = [entry for entry in imports if _DOMAIN in entry]
    if not imports or not all(READY in metadata and entry.endswith(_VERSION_1) for entry in ours):
        return None
    return {str(name).encode() for name in json.loads(metadata.get(PLAIN, "[]"))} if ours else set()


def _is_ours(message: bytes, places: tuple[int, int, int]) -> bool:
    return wire.top_level(message, places[1]) == [_DOMAIN]


def _made_plain(message: bytes, places: tuple[int, int, int]) -> bytes:
    """A node or a function in the plain domain. An appended field overrides the earlier one.

    The overload becomes part of the name, since older ONNX Runtimes ignore it.
    """
    name, _, overload = (b"".join(wire.top_level(message, place)) for place in places)
    return message + b"".join(map(wire.delimited, places, (name + b"_" + overload, _PLAIN_DOMAIN, b"")))


def _rerouted(data: wire.Buffer, outputs: set[bytes]) -> list[bytes | range]:
    """The model with these nodes in the plain domain: new bytes, and ranges of the old ones."""

    def graph_part(part: wire.Field) -> bytes | range:
        if part.number in (wire.NODE, wire.VALUE_INFO):
            content = data[part.payload : part.end]
            if part.number == wire.NODE and _is_ours(content, _IN_NODE):
                if outputs.intersection(wire.top_level(content, _NODE_OUTPUT)):
                    return wire.delimited(wire.NODE, _made_plain(content, _IN_NODE))
            # ONNX Runtime picks its fusions by the shapes that it sees, and must pick the original's.
            elif _DECLARED_BY_US in content and outputs.intersection(wire.top_level(content, _NAME)):
                return b""
        return range(part.start, part.end)

    pieces: list[bytes | range] = []
    for field in wire.fields(data, 0, len(data)):
        if field.number == wire.GRAPH:
            parts = list(map(graph_part, wire.fields(data, field.payload, field.end)))
            pieces += [wire.header(wire.GRAPH, sum(map(len, parts))), *parts]
        else:
            pieces.append(range(field.start, field.end))
    pieces += [
        wire.delimited(wire.FUNCTION, _made_plain(function, _IN_FUNCTION))
        for function in wire.top_level(data, wire.FUNCTION)
        if _is_ours(function, _IN_FUNCTION)
    ]
    return [*pieces, wire.delimited(wire.OPSET_IMPORT, wire.delimited(_NAME, _PLAIN_DOMAIN) + _VERSION_1)]


def _copy(source: Path, pieces: list[bytes | range], folder: Path, stack: contextlib.ExitStack) -> str:
    path = folder / f".opfuse-{secrets.token_hex(6)}.tmp"
    with source.open("rb") as old, path.open("xb") as new:
        stack.callback(path.unlink)
        for piece in pieces:
            if isinstance(piece, bytes):
                new.write(piece)
                continue
            old.seek(piece.start)
            for start in piece[::_CHUNK_BYTES]:
                new.write(old.read(min(_CHUNK_BYTES, piece.stop - start)))
    return str(path)


def _loadable(source: object, stack: contextlib.ExitStack) -> str | bytes | None:
    if isinstance(source, bytes):
        if not (outputs := _plain_outputs(source)):
            return None if outputs is None else source
        view = memoryview(source)
        return b"".join(
            p if isinstance(p, bytes) else view[p.start : p.stop] for p in _rerouted(source, outputs)
        )
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return None
    path = Path(source)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if not (outputs := _plain_outputs(data)):
            return None if outputs is None else str(path)
        pieces, is_split = _rerouted(data, outputs), has_external_data(data)
    # ONNX Runtime looks for external data in the model's own folder.
    folder = path.parent if is_split else stack.enter_context(tempfile.TemporaryDirectory(prefix="opfuse-"))
    return _copy(path, pieces, Path(folder), stack)


@contextlib.contextmanager
def ready(source: object) -> Iterator[str | bytes | None]:
    """What to hand to a native session, or None if the graph has to be read first."""
    with contextlib.ExitStack() as stack:
        try:
            loadable = _loadable(source, stack)
        except (OSError, ValueError, TypeError, RecursionError, wire.WireError):
            loadable = None
        yield loadable
