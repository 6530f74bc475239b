"""Notes in a saved model what a session would otherwise have to read the graph for."""

import json

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.facts import Facts, set_facts
from opfuse.core.operators.operator import FusedNode, fused_nodes
from opfuse.runtime.policy import plugins_expression, reason_to_expand
from opfuse.runtime.readiness import PLAIN, READY


def _formal(facts: Facts) -> ir.Value:
    """Like a function's input, it has only a dtype and a rank."""
    value = ir.Value()
    set_facts(value, Facts(facts.dtype, tuple(dims.unknown() for _ in facts.shape or ())))
    return value


def _function_is_plain(model: ir.Model, fused: FusedNode) -> bool:
    """Whether the node's function has the very nodes that ONNX Runtime should get. In 16 bits, Casts may differ."""
    function = model.functions.get(fused.node.op_identifier())
    if function is None or fused.operator.plain_nodes is None:
        return function is not None
    b = Builder(model.opset_imports[""])
    operands = [None if facts is None else _formal(facts) for facts in fused.input_facts]
    fused.operator.call("plain_nodes", b, *operands, **fused.attributes)
    return [node.op_type for node in b.nodes] == [
        node.op_type for node in function if node.op_type != "Constant"
    ]


def _runs_as_saved(fused: FusedNode, opset: int) -> bool:
    """Without a kernel it needs a function, and not an overload, which older ONNX Runtimes ignore."""
    if fused.operator.has_kernel:
        return True
    return (
        fused.operator.body is not None and not fused.node.overload and not plugins_expression(fused, opset)
    )


def mark_if_ready(model: ir.Model) -> None:
    """Spare sessions from reading the graph, if the nodes to expand need no more than their functions."""
    for key in READY, PLAIN:
        model.metadata_props.pop(key, None)
    nodes = fused_nodes(model.graph)
    plain = [fused for fused in nodes if reason_to_expand(fused)]
    one_per_function = {fused.node.op_identifier(): fused for fused in plain}
    if not nodes or not all(_runs_as_saved(fused, model.opset_imports.get("", 1)) for fused in nodes):
        return
    if all(_function_is_plain(model, fused) for fused in one_per_function.values()):
        model.metadata_props[READY] = "1"
        if plain:
            names = [value.name for fused in plain for value in fused.node.outputs if value.name]
            model.metadata_props[PLAIN] = json.dumps(names)
