"""The nodes that carry a gradient, brought into a form that has rules."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of
from opfuse.core.inference import infer
from opfuse.core.operators.operator import DOMAIN, FusedNode
from opfuse.core.rules import bodies
from opfuse.core.rules.inlining import Inlining
from opfuse.errors import OpfuseError


@dataclass(frozen=True)
class Path:
    # In the graph's order.
    nodes: list[ir.Node]
    # The values that depend on a source and that the result depends on.
    values: set[ir.Value]


def _may_be_float(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return dtype is None or dtype.is_floating_point()


def _between(graph: ir.Graph, sources: Collection[ir.Value], result: ir.Value) -> Path:
    reached = set(sources)
    for node in graph:
        if not reached.isdisjoint(graphs.values_read(node)):
            reached.update(filter(_may_be_float, node.outputs))
    needed, nodes = reached & {result}, []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(reached.intersection(graphs.values_read(node)))
    return Path(nodes[::-1], needed)


def _has_only_a_body(node: ir.Node) -> bool:
    operator = FusedNode.of(node).operator if node.domain == DOMAIN else None
    return operator is not None and operator.bprop is None and operator.body is not None


def _expand(model: ir.Model, nodes: Collection[ir.Node]) -> None:
    bodies.expand(model, lambda b, fused: bodies.body(b, fused) if fused.node in nodes else None)


def _inline(model: ir.Model, calls: Collection[ir.Node]) -> None:
    inlining = Inlining(model)
    for call in calls:
        if call.graph is not None:
            reason = inlining.left.get(model.functions[call.op_identifier()], "it has no outputs")
            raise OpfuseError(
                f"{graphs.describe(call)} has no gradient, since it cannot be inlined: {reason}"
            )
    inlining.drop_uncalled()


def open_path(model: ir.Model, sources: Collection[ir.Value], output: int) -> Path:
    """The path to an output, with its local functions inlined, and its operators without a bprop expanded."""
    while True:
        path = _between(model.graph, sources, model.graph.outputs[output])
        calls = [
            node for node in path.nodes if node.domain != DOMAIN and node.op_identifier() in model.functions
        ]
        if calls:
            _inline(model, calls)
            infer(model)
        elif unopened := set(filter(_has_only_a_body, path.nodes)):
            _expand(model, unopened)
        else:
            return path
