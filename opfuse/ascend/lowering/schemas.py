"""Whether a node is valid, and means the same, under another opset's schema."""

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from opfuse.ascend.lowering.forms import NoFormError
from opfuse.core.graph.facts import dtype_name, dtype_of, facts_of

# Changes of meaning that a schema states only in its prose are known up to this opset.
_KNOWN_UP_TO = 29
# These matter only to dtypes that came with them, and the dtypes are checked.
_FOR_NEW_DTYPES = {"saturate", "round_mode"}
# At these opsets an operator's defaults began to give other results, so only its body will do.
_REDEFINED = {"HammingWindow": 29, "MeanVarianceNormalization": 29}


@functools.cache
def schema_of(op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def is_unchanged(op_type: str, source: int, target: int) -> bool:
    old, new = schema_of(op_type, source), schema_of(op_type, target)
    return old is not None and new is not None and old.since_version == new.since_version


def defaults(schema: OpSchema) -> dict[str, ir.Attr]:
    given = (each.default_value for each in schema.attributes.values())
    return {each.name: ir.serde.deserialize_attribute(each) for each in given if each.name}


def _means_nothing(attribute: ir.Attr, default: ir.Attr | None) -> bool:
    """Whether an attribute asks for what the operator did before it had that attribute."""
    if attribute.name == "dilations":
        return all(each == 1 for each in attribute.value)
    return attribute.name in _FOR_NEW_DTYPES or (default is not None and attribute.value == default.value)


def _is_lost_choice(attribute: ir.Attr, old: OpSchema, new: OpSchema) -> bool:
    """A text attribute's choices are listed only in its description."""
    before, now = old.attributes.get(attribute.name), new.attributes.get(attribute.name)
    if attribute.type != ir.AttributeType.STRING or before is None or now is None:
        return False
    return before.description != now.description and attribute.value not in re.findall(
        r"\w+", now.description
    )


def relabelled(node: ir.Node, source: int, target: int) -> dict[str, Any]:
    """The attributes with which the node means in `target` what it did in `source`."""
    old, new = schema_of(node.op_type, source), schema_of(node.op_type, target)
    if old is None or new is None or new.deprecated:
        raise NoFormError(f"opset {target} has no such operator")
    if old.since_version > _KNOWN_UP_TO and old.doc != new.doc:
        raise NoFormError(f"opset {old.since_version} changed the operator, and opfuse does not know how")
    if target < _REDEFINED.get(node.op_type, 0) <= source:
        raise NoFormError(f"in opset {target} it gives other results")
    old_defaults, new_defaults = defaults(old), defaults(new)
    kept = {}
    for name, attribute in node.attributes.items():
        if _is_lost_choice(attribute, old, new):
            raise NoFormError(f"opset {target} has no `{name}` of `{attribute.value}`")
        if name in new.attributes:
            kept[name] = attribute
        elif not _means_nothing(attribute, old_defaults.get(name)):
            raise NoFormError(f"opset {target} has no attribute `{name}`")
    for name, default in old_defaults.items():
        if name in new_defaults and default.value != new_defaults[name].value:
            kept.setdefault(name, default)
    return kept


def _slots(
    values: Sequence[ir.Value | None], formals: Sequence[OpSchema.FormalParameter], target: int
) -> Iterator[tuple[ir.Value, OpSchema.FormalParameter]]:
    is_variadic = bool(formals) and formals[-1].option == OpSchema.FormalParameterOption.Variadic
    for index, value in enumerate(values):
        if value is None or value.name == "":
            continue
        if index >= len(formals) and not is_variadic:
            raise NoFormError(f"in opset {target} it has fewer inputs or outputs")
        yield value, formals[min(index, len(formals) - 1)]


def _spelled(proto: onnx.TypeProto) -> str:
    """A type as schemas list it."""
    if proto.HasField("sequence_type"):
        return f"seq({_spelled(proto.sequence_type.elem_type)})"
    if proto.HasField("optional_type"):
        return f"optional({_spelled(proto.optional_type.elem_type)})"
    return _tensor(ir.DataType(proto.tensor_type.elem_type))


def _tensor(dtype: ir.DataType) -> str:
    return f"tensor({dtype.name.lower()})"


def require_valid(node: ir.Node, source: int, target: int, dtypes_in_use: Collection[ir.DataType]) -> None:
    """Hold the operands against the target's schema. An unknown dtype may be any that the model uses."""
    old, new = schema_of(node.op_type, source), schema_of(node.op_type, target)
    if new is None or new.deprecated:
        raise NoFormError(f"opset {target} has no {node.op_type}")
    if sum(value is not None for value in node.inputs) < new.min_input:
        raise NoFormError(f"in opset {target} it needs more inputs")
    was_allowed = {each.name: each.types for each in (*old.inputs, *old.outputs)} if old else {}
    bound: dict[str, ir.DataType] = {}
    for value, formal in (
        *_slots(node.inputs, new.inputs, target),
        *_slots(node.outputs, new.outputs, target),
    ):
        dtype, container = dtype_of(value), facts_of(value).container
        if container is not None:
            if _spelled(container) not in formal.types:
                raise NoFormError(f"{node.op_type} of opset {target} takes no {_spelled(container)}")
        elif dtype is None:
            lost = set(was_allowed.get(formal.name, ())) - set(formal.types)
            if any(_tensor(each) in lost for each in dtypes_in_use):
                raise NoFormError(
                    f"the dtype of its `{formal.name}` is unknown, and opset {target} takes fewer"
                )
        elif _tensor(dtype) not in formal.types:
            raise NoFormError(f"{node.op_type} of opset {target} takes no {dtype_name(dtype)}")
        elif formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
            raise NoFormError(f"{node.op_type} of opset {target} does not mix these dtypes")
