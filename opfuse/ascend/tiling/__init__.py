"""How each operator's work is cut up for a chip's cores and unified buffer (UB)."""

from opfuse.ascend.tiling import head, loss, scale
from opfuse.ascend.tiling.plan import Plan, Planner

PLANNERS: dict[str, Planner] = {
    "Scale": scale.plan,
    "FusedCrossEntropyLossWithMaxSum": loss.plan,
    "FusedLinearOnlineMaxSum": head.plan,
}

__all__ = ["PLANNERS", "Plan"]
