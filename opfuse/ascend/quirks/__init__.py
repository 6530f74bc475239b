"""Valid nodes that ATC's parser plugins refuse or misread, and their equivalent forms.

Each is one `@quirk` entry, which both `verdicts.judge` and `fixups.mend_nodes` read. The entries come from the
plugins' source, which `registrations` names. Where releases of CANN differ, they hold for the least capable one.
"""

from opfuse.ascend.quirks import arithmetic, branches, indexing, layers, reductions, resizing, windows
from opfuse.ascend.quirks.definition import Quirk, quirks_of

__all__ = [
    "Quirk",
    "arithmetic",
    "branches",
    "indexing",
    "layers",
    "quirks_of",
    "reductions",
    "resizing",
    "windows",
]
