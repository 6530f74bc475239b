"""Walking graphs, and naming their parts in messages.

These run dozens of times for each node, so they read onnx-ir's fields where a property would cost a call.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from opfuse.errors import OpfuseError

_NODE_OF_USE = operator.itemgetter(0)
_HOLD_GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_HOLD_TENSORS = ir.AttributeType.TENSOR, ir.AttributeType.TENSORS


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    return iter(_subgraphs(node))


def _subgraphs(node: ir.Node) -> Sequence[ir.Graph]:
    found: tuple[ir.Graph, ...] = ()
    for attribute in node._attributes.data.values():
        if attribute._type in _HOLD_GRAPHS and not attribute.is_ref():
            is_one = attribute.type == ir.AttributeType.GRAPH
            found += (attribute.as_graph(),) if is_one else tuple(attribute.as_graphs())
    return found


def graphs_within(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph and then every graph nested in it. The caller may edit each before the walk goes on."""
    yield graph
    for node in graph:
        for inner in _subgraphs(node):
            yield from graphs_within(inner)


def roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def map_tensors(graph: ir.Graph, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Pass each of one graph's initializers and tensor attributes through `change`."""
    for value in graph.initializers.values():
        if value.const_value is not None:
            value.const_value = change(value.const_value)
    for node in graph:
        for name, old in node.attributes.data.items():
            if old.type not in _HOLD_TENSORS or old.is_ref():
                continue
            if old.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, change(old.value), old.doc_string)
            else:
                node.attributes[name] = ir.AttrTensors(name, list(map(change, old.value)), old.doc_string)


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    inner: list[ir.Graph] = []
    for node in graph:
        yield node
        inner += _subgraphs(node)
    for each in inner:
        yield from all_nodes(each)


def defined_values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    yield from (value for node in graph for value in node._outputs if value._name)


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and all that its subgraphs read."""
    read = list(filter(None, node._inputs))
    for graph in _subgraphs(node):
        for inner in graph:
            read += values_read(inner)
    return iter(read)


def operand(node: ir.Node, index: int) -> ir.Value:
    value = optional_operand(node, index)
    if value is None:
        raise OpfuseError(f"{describe(node)} lacks its input {index}: the model is not valid ONNX")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    inputs = node._inputs
    return inputs[index] if index < len(inputs) else None


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these standard operators."""
    return node is not None and node._op_type in op_types and node._domain == ""


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The value's producer, if it is one of these standard operators."""
    node = None if value is None else value._producer
    return node if node is not None and node._op_type in op_types and node._domain == "" else None


def is_used(value: ir.Value) -> bool:
    # `uses()` copies them all, which is quadratic for a weight that thousands of sites share.
    return bool(value._uses) or value.is_graph_output()


def readers(value: ir.Value) -> Iterator[ir.Node]:
    """The node of each use. Unlike `consumers()` this copies nothing, so the graph must not change meanwhile."""
    return map(_NODE_OF_USE, value._uses)


def use_count(value: ir.Value) -> int:
    return len(value._uses)


def label(node: ir.Node) -> str:
    """The node's name. Exporters often leave it empty; then its first output stands in."""
    if node.name:
        return node.name
    for value in node.outputs:
        if value.name:
            return value.name
    return ""


def describe(node: ir.Node) -> str:
    return f"{node.op_type} '{label(node)}'"


def sort(graph: ir.Graph) -> None:
    """Put every graph's nodes in an order that can run, keeping the stored one where it can."""
    for each in graphs_within(graph):
        nodes = list(each)
        index = {node: i for i, node in enumerate(nodes)}
        edges = [
            (index[source], i)
            for i, node in enumerate(nodes)
            for value in values_read(node)
            if (source := value.producer()) in index
        ]
        if all(source < reader for source, reader in edges):
            continue
        import networkx as nx  # slow to import, and most models are already in order

        order = nx.DiGraph(edges)
        order.add_nodes_from(range(len(nodes)))
        try:
            each.extend([nodes[i] for i in nx.lexicographical_topological_sort(order)])
        except nx.NetworkXUnfeasible:
            cycle = [describe(nodes[edge[0]]) for edge in nx.find_cycle(order)]
            shown = " -> ".join([*cycle[:8], cycle[0] if len(cycle) <= 8 else "..."])
            raise OpfuseError(f"the graph has a cycle, so it cannot run: {shown}") from None


def reorder(graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    """Put all the graph's nodes in this order. `Graph.extend` would take each out and adopt it anew."""
    graph._nodes = type(graph._nodes)(nodes)


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    # `replace_input_with` visits every input in Python, and a Sum may have thousands that each change in turn.
    if (old := node.inputs[index]) is not None:
        old._remove_usage(node, index)
    node._inputs = (*node._inputs[:index], value, *node._inputs[index + 1 :])
    if value is not None:
        value._add_usage(node, index)
    if old is not None:
        node._drop_sharding_for_value(old)


def disconnect(node: ir.Node) -> None:
    """Stop a node, and the nodes of its subgraphs, from reading anything."""
    inputs, node._inputs = node._inputs, (None,) * len(node._inputs)
    for index, value in enumerate(inputs):
        if value is not None:
            value._remove_usage(node, index)
            node._drop_sharding_for_value(value)
    for graph in _subgraphs(node):
        for inner in graph:
            disconnect(inner)


def remove(node: ir.Node, graph: ir.Graph) -> None:
    """Take out a node that nothing reads. `Graph.remove` would go through all the graph's outputs each time."""
    disconnect(node)
    node.graph = None
    graph._nodes.remove(node)


def remove_dead(
    values: Iterable[ir.Value], is_pure: Callable[[ir.Node], bool]
) -> dict[ir.Node, list[ir.Value]]:
    """Remove those of the values that nothing reads, and the pure nodes that only they needed.

    Gives each removed node with the values that it read.
    """
    removed, pending = {}, list(values)
    while pending:
        value = pending.pop()
        node, graph = value.producer(), value.graph
        if graph is None or is_used(value):
            continue
        if node is None:
            if value.is_initializer() and not value.is_graph_input():
                del graph.initializers[value.name or ""]
        elif node.graph is not None and not any(map(is_used, node.outputs)) and is_pure(node):
            removed[node] = list(values_read(node))
            pending.extend(removed[node])
            remove(node, graph)
    return removed
