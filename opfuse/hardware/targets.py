"""What `target=` means: which fused nodes are welcome."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.operators.operator import FusedNode, fused_nodes
from opfuse.core.rules import Declined, bodies
from opfuse.errors import OpfuseError, did_you_mean
from opfuse.hardware import cpu_inputs
from opfuse.hardware.chips import Chip, find_chip, nearest_chips
from opfuse.report.report import Miss
from opfuse.runtime import policy

_WITHOUT_CHIP = ("generic", "cpu")


@dataclass(frozen=True)
class Target:
    name: str
    chip: Chip | None = None

    def _reason_to_expand(self, fused: FusedNode) -> str | None:
        if self.chip is not None:
            return self.chip.objection(fused)
        return policy.reason_to_expand(fused) if self.name == "cpu" else None

    def objection(self, fused: FusedNode) -> Declined | None:
        """The say on a node that a rule proposes."""
        operator = fused.operator
        if self.chip is None:
            reason = self._reason_to_expand(fused)
            refusal = Declined(reason, "use the target generic, or a chip's") if reason else None
        elif operator.step_towards:  # `lower` expands what is left of a step on the way
            operator = operator.step_towards
            reason = self.chip.lacks(operator)
            refusal = Declined(reason, self.chip.advice) if reason else None
        else:
            refusal = self.chip.refusal(operator, fused.input_facts, fused.attributes)
        return None if refusal is None else replace(refusal, refused=operator.name)

    def lower(self, model: ir.Model) -> list[Miss]:
        """Expand the nodes that the target does not want, as a model fused for another may have."""
        unwanted = [
            Miss("target", name, graphs.label(fused.node), f"{reason}, so it is standard nodes", refused=name)
            for fused in fused_nodes(model.graph)
            if (reason := self._reason_to_expand(fused)) and (name := fused.operator.name)
        ]
        if unwanted and self.chip is None:
            policy.expand_where_faster(model)
        elif unwanted:
            bodies.expand(
                model, lambda b, fused: bodies.body(b, fused) if self._reason_to_expand(fused) else None
            )
        joinable = {
            fused.node
            for fused in (fused_nodes(model.graph) if self.chip else ())
            if cpu_inputs.can_go(fused.operator, fused.inputs)
        }
        if joinable:
            bodies.expand(
                model, lambda b, fused: cpu_inputs.call_without(b, fused) if fused.node in joinable else None
            )
        return unwanted


def find_target(name: str) -> Target:
    if not isinstance(name, str):
        raise OpfuseError(f"the target must be a name such as 'generic', not {name!r}")
    if name.strip().lower() in _WITHOUT_CHIP:
        return Target(name.strip().lower())
    if chip := find_chip(name):
        return Target(chip.name, chip)
    raise OpfuseError(
        f"there is no target '{name}'{did_you_mean(name, _WITHOUT_CHIP) or nearest_chips(name)}; "
        "use generic, cpu, or a chip that `opfuse info` lists"
    )
