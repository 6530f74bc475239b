"""Whether ONNX Runtime can take a model as it is. This imports no onnx, which alone costs about a second."""

import mmap
import os

from opfuse.core import wire

# A key of the model's metadata: no fused node would be faster expanded. A stale one costs only speed.
READY = "opfuse.ready_for_cpu"
_DOMAIN = b"ai.opfuse"
_VERSION_1 = b"\x10\x01"


def _scan(data: wire.Buffer) -> bool:
    imports = wire.top_level(data, wire.OPSET_IMPORT)
    ours = [entry for entry in imports if _DOMAIN in entry]
    is_marked = any(READY.encode() in entry for entry in wire.top_level(data, wire.METADATA))
    return bool(imports) and all(is_marked and entry.endswith(_VERSION_1) for entry in ours)


def is_ready(source: object) -> bool:
    """True for a binary model that is unfused or carries the mark."""
    try:
        if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
            return isinstance(source, bytes) and _scan(source)
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return _scan(mapped)
    except (OSError, ValueError, wire.WireError):
        return False
