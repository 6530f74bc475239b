"""From the fused nodes that `prepare` left to `NPU*` nodes."""

import itertools

import onnx
import onnx_ir as ir

from opfuse.core.io import protos
from opfuse.core.operators.operator import DOMAIN, OPERATORS
from opfuse.errors import OpfuseError


def _value_names(model: onnx.ModelProto) -> set[str]:
    names = {name for node in protos.nodes(model) for name in node.output}
    for graph in protos.graphs(model):
        names.update(value.name for value in graph.input)
        names.update(tensor.name for tensor in graph.initializer)
    return names


def rename(model: onnx.ModelProto) -> None:
    """ONNX's checker refuses the result, since the nodes are in the default domain."""
    taken = _value_names(model)
    unused_names = (name for index in itertools.count() if (name := f"npu_unread_{index}") not in taken)
    for node in protos.nodes(model):
        if node.domain != DOMAIN:
            continue
        operator = OPERATORS[node.op_type]
        plugin = operator.npu_plugin
        if plugin is None:
            raise OpfuseError(f"ATC has no parser plugin of its own for {operator.name} '{node.name}'")
        # A plugin's defaults are not the operator's, so every attribute is written.
        given = {each.name: ir.serde.deserialize_attribute(each).value for each in node.attribute}
        values = operator.complete(given)
        read = [
            each.stored(values[each.name]) for each in operator.attributes if each.name in plugin.attributes
        ]
        node.ClearField("attribute")
        node.attribute.extend(map(ir.serde.serialize_attribute, read))

        node.op_type = plugin.op_type
        node.ClearField("domain")
        node.ClearField("overload")
        while node.input and not node.input[-1]:
            node.input.pop()
        node.output.extend([""] * (len(operator.outputs) - len(node.output)))
        node.output[:] = [name or next(unused_names) for name in node.output]
