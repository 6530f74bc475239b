"""The changes that folding makes. Each keeps the nodes in order, and the names of every graph's outputs."""

from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir

from opfuse.core.building import weights
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import INT64, MAX_TRACKED_ELEMENTS, Facts, facts_of, set_facts
from opfuse.core.graph.names import Names
from opfuse.core.io import stash
from opfuse.core.operators.operator import DOMAIN


def is_pure(node: ir.Node) -> bool:
    """An operator of another domain may do more than compute its outputs."""
    inner = (each for body in graphs.subgraphs(node) for each in graphs.all_nodes(body))
    return all(each.domain in ("", DOMAIN) or stash.is_holder(each) for each in (node, *inner))


def _redirect(old: ir.Value, new: ir.Value) -> None:
    for node, index in old.uses():
        graphs.set_input(node, index, new)


class Edits:
    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports.get("", 1)
        self.count = 0
        self._names = Names(model)
        self._constants: dict[Hashable, ir.Value] = {}
        self._output_places: dict[ir.Value, set[int]] = {}

    def _first_like(self, value: ir.Value, graph: ir.Graph) -> ir.Value:
        """The graph's first initializer with the same contents. Weights are not read to find out."""
        tensor = value.const_value
        if tensor is None or tensor.dtype.is_string() or tensor.size > MAX_TRACKED_ELEMENTS:
            return value
        key = graph, weights.fingerprint(tensor)
        if key not in self._constants or not self._constants[key].is_initializer():
            self._constants[key] = value
        return self._constants[key]

    def merge_initializers(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if not value.is_graph_input() and (first := self._first_like(value, graph)) is not value:
                _redirect(value, first)

    def constant(self, graph: ir.Graph, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        value = ir.Value(
            type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
        )
        if (first := self._first_like(value, graph)) is not value:
            return first
        value.name = self._names.fresh(f"{name}/folded")
        set_facts(value, Facts.of_tensor(tensor))
        graph.register_initializer(value)
        return value

    def integers(self, reader: ir.Node, numbers: Sequence[int]) -> ir.Value:
        assert reader.graph is not None
        return self.constant(reader.graph, ir.tensor(list(numbers), INT64), graphs.label(reader))

    def rewrite(
        self, node: ir.Node, op_type: str, inputs: Sequence[ir.Value], attributes: Iterable[ir.Attr] = ()
    ) -> None:
        """Make the node another standard one that has the same result."""
        before = [value for value in node.inputs if value is not None]
        node.op_type = op_type
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            graphs.set_input(node, index, value)
        node.attributes.clear()
        node.attributes.update({attribute.name: attribute for attribute in attributes})
        self.count += 1
        self.remove_dead(before)

    def replace(self, node: ir.Node, results: Sequence[ir.Value | ir.TensorProtocol]) -> None:
        """Remove the node. Its readers get the results, which are tensors or earlier values."""
        graph = node.graph
        assert graph is not None
        for old, new in zip(node.outputs, results, strict=True):
            if old.is_graph_output():
                self._replace_output(old, new, node)
            elif isinstance(new, ir.Value):
                _redirect(old, new)
            elif graphs.is_used(old):
                _redirect(old, self.constant(graph, new, old.name or ""))
        read = list(graphs.values_read(node))
        graphs.remove(node, graph)
        self.count += 1
        self.remove_dead(read)

    def _replace_output(self, old: ir.Value, result: ir.Value | ir.TensorProtocol, node: ir.Node) -> None:
        graph = node.graph
        assert graph is not None
        if isinstance(result, ir.Value) and can_become_output(result, graph):
            new = result
        else:
            if isinstance(result, ir.Value):
                source = ir.node("Identity", [result])
            else:
                source = ir.node("Constant", [], {"value": result})
            source.name, source.version = self._names.fresh(f"{old.name}/{source.op_type}"), self.opset
            [new] = source.outputs
            new.name = old.name
            set_facts(new, facts_of(result) if isinstance(result, ir.Value) else Facts.of_tensor(result))
            graph.insert_before(node, source)
        new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
        if old not in self._output_places:
            for index, value in enumerate(graph.outputs):
                self._output_places.setdefault(value, set()).add(index)
        self._output_places[new] = self._output_places.pop(old)
        for index in self._output_places[new]:
            graph.outputs[index] = new
        _redirect(old, new)

    def inline(self, node: ir.Node, branch: ir.Graph) -> list[ir.Node]:
        """Put the branch in the place of its If. Returns the nodes that now stand there."""
        graph = node.graph
        assert graph is not None
        results, nodes = list(branch.outputs), list(branch)
        for value in results:
            self._output_places.pop(value, None)
            if value.producer() is not None:
                value.shape = None  # exporters often declare a branch's outputs wrongly
        branch.outputs.clear()
        # Another subgraph may use the same names.
        for name in list(branch.initializers):
            value = branch.initializers.pop(name)
            value.name = self._names.fresh(name)
            graph.register_initializer(value)
        branch.remove(nodes)
        for inner in nodes:
            inner.name = self._names.fresh(inner.name or inner.op_type)
            for value in inner.outputs:
                value.name = self._names.fresh(value.name or f"{inner.name}/unused")
                if value.shape is not None:  # and the same dimension names for other sizes
                    value.shape = ir.Shape(dim if isinstance(dim, int) else None for dim in value.shape)
        graph.insert_before(node, nodes)
        self.replace(node, results)
        return nodes

    def remove_dead(self, values: Iterable[ir.Value]) -> None:
        graphs.remove_dead(values, is_pure)


def can_become_output(value: ir.Value, graph: ir.Graph) -> bool:
    """Whether the value is free to take the name of one of the graph's outputs."""
    node = value.producer()
    return (
        node is not None and node.graph is graph and not value.is_graph_output() and not stash.is_holder(node)
    )
