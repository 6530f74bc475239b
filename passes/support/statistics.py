"""OnlineMaxSum and RowStatistics as one kind of node: the statistics of a matrix of logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import known_shape
from opfuse.core.operators.operator import DOMAIN, FusedNode
from opfuse.core.patterns import Pattern, Var, op
from opfuse.core.rules import Declined
from opfuse.custom_ops._statistics.cap import Cap
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.custom_ops.linear_row_statistics import LINEAR_ROW_STATISTICS
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM, WHOLE_VOCABULARY
from opfuse.custom_ops.row_statistics import ROW_STATISTICS

# Places among the outputs. OnlineMaxSum has the first three.
MAXIMUM, TOTAL, PREDICTED, WEIGHTED, SUM_LOGITS, SUM_WEIGHTS, ARGMAX = range(7)
_FEATURES = {WEIGHTED: "entropy", SUM_LOGITS: "sum of log-probabilities", ARGMAX: "argmax"}


def statistics_node(logits: Pattern) -> Pattern:
    return op.fused(ONLINE_MAX_SUM, logits, Var("target")) | op.fused(ROW_STATISTICS, logits, Var("target"))


def is_statistics(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in (ONLINE_MAX_SUM.name, ROW_STATISTICS.name)


def any_target(b: Builder, logits: ir.Value) -> ir.Value:
    """Labels for a node whose target logit nobody reads."""
    return b.Expand(b.constant(0), Ruler(b, logits).sizes(known_shape(logits)[:1]))


@dataclasses.dataclass(frozen=True)
class Request:
    """What is asked of the logits."""

    target: ir.Value
    # The outputs that are read.
    wanted: frozenset[int]
    start: int = 0
    end: int = WHOLE_VOCABULARY
    cap: Cap = dataclasses.field(default_factory=Cap)
    class_weight: ir.Value | None = None
    skips_masked: bool = True

    @staticmethod
    def of(node: ir.Node) -> Request:
        attributes = FusedNode.of(node).attributes
        return Request(
            graphs.operand(node, 1),
            frozenset(index for index, value in enumerate(node.outputs) if graphs.is_used(value)),
            attributes["vocab_start_index"],
            attributes["vocab_end_index"],
            Cap(attributes.get("scale", 1.0), attributes.get("softcap", 0.0)),
            graphs.optional_operand(node, 2),
            bool(attributes.get("entropy_skips_masked", True)),
        )

    @property
    def is_plain(self) -> bool:
        """Whether OnlineMaxSum or its fused head can answer."""
        return self.cap == Cap() and self.wanted <= {MAXIMUM, TOTAL, PREDICTED}

    def decline_for_chip(self, b: Builder) -> Declined | None:
        if self.is_plain or not b.for_chip:
            return None
        lacking = [name for index, name in _FEATURES.items() if index in self.wanted]
        lacking += ["soft cap"] if self.cap.softcap else ["scale"] if self.cap != Cap() else []
        return Declined(
            f"Huawei's {LINEAR_ONLINE_MAX_SUM.name} has no {' and no '.join(lacking) or 'sum of weights'}",
            "use the target generic, for a CPU",
        )

    def _range(self) -> dict[str, int]:
        return {"vocab_start_index": self.start, "vocab_end_index": self.end}

    def _options(self) -> dict[str, object]:
        return {**self._range(), **dataclasses.asdict(self.cap), "entropy_skips_masked": self.skips_masked}

    def of_logits(self, b: Builder, logits: ir.Value) -> Sequence[ir.Value]:
        if self.is_plain:
            return b.fused(ONLINE_MAX_SUM, logits, self.target, **self._range())
        return b.fused(ROW_STATISTICS, logits, self.target, self.class_weight, **self._options())

    def of_head(
        self, b: Builder, hidden: ir.Value, weight: ir.Value, bias: ir.Value | None
    ) -> Sequence[ir.Value]:
        operands = hidden, weight, self.target, bias
        if self.is_plain:
            return b.fused(LINEAR_ONLINE_MAX_SUM, *operands, **self._range())
        return b.fused(LINEAR_ROW_STATISTICS, *operands, self.class_weight, **self._options())
