"""Where ONNX Runtime's own matrix product does better than the fused head."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.operators.operator import FusedNode
from opfuse.custom_ops._head import project
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM


def objection(fused: FusedNode) -> str | None:
    weight = graphs.operand(fused.node, 1)
    only_statistics = not any(map(graphs.is_used, fused.node.outputs[3:]))
    if only_statistics and graphs.producer(weight, "Transpose") and not facts_of(weight).constant:
        return "ONNX Runtime multiplies by a run-time weight as it lies, where this would transpose it in every run"
    return None


def plain_nodes(
    b: Builder,
    hidden: ir.Value,
    weight: ir.Value,
    target: ir.Value,
    bias: ir.Value | None,
    *,
    vocab_parallel_logits_out_flag: bool,
    **shard: int,
) -> Sequence[ir.Value]:
    """ONNX Runtime folds the Transpose into this Gemm."""
    return b.fused(ONLINE_MAX_SUM, project(b, hidden, weight, bias), target, **shard)
