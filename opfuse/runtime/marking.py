"""Notes in a saved model what a session would otherwise have to read the graph for."""

import json

import onnx_ir as ir

from opfuse.core.graph.facts import FLOAT32, dtype_of
from opfuse.core.operators.operator import fused_nodes
from opfuse.custom_ops.scale import SCALE
from opfuse.runtime.policy import reason_to_expand
from opfuse.runtime.readiness import PLAIN, READY


def mark_if_ready(model: ir.Model) -> None:
    """Spare sessions from reading the graph, if the nodes to expand need no more than their functions."""
    for key in READY, PLAIN:
        model.metadata_props.pop(key, None)
    nodes = fused_nodes(model.graph)
    plain = [fused.node for fused in nodes if reason_to_expand(fused)]
    if any(
        not fused.operator.built_in and (fused.operator.body is None or fused.node.overload)
        for fused in nodes
    ):
        return
    # In 16 bits the function has Casts, which would hide the pattern from ONNX Runtime.
    if nodes and all(
        node.op_type == SCALE.name and node.graph is model.graph and dtype_of(node.outputs[0]) == FLOAT32
        for node in plain
    ):
        model.metadata_props[READY] = "1"
        if plain:
            model.metadata_props[PLAIN] = json.dumps([node.outputs[0].name for node in plain])
