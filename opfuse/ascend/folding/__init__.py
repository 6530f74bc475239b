"""Works out ahead of time what is the same in every run, and removes the nodes that change nothing."""

from opfuse.ascend.folding.sweeps import fold

__all__ = ["fold"]
