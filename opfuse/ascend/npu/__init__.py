"""The `NPU*` nodes: fused operators in the form that ATC's own parser plugins read, so nothing is installed."""

from opfuse.ascend.npu.meanings import runnable
from opfuse.ascend.npu.renaming import rename
from opfuse.ascend.npu.sites import ATTENTION, Site, newest_opset, prepare

__all__ = ["ATTENTION", "Site", "newest_opset", "prepare", "rename", "runnable"]
