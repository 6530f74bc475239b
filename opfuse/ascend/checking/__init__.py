"""Checks any single-op file: as ATC's parser would, and then for what that parser lets through."""

from opfuse.ascend.checking.file import check_atc
from opfuse.ascend.checking.findings import Checked, Finding

__all__ = ["Checked", "Finding", "check_atc"]
