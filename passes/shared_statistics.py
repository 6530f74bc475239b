"""A logsumexp or a maximum of logits whose statistics a fused loss already has, as in a z-loss."""

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of, known_shape, shape_of
from opfuse.core.operators.operator import DOMAIN
from opfuse.core.patterns import Match, op
from opfuse.core.rules import Declined, Replacement, rule
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.passes.support.rows import Rows


def _statistics(match: Match) -> ir.Node | None:
    rows = Rows.reduced_by(match.root)
    for alias in rows.origin().aliases() if rows else ():
        for node in alias.value.consumers() if alias.axis == 1 else ():
            if (node.domain, node.op_type, node.graph) == (DOMAIN, ONLINE_MAX_SUM.name, match.root.graph):
                return node
    return None


@rule("shared-statistics", (op.ReduceLogSumExp() | op.ReduceMax()).where(_statistics), order=75)
def reuse_statistics(match: Match, b: Builder) -> Replacement | Declined:
    """A logsumexp or a maximum of a fused loss's logits is taken from its statistics."""
    node, result = _statistics(match), match.root.outputs[0]
    assert node is not None
    maximum, total, _ = node.outputs
    ruler = Ruler(b, graphs.operand(match.root, 0))
    if not ruler.knows(shape_of(result)):
        return Declined("the shape of the result is unknown")
    vector = maximum if match.root.op_type == "ReduceMax" else b.Add(b.Log(total), maximum)
    return {result: b.cast(ruler.reshape(vector, known_shape(result)), dtype_of(result))}
