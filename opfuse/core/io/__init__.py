"""Reading and writing model files without reading their weights."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["ModelSource", "Serialized", "files_of", "is_text", "load", "serialize"]

if TYPE_CHECKING:
    from opfuse.core.io.loading import ModelSource, files_of, is_text, load
    from opfuse.core.io.saving import Serialized, serialize
else:
    # These import onnx, which a session that needs only `protos` must not pay for.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "saving" if name in ("Serialized", "serialize") else "loading"
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
