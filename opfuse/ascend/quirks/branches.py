"""What the branches of an If can reach. The cures edit the branches in place."""

from collections.abc import Mapping

import onnx_ir as ir

from opfuse.ascend.quirks.definition import limit
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of, set_facts
from opfuse.core.graph.names import Names
from opfuse.core.io.saving import MIN_EXTERNAL_BYTES


def _unseen_captures(branch: ir.Graph) -> list[ir.Value]:
    """The outer values that a branch needs, but that are no input of its own nodes, where the parser looks."""
    inner = list(graphs.graphs_within(branch))
    seen = {value for node in branch for value in node.inputs}
    needed = [value for node in branch for value in graphs.values_read(node)]
    needed += [value for graph in inner for value in graph.outputs]
    defined = {value for graph in inner for value in graphs.defined_values(graph)}
    return [value for value in dict.fromkeys(needed) if value not in seen and value not in defined]


def _stored(branch: ir.Graph) -> dict[ir.Value, ir.TensorProtocol]:
    """A branch's initializers and Constants."""
    found = {value: value.const_value for value in branch.initializers.values()}
    for node in branch:
        if graphs.is_op(node, "Constant"):
            found[node.outputs[0]] = node.attributes.get_tensor("value")
    return {value: tensor for value, tensor in found.items() if tensor is not None}


def _has_external_data(node: ir.Node) -> bool:
    tensors = (tensor for branch in graphs.subgraphs(node) for tensor in _stored(branch).values())
    return any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)


limit(
    "If",
    lambda node: any(map(_unseen_captures, graphs.subgraphs(node))),
    "the parser finds an outer value only if a node of the branch itself reads it",
    "pass the value through an Identity in the branch",
)
limit(
    "If",
    _has_external_data,
    "the parser finds external data only in the main graph",
    "move the branch's weights to the main graph",
)


def _copy(value: ir.Value, names: Names) -> ir.Node:
    node = ir.Node("", "Identity", [value], name=names.fresh(f"{value.name}/Identity"))
    copy = node.outputs[0]
    copy.name, copy.type, copy.shape = names.fresh(f"{value.name}/copy"), value.type, value.shape
    set_facts(copy, facts_of(value))
    return node


def _prepend(branch: ir.Graph, node: ir.Node) -> None:
    if len(branch):
        branch.insert_before(branch[0], node)
    else:
        branch.append(node)


def _hoist_weights(branch: ir.Graph, main: ir.Graph, names: Names) -> None:
    """Any tensor of this size may be saved as external data."""
    for value, tensor in _stored(branch).items():
        if tensor.dtype.is_string() or tensor.nbytes < MIN_EXTERNAL_BYTES:
            continue
        weight = ir.Value(name=names.fresh(value.name or "weight"), const_value=tensor)
        set_facts(weight, facts_of(value))
        main.register_initializer(weight)
        copy = _copy(weight, names)
        copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
        _prepend(branch, copy)
        value.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
        if (constant := value.producer()) is not None:
            graphs.remove(constant, branch)
        else:
            del branch.initializers[value.name or ""]


def _show_captures(branch: ir.Graph, names: Names) -> None:
    for value in _unseen_captures(branch):
        copy = _copy(value, names)
        for graph in graphs.graphs_within(branch):
            for index in [place for place, each in enumerate(graph.outputs) if each is value]:
                graph.outputs[index] = copy.outputs[0]
        inside = set(graphs.all_nodes(branch))
        for reader, index in value.uses():
            if reader in inside:
                graphs.set_input(reader, index, copy.outputs[0])
        _prepend(branch, copy)


def link_returned_values(graph: ir.Graph, names: Names, outer: Mapping[str | None, ir.Value]) -> None:
    """A subgraph that returns an outer value is loaded with only its name. An Identity ties the two together."""
    own = {value.name: value for value in graphs.defined_values(graph)}
    for index, value in enumerate(list(graph.outputs)):
        if value.name not in own and value.name in outer:
            graph.append(copy := _copy(outer[value.name], names))
            graph.outputs[index] = copy.outputs[0]
    for node in graph:
        for inner in graphs.subgraphs(node):
            link_returned_values(inner, names, {**outer, **own})


def mend(model: ir.Model, names: Names) -> None:
    link_returned_values(model.graph, names, {})
    choices = [node for node in graphs.all_nodes(model.graph) if graphs.is_op(node, "If")]
    # The innermost go first, since each Identity is a capture for the branch around it.
    for node in reversed(choices):
        for branch in graphs.subgraphs(node):
            _hoist_weights(branch, model.graph, names)
            _show_captures(branch, names)
