"""Where ONNX Runtime's own optimiser beats a fused node, which would only stand in its way."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.expressions import Expression, reading
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import BFLOAT16, facts_of
from opfuse.core.operators.operator import OPERATORS, FusedNode, fused_nodes
from opfuse.core.rules import bodies
from opfuse.errors import OpfuseError

_ELEMENTWISE = "Elementwise"


def reason_to_expand(fused: FusedNode) -> str | None:
    """Why plain nodes would run faster in ONNX Runtime, if they would."""
    if fused.operator.cpu_objection is None or not fused.is_typed:
        return None
    # ONNX Runtime has no bfloat16 arithmetic of its own.
    if any(facts and facts.dtype == BFLOAT16 for facts in fused.input_facts):
        return None
    match fused.operator.call("cpu_objection", fused):
        case [str() | None as reason]:
            return reason
    raise OpfuseError(f"{fused.operator.name}: its cpu_objection must return a reason or None")


def _lower(b: Builder, fused: FusedNode) -> Sequence[ir.Value] | None:
    if not reason_to_expand(fused):
        return None
    operator = fused.operator
    if operator.plain_nodes is None:
        return bodies.body(b, fused)
    results = operator.call("plain_nodes", b, *fused.inputs, **fused.attributes)
    expected = operator.check(fused.input_facts, fused.attributes)
    if not all(isinstance(each, ir.Value) for each in results) or any(
        map(graphs.is_used, fused.node.outputs[len(results) :])
    ):
        raise OpfuseError(f"{operator.name}: its plain_nodes must give a value for each output that is read")
    for slot, result, facts in zip(operator.outputs, results, expected, strict=False):
        operator.require_like("plain_nodes", slot, facts_of(result), facts)
    return results


def plugins_expression(fused: FusedNode, opset: int) -> Expression | None:
    """The expression of a plugin's node, if its body is elementwise."""
    if fused.operator.built_in:
        return None
    return reading.read_body(fused.operator, fused.input_facts, fused.attributes, opset)


def _as_elementwise(b: Builder, fused: FusedNode) -> Sequence[ir.Value] | None:
    expression = plugins_expression(fused, b.opset)
    if expression is None:
        return None
    return b.fused(OPERATORS[_ELEMENTWISE], *filter(None, fused.inputs), expression=str(expression))


def use_elementwise_kernel(model: ir.Model) -> int:
    """Give the kernel of expressions to plugins' nodes whose bodies are elementwise, and say to how many."""
    has_plugins = any(not fused.operator.built_in for fused in fused_nodes(model.graph))
    return bodies.expand(model, _as_elementwise) if has_plugins and OPERATORS[_ELEMENTWISE].built_in else 0


def expand_where_faster(model: ir.Model) -> int:
    """Turn such nodes back into the plain ones that ONNX Runtime recognises, and say how many."""
    return bodies.expand(model, _lower)
