"""An expression as the calls of a chip's vector unit, and the reasons why a chip cannot compute one."""

from opfuse.hardware.vector.limits import require_kernel
from opfuse.hardware.vector.lowering import lower
from opfuse.hardware.vector.program import Call, Program, Value
from opfuse.hardware.vector.units import UNITS, Unit

__all__ = ["UNITS", "Call", "Program", "Unit", "Value", "lower", "require_kernel"]
