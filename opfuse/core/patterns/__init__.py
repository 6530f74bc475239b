"""Finding sites."""

from opfuse.core.patterns.language import Match, Op, Pattern, Var, op, through

__all__ = ["Match", "Op", "Pattern", "Var", "op", "through"]
