"""Where two models differ. A rewrite keeps the names of the values that it replaces, so names pair them up."""

from dataclasses import dataclass, field

import onnx_ir as ir

from opfuse.core.building import weights
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.operators.operator import DOMAIN

_SUBGRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def _same_attribute(a: ir.Attr, b: ir.Attr) -> bool:
    if a.type != b.type or a.type in _SUBGRAPHS:
        return a.type == b.type
    if a.type == ir.AttributeType.TENSOR:
        return weights.are_equal(a.value, b.value)
    return ir.serde.serialize_attribute(a) == ir.serde.serialize_attribute(b)


def _hold_the_same(a: ir.Value, b: ir.Value) -> bool:
    """False if either is a weight that the other is not."""
    if a.const_value is None or b.const_value is None:
        return a.const_value is b.const_value
    return weights.are_equal(a.const_value, b.const_value)


def paired_inputs(original: ir.Model, fused: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    named = {value.name: value for value in fused.graph.inputs}
    return [(value, named[value.name]) for value in original.graph.inputs if value.name in named]


def _surroundings(model: ir.Model) -> object:
    """What gives the nodes their meaning."""
    functions = [
        ir.serde.serialize_function(each) for each in model.functions.values() if each.domain != DOMAIN
    ]
    return {domain: version for domain, version in model.opset_imports.items() if domain != DOMAIN}, functions


@dataclass
class Diff:
    # The original's value for each of the fused model's that should equal it.
    twins: dict[ir.Value, ir.Value] = field(default_factory=dict)
    # The fused model's values that are computed in a new way, in running order.
    sites: list[ir.Value] = field(default_factory=list)
    # True if something differs that no site accounts for.
    is_incomplete: bool = False

    @staticmethod
    def of(original: ir.Model, fused: ir.Model) -> "Diff":
        diff = Diff()
        diff._pair(original.graph, fused.graph)
        diff.is_incomplete |= _surroundings(original) != _surroundings(fused)
        diff.is_incomplete |= any(
            facts_of(old).contradicts(facts_of(new)) for old, new in paired_inputs(original, fused)
        )
        return diff

    def joined(self) -> "Diff":
        """With each site that only other sites read made a part of those.

        Another tool may keep a name for a value that it changed, as in folding a norm into the Conv before it.
        """
        kept = set(self.twins.values()) - {self.twins[site] for site in self.sites}

        def is_inside(site: ir.Value) -> bool:
            twin = self.twins[site]
            read_into = (value for node in twin.consumers() for value in node.outputs)
            return not twin.is_graph_output() and not site.is_graph_output() and kept.isdisjoint(read_into)

        inside = set(filter(is_inside, self.sites))
        twins = {value: twin for value, twin in self.twins.items() if value not in inside}
        return Diff(twins, [site for site in self.sites if site not in inside], self.is_incomplete)

    def _is_unchanged(self, node: ir.Node, old: ir.Node) -> bool:
        # A fused node's meaning lies in its function, which may differ.
        return (
            node.domain != DOMAIN
            and (node.op_identifier(), node.attributes.keys()) == (old.op_identifier(), old.attributes.keys())
            and [value and self.twins.get(value, value) for value in node.inputs] == list(old.inputs)
            and [value.name for value in node.outputs] == [value.name for value in old.outputs]
            and all(_same_attribute(each, old.attributes[name]) for name, each in node.attributes.items())
        )

    def _pair(self, old_graph: ir.Graph, graph: ir.Graph) -> None:
        by_name = {value.name: value for value in graphs.defined_values(old_graph)}
        for value in graphs.defined_values(graph):
            twin = by_name.get(value.name)
            if twin and _hold_the_same(value, twin):
                self.twins[value] = twin
        self.is_incomplete |= any(
            [self.twins.get(value) for value in new] != list(old)
            for new, old in ((graph.inputs, old_graph.inputs), (graph.outputs, old_graph.outputs))
        )
        for node in graph:
            old = next((self.twins[each].producer() for each in node.outputs if each in self.twins), None)
            if old is not None and self._is_unchanged(node, old):
                for bodies in zip(graphs.subgraphs(old), graphs.subgraphs(node), strict=False):
                    self._pair(*bodies)
            else:
                self.sites.extend(
                    each for each in node.outputs if each in self.twins and graphs.is_used(each)
                )


def site_name(diff: Diff, site: ir.Value) -> str:
    node = diff.twins[site].producer()
    return graphs.describe(node) if node else f"'{site.name}'"
