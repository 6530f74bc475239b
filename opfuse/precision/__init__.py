"""Turns a float32 model into one that stores and computes in float16, and checks what that costs."""

from opfuse.precision.accuracy import OutputError, errors
from opfuse.precision.conversion import Kept, to_float16
from opfuse.precision.rounding import as_on_a_chip

__all__ = ["Kept", "OutputError", "as_on_a_chip", "errors", "to_float16"]
