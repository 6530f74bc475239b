"""One call of a local function: opened into the nodes of its body, and closed again if those are untouched."""

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir
from onnx_ir._cloner import Cloner

from opfuse.core.building import weights
from opfuse.core.graph import graphs
from opfuse.core.graph.names import Names

# A value's graph and name. A rewrite hands both on to the value that replaces it.
Address = tuple[ir.Graph | None, str | None]


def address(value: ir.Value | None) -> Address:
    return (None, None) if value is None else (value.graph, value.name)


def with_inner_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for graph in graphs.subgraphs(node):
            yield from graphs.all_nodes(graph)


def body_for(call: ir.Node, function: ir.Function, node_names: Names, value_names: Names) -> ir.Graph:
    """A copy of the function's body, with the call's attributes, and with names that start with the call's."""
    defaults = {name: default for name, default in function.attributes.items() if default.value is not None}
    attributes = {**defaults, **call.attributes}
    cloner = Cloner(attr_map=attributes, value_map={}, metadata_props={}, resolve_ref_attrs=True)
    body = cloner.clone_graph(function.graph)
    _give_outputs_own_nodes(body)
    prefix = graphs.label(call)
    for graph in graphs.graphs_within(body):
        graphs.map_tensors(graph, _own_tensor)
        for node in graph:
            node.name = node_names.fresh(f"{prefix}/{graphs.label(node)}")
        for value in list(graphs.defined_values(graph)):
            value.name = value_names.fresh(f"{prefix}/{value.name}")
            _forget_declaration(value, is_interface=graph is not body and _is_interface(value))
    return body


def _own_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor takes the name of the value that holds it, and the function's must keep its own."""
    if tensor.dtype.is_string():
        return tensor
    if isinstance(tensor, ir.ExternalTensor):
        return weights.reshaped(tensor, tensor.shape.numpy())
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))


def _give_outputs_own_nodes(body: ir.Graph) -> None:
    """A function may return one of its inputs, or one value twice."""
    seen = set(body.inputs)
    for index, value in enumerate(list(body.outputs)):
        if value in seen:
            copy = ir.Value(name=f"{value.name}/copy")
            body.append(ir.node("Identity", [value], outputs=[copy], name=copy.name))
            body.outputs[index] = copy
        seen.add(value)


def _is_interface(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_graph_output()


def _forget_declaration(value: ir.Value, is_interface: bool) -> None:
    """It may describe another call. Runtimes need only the types and ranks of a subgraph's interface."""
    if not is_interface:
        value.type = value.shape = value.doc_string = None
        value.metadata_props.clear()
    elif value.shape is not None:
        value.shape = ir.Shape([None] * len(value.shape))


def _swap_outputs(a: ir.Node, i: int, b: ir.Node, j: int) -> None:
    """Two nodes trade an output each. The values keep their names, declarations and readers."""
    for node, index, value in (a, i, b.outputs[j]), (b, j, a.outputs[i]):
        node._outputs = (*node._outputs[:index], value, *node._outputs[index + 1 :])
        value._producer, value._index = node, index


class OpenCall:
    """Puts `body`, from `body_for`, in the place of the call `node`."""

    def __init__(self, node: ir.Node, body: ir.Graph) -> None:
        assert node.graph is not None
        self.node, self.nodes = node, list(body)
        self._graph = node.graph
        self._arguments = [address(value) for value in node.inputs]
        # For each of the function's inputs, where the body reads it.
        self._uses = [formal.uses() for formal in body.inputs]
        for index, uses in enumerate(self._uses):
            for use in uses:
                graphs.set_input(use.node, use.idx, graphs.optional_operand(node, index))

        results = list(body.outputs)
        body.outputs.clear()
        body.remove(self.nodes)
        self._swaps: list[tuple[ir.Node, int, ir.Node, int]] = []
        for index, (output, result) in enumerate(zip(node.outputs, results, strict=False)):
            source, place = result.producer(), result.index()
            if output.name and source is not None and place is not None:
                result.replace_all_uses_with(output)
                self._swaps.append((node, index, source, place))
                _swap_outputs(*self._swaps[-1])
        self._graph.insert_before(node, self.nodes)
        graphs.remove(node, self._graph)
        self._inputs = {inner: inner.inputs for inner in with_inner_nodes(self.nodes)}

    def close(self, values: Mapping[Address, ir.Value]) -> bool:
        """Put the call back if it still does what its nodes do, and say so. The graph may then need sorting."""
        if not self._is_untouched() or (arguments := self._current_arguments(values)) is None:
            return False
        self._graph.insert_before(self.nodes[0], self.node)
        for index, argument in enumerate(arguments):
            graphs.set_input(self.node, index, argument)
        for swap in self._swaps:
            _swap_outputs(*swap)
        for node in self.nodes:
            graphs.remove(node, self._graph)
        return True

    def _is_untouched(self) -> bool:
        """Whether the nodes are all there, are connected as they were, and keep their inner values to themselves."""
        if any(node.graph is not self._graph for node in self.nodes):
            return False
        if set(with_inner_nodes(self.nodes)) != self._inputs.keys():
            return False
        from_outside = {(use.node, use.idx) for uses in self._uses for use in uses}
        for node, inputs in self._inputs.items():
            for index, (old, new) in enumerate(zip(inputs, node.inputs, strict=True)):
                if new is not old and (node, index) not in from_outside:
                    return False
        outputs = {source.outputs[place] for _, _, source, place in self._swaps}
        inner = (value for node in self.nodes for value in node.outputs if value not in outputs)
        return all(reader in self._inputs for value in inner for reader in graphs.readers(value))

    def _current_arguments(self, values: Mapping[Address, ir.Value]) -> list[ir.Value | None] | None:
        """What the body now reads for each input, since a rewrite before the call replaces its arguments."""
        arguments = []
        for old, uses in zip(self._arguments, self._uses, strict=False):
            read = {use.node.inputs[use.idx] for use in uses}
            if len(read) > 1 or any(value and value.producer() in self._inputs for value in read):
                return None
            # An argument that the body ignores may be gone altogether.
            arguments.append(read.pop() if read else values.get(old))
        return arguments
