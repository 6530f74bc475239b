"""Elementwise arithmetic as data: its text, its meaning in NumPy, and the standard nodes that it stands for."""

from opfuse.core.expressions.expression import Expression, Port, Step, parse
from opfuse.core.expressions.functions import FUNCTIONS

__all__ = ["FUNCTIONS", "Expression", "Port", "Step", "parse"]
