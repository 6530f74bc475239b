"""Cuts a graph's elementwise nodes into groups, each of which could run as one node."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.expressions.expression import MAX_INPUTS, MAX_OUTPUTS
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import shape_of

# With its operands within MAX_INPUTS, a group of this size stays within an expression's steps.
_MAX_OPERANDS = 120
# A bound keeps the time linear in the graph. Nodes that lie further apart stay apart.
_MAX_SEARCHED = 400


def is_broadcast(value: ir.Value, into: ir.Value) -> bool:
    """Whether the value is known to be repeated, or to gain axes, on its way into the other."""
    small, large = shape_of(value), shape_of(into)
    if small is None or large is None or small == large:
        return False
    return len(small) != len(large) or any(a == 1 and b != 1 for a, b in zip(small, large, strict=True))


def results(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """The values that something else reads."""
    inside = dict.fromkeys(nodes)
    return [
        value
        for value in (node.outputs[0] for node in inside)
        if value.is_graph_output() or any(reader not in inside for reader in graphs.readers(value))
    ]


@dataclass(eq=False)
class _Group:
    nodes: list[ir.Node]
    inputs: set[ir.Value]
    operand_count: int
    # The places of its first and last nodes in the graph.
    first: int
    last: int


class _Grouping:
    def __init__(self, graph: ir.Graph) -> None:
        self.places = {node: index for index, node in enumerate(graph)}
        self.groups: dict[ir.Node, _Group] = {}

    def start(self, node: ir.Node) -> None:
        place = self.places[node]
        self.groups[node] = _Group([node], set(graphs.values_read(node)), len(node.inputs), place, place)

    def _waits_for(self, reader: _Group, source: _Group) -> bool:
        """Whether a value may get from `source` to `reader` by way of a node outside both."""
        producers = filter(None, (each.producer() for each in reader.inputs))
        pending: list[ir.Node | None] = [node for node in producers if self.groups.get(node) is not source]
        seen: set[_Group | ir.Node] = set()
        while pending:
            node = pending.pop()
            if node is None or node not in self.places:
                continue
            group = self.groups.get(node)
            if group is source or len(seen) > _MAX_SEARCHED:
                return True
            if (group or node) not in seen and (group.last if group else self.places[node]) > source.first:
                seen.add(group or node)
                pending += [each.producer() for each in (group.inputs if group else graphs.values_read(node))]
        return False

    def join(self, earlier: ir.Node, later: ir.Node) -> None:
        """Merge their groups, unless the result would be too large or feed itself."""
        a, b = self.groups[earlier], self.groups[later]
        if a is b or a.operand_count + b.operand_count > _MAX_OPERANDS:
            return
        nodes = a.nodes + b.nodes
        inputs = (a.inputs | b.inputs).difference(node.outputs[0] for node in nodes)
        if len(inputs) > MAX_INPUTS or (len(nodes) > MAX_OUTPUTS and len(results(nodes)) > MAX_OUTPUTS):
            return
        if self._waits_for(a, b) or self._waits_for(b, a):
            return
        self.groups.update(dict.fromkeys(b.nodes, a))
        a.nodes, a.inputs, a.operand_count = nodes, inputs, a.operand_count + b.operand_count
        a.first, a.last = min(a.first, b.first), max(a.last, b.last)


def groups(graph: ir.Graph, kinds: Mapping[ir.Node, Hashable]) -> list[list[ir.Node]]:
    """Connected nodes of equal kind, in running order. `kinds` has the nodes to group, in that order too.

    No group reaches across a broadcast, where it would repeat the work on the smaller tensor.
    """
    grouping = _Grouping(graph)
    for node, kind in kinds.items():
        grouping.start(node)
        for value in graphs.values_read(node):
            source = value.producer()
            if source is None or source not in kinds or kinds[source] != kind:
                continue
            if not is_broadcast(value, node.outputs[0]):
                grouping.join(source, node)
    distinct = dict.fromkeys(grouping.groups.values())
    return [sorted(group.nodes, key=grouping.places.__getitem__) for group in distinct]
