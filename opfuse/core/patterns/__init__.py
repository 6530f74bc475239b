"""Finding sites.

`views`, `equality`, `settings` and `layouts` are the canonical view of a graph: they only read it, and know
which values and spellings are the same. `language` and `structure` build patterns on them.
"""

from opfuse.core.patterns.language import ANY, ROW, Const, Op, Pattern, Var, op, through
from opfuse.core.patterns.layouts import Rows
from opfuse.core.patterns.match import Match
from opfuse.core.patterns.structure import beside, chain, column, rows

__all__ = [
    "ANY",
    "ROW",
    "Const",
    "Match",
    "Op",
    "Pattern",
    "Rows",
    "Var",
    "beside",
    "chain",
    "column",
    "op",
    "rows",
    "through",
]
