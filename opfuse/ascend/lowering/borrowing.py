"""Forms that ONNX itself supplies: an operator's function body, and its version converter's result."""

from collections.abc import Callable, Iterable, Mapping

import onnx
import onnx.version_converter
import onnx_ir as ir

from opfuse.ascend.lowering import schemas
from opfuse.ascend.lowering.forms import NoFormError, Results, need_dtype
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of, shape_of


def _alone(node: ir.Node, is_wanted: Callable[[ir.Value], object]) -> onnx.NodeProto:
    """The node by itself, with plain names. Of its outputs it has the first, and those that are wanted."""
    inputs = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
    outputs = [f"out{i}" if i == 0 or is_wanted(value) else "" for i, value in enumerate(node.outputs)]
    while not outputs[-1]:
        outputs.pop()
    attributes = map(ir.serde.serialize_attribute, node.attributes.values())
    return onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=attributes)


def _type(value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = shape_of(value)
    sizes = None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]
    return onnx.helper.make_tensor_type_proto(need_dtype(value), sizes)


def _replay(
    b: Builder,
    protos: Iterable[onnx.NodeProto],
    values: dict[str, ir.Value | None],
    arguments: Mapping[str, ir.Attr],
) -> None:
    """Build these nodes on the named values, and add their outputs to those."""
    for proto in protos:
        attributes = {}
        for each in proto.attribute:
            if each.type in (each.GRAPH, each.GRAPHS):
                raise NoFormError(f"ONNX's own form for it needs {proto.op_type}")
            if not each.ref_attr_name:
                attributes[each.name] = ir.serde.deserialize_attribute(each)
            elif (given := arguments.get(each.ref_attr_name)) is not None:
                attributes[each.name] = ir.Attr(each.name, given.type, given.value)
        inputs = [values.get(name) for name in proto.input]
        if proto.op_type == "CastLike" and inputs[0] and inputs[1] and dtype_of(inputs[1]):
            values[proto.output[0]] = b.cast(inputs[0], dtype_of(inputs[1]))
            continue
        node = b.node(proto.domain, proto.op_type, inputs, attributes, len(proto.output))
        values.update((name, value) for name, value in zip(proto.output, node.outputs, strict=True) if name)


def body_opset(op_type: str, opset: int) -> int | None:
    """The opset in which ONNX writes this operator's body, if it has one."""
    schema = schemas.schema_of(op_type, opset)
    if schema is None:
        return None
    versions: list[int] = [
        *schema.function_opset_versions,  # type: ignore[attr-defined]
        *schema.context_dependent_function_opset_versions,  # type: ignore[attr-defined]
    ]
    return min(versions, default=None)


def function_body(b: Builder, node: ir.Node, opset: int) -> Results:
    """The builder must be of the body's opset."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [_type(value).SerializeToString() for value in node.inputs]
        try:
            content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                b.opset, _alone(node, graphs.is_used).SerializeToString(), types
            )
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise NoFormError(f"ONNX has no body for it ({error})") from error
    else:
        content = schema.get_function_with_opset_version(b.opset)  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(content)
    if not function.node:
        raise NoFormError("ONNX has no body for these operands")
    values = dict(zip(function.input, node.inputs, strict=False))
    _replay(b, function.node, values, {**schemas.defaults(schema), **node.attributes})
    return [values.get(name) for name in function.output]


def raised(b: Builder, node: ir.Node, opset: int) -> Results:
    """The node in the builder's newer opset. The converter sees this node alone, so no weight is read."""
    proto = _alone(node, lambda value: value.name)
    values: dict[str, ir.Value | None] = dict(zip(proto.input, node.inputs, strict=True))
    inputs = [onnx.helper.make_value_info(name, _type(value)) for name, value in values.items() if name]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([proto], "alone", inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    try:
        graph = onnx.version_converter.convert_version(model, b.opset).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise NoFormError(f"ONNX's converter refuses it ({str(error).rpartition('failed: ')[2]})") from error
    values.update((each.name, b.stored(ir.serde.deserialize_tensor(each))) for each in graph.initializer)
    _replay(b, graph.node, values, {})
    results = iter(graph.output)
    return [values[next(results).name] if name else None for name in proto.output]
