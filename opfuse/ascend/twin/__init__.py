"""The twin: runs an export's Ascend C operators on this CPU, against a strict stand-in for Huawei's headers."""

from opfuse.ascend.twin.checking import Checked, TwinFailedError, TwinReport, twin
from opfuse.ascend.twin.faults import Fault

__all__ = ["Checked", "Fault", "TwinFailedError", "TwinReport", "twin"]
