"""What `target=` means: which fused nodes are welcome."""

from dataclasses import dataclass

import onnx_ir as ir

from opfuse.ascend.chips import CHIPS, Chip, find_chip
from opfuse.core import bodies
from opfuse.core.operator import FusedNode
from opfuse.core.rules import Declined
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.errors import OpfuseError, did_you_mean
from opfuse.runtime import policy


@dataclass(frozen=True)
class Target:
    name: str
    chip: Chip | None = None

    def objection(self, fused: FusedNode) -> Declined | None:
        """The say on a node that a rule proposes."""
        if self.name == "cpu":
            reason = policy.reason_to_expand(fused)
            return Declined(reason, "use the target generic, or a chip's") if reason else None
        if self.chip is None:
            return None
        # OnlineMaxSum is a step on the way to the loss or the head, and `lower` expands what is left of it.
        is_step = fused.operator is ONLINE_MAX_SUM
        reason = self.chip.lacks(CROSS_ENTROPY_LOSS) if is_step else self.chip.objection(fused)
        return Declined(reason) if reason else None

    def lower(self, model: ir.Model) -> int:
        """Expand the nodes that the target does not want, as a model fused for another may have."""
        if self.name == "cpu":
            return policy.expand_where_faster(model)
        if (chip := self.chip) is None:
            return 0
        return bodies.expand(model, lambda b, fused: bodies.body(b, fused) if chip.objection(fused) else None)


def find_target(name: str) -> Target:
    if name.strip().lower() in ("generic", "cpu"):
        return Target(name.strip().lower())
    if chip := find_chip(name):
        return Target(chip.name, chip)
    raise OpfuseError(
        f"there is no target '{name}'{did_you_mean(name, ['generic', 'cpu', *CHIPS], 3)}; "
        "use generic, cpu, or a chip that `opfuse info` lists"
    )
