"""Reading and writing model files without reading their weights."""

from opfuse.core.io.loading import ModelSource, files_of, is_text, load
from opfuse.core.io.saving import Serialized, serialize

__all__ = ["ModelSource", "Serialized", "files_of", "is_text", "load", "serialize"]
