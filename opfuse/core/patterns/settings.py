"""A node's settings however they are spelled: as attributes, as constant inputs, or by default."""

import functools
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.inference.call import GIVE_UP, Call
from opfuse.core.operators.operator import DOMAIN, OPERATORS
from opfuse.core.patterns import views

_SOFTMAXES = "Softmax", "LogSoftmax", "Hardmax"


@functools.cache
def _schema(op_type: str, opset: int | None) -> tuple[list[str], dict[str, Any]]:
    """The names of a standard operator's inputs, and its attributes' defaults."""
    try:
        schema = onnx.defs.get_schema(op_type, opset or onnx.defs.onnx_opset_version())
    except onnx.defs.SchemaError:
        return [], {}
    given = [each.default_value for each in schema.attributes.values() if each.default_value.name]
    defaults = {each.name: ir.serde.deserialize_attribute(each).value for each in given}
    return [each.name for each in schema.inputs], defaults


def setting(node: ir.Node, name: str) -> Any:
    """An attribute, or the constant input that other opsets have in its place, or its default. None if unknown."""
    if name == "axes" and node.op_type.startswith("Reduce"):
        try:
            return Call.of(node).reduced_axes()
        except GIVE_UP:
            return None
    if name == "perm" and facts_of(graphs.operand(node, 0)).rank is not None:
        return views.permutation(node)
    if name in node.attributes:
        found = node.attributes[name].value
    elif node.domain == DOMAIN:
        found = next((each.default for each in OPERATORS[node.op_type].attributes if each.name == name), None)
    else:
        inputs, defaults = _schema(node.op_type, node.version)
        given = graphs.optional_operand(node, inputs.index(name)) if name in inputs else None
        elements = None if given is None else facts_of(given).elements
        found = defaults.get(name) if elements is None else elements.tolist()
    return list(found) if isinstance(found, tuple) else found


def axes_from_end(node: ir.Node, axes: Any) -> list[int] | None:
    """One axis or several as negative numbers, which broadcasting does not change. None if that is not known."""
    is_new_axis = node.op_type == "Unsqueeze"
    rank = facts_of(node.outputs[0] if is_new_axis else graphs.operand(node, 0)).rank
    listed = axes if isinstance(axes, list) else [axes]
    if not rank or not all(isinstance(axis, int) and -rank <= axis < rank for axis in listed):
        return None
    found = [axis % rank - rank for axis in listed]
    if node.op_type in _SOFTMAXES and (node.version or 13) < 13:
        return list(range(found[0], 0))  # these span all the later axes too
    return found if node.op_type in ("Slice", "Pad", "Resize") else sorted(found)


def has_setting(node: ir.Node, name: str, wanted: Any) -> bool:
    actual = setting(node, name)
    wanted = list(wanted) if isinstance(wanted, tuple) else wanted
    if name in ("axis", "axes"):
        actual, wanted = axes_from_end(node, actual), axes_from_end(node, wanted)
    elif isinstance(wanted, float) and actual == float(np.float32(wanted)):
        return True
    return actual is not None and bool(actual == wanted)


def only_axis(node: ir.Node, name: str) -> int | None:
    """The one axis that the node works along, counted from the end."""
    axes = axes_from_end(node, setting(node, name))
    return axes[0] if axes is not None and len(axes) == 1 else None
