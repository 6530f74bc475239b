"""Notes in a saved model what a session would otherwise have to read the graph for."""

import json

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.operators.operator import FusedNode, fused_nodes
from opfuse.runtime.policy import reason_to_expand
from opfuse.runtime.readiness import PLAIN, READY


def _function_is_plain(model: ir.Model, node: ir.Node) -> bool:
    """Whether ONNX Runtime would recognise the node's function as the nodes that were fused.

    Casts hide a pattern from it, and so does the work for further outputs.
    """
    function = model.functions.get(node.op_identifier())
    if function is None or len(function.outputs) > 1:
        return False
    return not any(graphs.is_op(each, "Cast") for each in function)


def _runs_as_saved(fused: FusedNode) -> bool:
    """Without a kernel it needs a function, and not an overload, which older ONNX Runtimes ignore."""
    return bool(fused.operator.has_kernel) or (fused.operator.body is not None and not fused.node.overload)


def mark_if_ready(model: ir.Model) -> None:
    """Spare sessions from reading the graph, if the nodes to expand need no more than their functions."""
    for key in READY, PLAIN:
        model.metadata_props.pop(key, None)
    nodes = fused_nodes(model.graph)
    plain = [fused.node for fused in nodes if reason_to_expand(fused)]
    if nodes and all(map(_runs_as_saved, nodes)) and all(_function_is_plain(model, each) for each in plain):
        model.metadata_props[READY] = "1"
        if plain:
            model.metadata_props[PLAIN] = json.dumps([node.outputs[0].name for node in plain])
