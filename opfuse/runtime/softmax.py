"""Lets a session take a loss's softmax in the same pass as its statistics, so that the logits leave memory once.

A saved model keeps the two nodes apart, as Ascend and shards need them.
"""

from collections.abc import Mapping

from opfuse.core.io import protos
from opfuse.core.io.schema import ModelProto, NodeProto

_DOMAIN = "ai.opfuse"
_STATISTICS, _LOSS = "OnlineMaxSum", "FusedCrossEntropyLossWithMaxSum"
# The kernel library has this operator, and no file does.
_BOTH = "OnlineMaxSumAndSoftmax"
_GUARD = b"input x0 float32; input x1 float32; t0 = Sub x0 x0; t1 = Add x1 t0; output t1 float32"


def may_merge(header: ModelProto) -> bool:
    """Judged by the functions alone."""
    output_counts = {(each.name, len(each.output)) for each in header.functions if each.domain == _DOMAIN}
    return {(_STATISTICS, 3), (_LOSS, 2)} <= output_counts


def _operands(node: NodeProto | None, domain: str, op_type: str) -> list[str]:
    return list(node.input) if node and (node.domain, node.op_type) == (domain, op_type) else []


def _unguarded(total: str, maximum: str, producers: Mapping[str, NodeProto]) -> str:
    """Passes write `sum + (max - max)`, which differs from the sum only in rows whose softmax is NaN anyway."""
    node = producers.get(total)
    match _operands(node, "", "Add"):
        case [plain, zero] if _operands(producers.get(zero), "", "Sub") == [maximum, maximum]:
            return plain
    match _operands(node, _DOMAIN, "Elementwise"):
        case [first, plain] if first == maximum and [each.s for each in producers[total].attribute] == [
            _GUARD
        ]:
            return plain
    return total


def merge(model: ModelProto) -> bool:
    """Move each softmax to the node that gives its statistics, and say whether there was any."""
    merged = False
    for graph in protos.graphs_under(model.graph):
        producers = {name: node for node in graph.node for name in node.output}
        for loss in graph.node:
            if len(_operands(loss, _DOMAIN, _LOSS)) != 6 or len(loss.output) != 2 or not loss.output[1]:
                continue
            maximum, total, *_, logits = loss.input
            if _operands(producers.get(maximum), _DOMAIN, _STATISTICS)[:1] != [logits]:
                continue
            statistics = producers[maximum]
            if statistics.output[:-1] == [maximum, _unguarded(total, maximum, producers)]:
                statistics.op_type, statistics.overload = _BOTH, ""
                statistics.output.append(loss.output.pop())
                del loss.input[3:]
                merged = True
    return merged
