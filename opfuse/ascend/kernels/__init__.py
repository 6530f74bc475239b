"""Generates an Ascend C operator for each expression, and for each plugin's operator whose body is elementwise."""

from opfuse.ascend.kernels.choosing import choose, holds_expression
from opfuse.ascend.kernels.records import FOLDER, Kernel, Kernels
from opfuse.ascend.kernels.sources import SCRIPT, files, notes, record

__all__ = [
    "FOLDER",
    "SCRIPT",
    "Kernel",
    "Kernels",
    "choose",
    "files",
    "holds_expression",
    "notes",
    "record",
]
