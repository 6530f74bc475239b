"""The one place where a rewrite changes a graph."""

import graphlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from opfuse.core.building import provenance, weights
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import MAX_TRACKED_ELEMENTS, facts_of, set_facts, shape_of
from opfuse.core.graph.names import Names
from opfuse.core.inference.declarations import declare
from opfuse.core.operators.operator import DOMAIN
from opfuse.core.patterns import views
from opfuse.core.rules import Declined, Replacement

# Marks a value_info that only a fused node needs. It goes when that node does: ONNX Runtime picks its own
# fusions by the shapes that it sees, and an expanded model must run exactly as the original did.
_DECLARED_BY_US = "opfuse.declared"


@dataclass(frozen=True)
class Edit:
    added: list[ir.Node]
    # Each removed node, with the values that it read.
    removed: dict[ir.Node, list[ir.Value]]
    replaced: list[ir.Value]
    # The weights that other values now stand in for, and the names of those that are no longer read.
    origins: Sequence[provenance.Origin] = ()
    dropped: Sequence[str] = ()


class Editor:
    """Applies replacements to one graph. Call `finish` to put its nodes back in order.

    Each node has a position that is valid at all times, so the cycle check only has to look at the
    nodes between a replaced value and the new nodes.
    """

    def __init__(self, graph: ir.Graph, names: Names) -> None:
        self._graph = graph
        self._names = names
        self._position: dict[ir.Node, tuple[int, ...]] = {node: (index,) for index, node in enumerate(graph)}
        self._owner = {
            inner: node
            for node in graph
            for body in graphs.subgraphs(node)
            for inner in graphs.all_nodes(body)
        }
        self._output_places: dict[ir.Value, list[int]] = {}
        for index, value in enumerate(graph.outputs):
            self._output_places.setdefault(value, []).append(index)
        self._tables: dict[Hashable, ir.Value] = {}
        self._edits = 0

    def apply(self, root: ir.Node, replacement: Replacement, builder: Builder) -> Edit | Declined:
        if any(old.graph is not self._graph for old in replacement):
            return Declined("the pattern is split between a subgraph and the graph around it")
        replacement = self._with_own_values(replacement, builder)
        builder.keep_only(replacement.values())

        read = [value for node in builder.nodes for value in graphs.values_read(node)]
        sources = {source for value in read if (source := value.producer()) in self._position}
        anchor = max(self._position[node] for node in (root, *sources))
        displaced = self._readers_up_to(anchor, replacement)
        order = _order_after(
            replacement, [*builder.nodes, *sorted(displaced, key=self._position.__getitem__)]
        )
        if order is None:
            return Declined(
                "one of the fused node's inputs depends on its own result, so it would feed itself"
            )

        kept = [*replacement.values(), *(weight for weight, _, _ in builder.stand_ins)]
        dropped = [value.name or "" for value in provenance.dropped(replacement, kept, self._position)]
        self._edits += 1
        for index, node in enumerate(order):
            self._position[node] = (*anchor, -self._edits, index)
        base = next(iter(replacement)).name or root.op_type
        for old, new in replacement.items():
            self._substitute(old, new)
        if builder.constants:
            self._share_tables(builder)
        self._adopt(builder, base)
        built = set(builder.nodes)
        removed = self.remove_dead([*replacement, *replacement.values()])
        return Edit(
            [node for node in builder.nodes if node.graph is not None],
            {node: read for node, read in removed.items() if node not in built},
            list(replacement),
            list(_origins(builder)),
            dropped,
        )

    def append(self, builder: Builder, results: Iterable[ir.Value], base: str) -> None:
        """Add the nodes that these results need at the end of the graph, named after `base`."""
        builder.keep_only(results)
        self._adopt(builder, base)

    def skip_round_trip(self, reshape: ir.Node) -> None:
        """Bypass a Reshape that only undoes earlier ones, as where two rewrites meet."""
        result = reshape.outputs[0]
        earlier = [each for each in views.trail(result, views.reshaped) if shape_of(each) == shape_of(result)]
        if len(earlier) > 1 and shape_of(result) is not None and not result.is_graph_output():
            result.replace_all_uses_with(earlier[-1])
            self.remove_dead([result])

    def in_order(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def finish(self) -> None:
        if self._edits:
            graphs.reorder(self._graph, self.in_order(self._graph))

    def _with_own_values(self, replacement: Replacement, builder: Builder) -> Replacement:
        """Each old value hands its name on, so each needs a new value to itself."""
        result: dict[ir.Value, ir.Value] = {}
        free = {value for node in builder.nodes for value in node.outputs}
        for old, new in replacement.items():
            result[old] = new if new in free else builder.Identity(new)
            free.discard(new)
        return result

    def _readers_up_to(self, limit: tuple[int, ...], values: Replacement) -> set[ir.Node]:
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            for reader in graphs.readers(pending.pop()):
                node = self._owner.get(reader, reader)
                if node in self._position and node not in found and self._position[node] <= limit:
                    found.add(node)
                    pending.extend(node.outputs)
        return found

    def _substitute(self, old: ir.Value, new: ir.Value) -> None:
        facts = facts_of(old if facts_of(old).shape is not None else new)
        new.name, new.doc_string = old.name, old.doc_string
        new.metadata_props.update(old.metadata_props)
        if not new.metadata_props.pop(_DECLARED_BY_US, None) or old.is_graph_output():
            new.type, new.shape = old.type, old.shape
        new.meta.data.update(old.meta.data)
        set_facts(new, facts)
        for index in self._output_places.pop(old, ()):
            self._graph.outputs[index] = new
            self._output_places.setdefault(new, []).append(index)
        for node, index in old.uses():
            graphs.set_input(node, index, new)
        # Its producer may stay for the sake of another output.
        old.name = self._names.fresh(f"{old.name}/unused")

    def _share_tables(self, builder: Builder) -> None:
        """Sites that share a weight also share what is made of it, or the file would grow with each."""
        origins = {new: origin for _, new, origin in builder.stand_ins}
        for value in filter(graphs.is_used, builder.constants):
            tensor = value.const_value
            is_table = isinstance(tensor, ir.Tensor) and tensor.size > MAX_TRACKED_ELEMENTS
            if tensor is None or not is_table or tensor.dtype.is_string():
                continue
            # Two weights stay apart even if they are equal, since each has its own gradient.
            key = origins.get(value), weights.fingerprint(tensor)
            if key in self._tables and self._tables[key].is_initializer():
                value.replace_all_uses_with(self._tables[key])
            else:
                self._tables[key] = value

    def _adopt(self, builder: Builder, base: str) -> None:
        for value in builder.constants:
            if value.uses():
                value.name = self._names.fresh(value.name or f"{base}/constant")
                self._graph.register_initializer(value)
                builder.catalogue.add(value)
        for node in builder.nodes:
            node.name = self._names.fresh(f"{base}/{node.name or node.op_type}")
            for index, value in enumerate(node.outputs):
                value.name = value.name or self._names.fresh(f"{node.name}_output_{index}")
                if node.domain == DOMAIN:
                    if value.shape is None:
                        value.metadata_props[_DECLARED_BY_US] = "1"
                    declare(value)  # ONNX Runtime cannot infer through a custom op
        self._graph.extend(builder.nodes)

    def remove_dead(self, pending: list[ir.Value]) -> dict[ir.Node, list[ir.Value]]:
        """Remove what only these values needed. What was dead before stays, and so does any foreign node."""
        return graphs.remove_dead(pending, _is_pure)


def _origins(builder: Builder) -> Iterator[provenance.Origin]:
    for _, new, origin in builder.stand_ins:
        if new not in builder.constants:
            for node in builder.nodes:
                for index in (place for place, value in enumerate(node.inputs) if value is new):
                    yield replace(origin, now=new.name or "", reader=node.name or "", index=index)
        elif graphs.is_used(new):
            yield replace(origin, now=new.name or "")


def _order_after(replacement: Replacement, nodes: list[ir.Node]) -> list[ir.Node] | None:
    """The nodes in an order that can run once the replacement is made, or None if there is none."""
    if len(nodes) == 1 and replacement.keys().isdisjoint(graphs.values_read(nodes[0])):
        return nodes
    among = set(nodes)
    sorter: graphlib.TopologicalSorter[ir.Node] = graphlib.TopologicalSorter()
    for node in nodes:
        sources = (replacement.get(value, value).producer() for value in graphs.values_read(node))
        sorter.add(node, *(source for source in sources if source is not None and source in among))
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:
        return None


def _is_pure(node: ir.Node) -> bool:
    inner = (each for body in graphs.subgraphs(node) for each in body)
    return node.domain in ("", DOMAIN) and all(map(_is_pure, inner))
