"""ONNX's own inference, one node at a time, for operators that have no rule of ours."""

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import Facts
from opfuse.core.inference import trust
from opfuse.core.inference.call import Call, NotKnownError


@functools.cache
def _schema(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def _to_type(facts: Facts, names: dict[Dim, str]) -> onnx.TypeProto:
    if facts.container is not None:
        return facts.container
    if facts.dtype is None:
        raise NotKnownError
    sizes = [d if isinstance(d, int) else names.setdefault(d, f"d{len(names)}") for d in facts.shape or ()]
    return onnx.helper.make_tensor_type_proto(facts.dtype, None if facts.shape is None else sizes)


def _from_type(proto: onnx.TypeProto, by_name: Mapping[str, Dim]) -> Facts:
    unknown = dims.disputed if any(map(dims.is_disputed, by_name.values())) else dims.unknown
    if not proto.HasField("tensor_type"):
        # The names mean nothing to the next node.
        inner = proto
        while inner.WhichOneof("value") in ("sequence_type", "optional_type"):
            inner = getattr(inner, str(inner.WhichOneof("value"))).elem_type
        for dim in inner.tensor_type.shape.dim:
            dim.ClearField("dim_param")
        return Facts(container=proto if proto.WhichOneof("value") else None)
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else by_name.get(dim.dim_param) or unknown()
        for dim in tensor.shape.dim
    )
    dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
    return Facts(dtype, shape if tensor.HasField("shape") else None)


def infer_with_onnx(call: Call, domain: str, opsets: Mapping[str, int]) -> list[Facts]:
    schema = _schema(domain, call.op_type, opsets[domain])
    if schema is None:
        raise NotKnownError
    inputs = ["" if facts is None else f"i{index}" for index, facts in enumerate(call.inputs)]
    outputs = [f"o{index}" for index in range(call.output_count)]
    node = onnx.NodeProto(op_type=call.op_type, domain=domain, input=inputs, output=outputs)
    for name, attribute in call.attributes.items():
        node.attribute.append(ir.serde.serialize_attribute(attribute))
        node.attribute[-1].name = name

    names: dict[Dim, str] = {}
    present = {name: facts for name, facts in zip(inputs, call.inputs, strict=True) if facts is not None}
    types = {name: _to_type(facts, names) for name, facts in present.items()}
    data = {
        name: onnx.numpy_helper.from_array(facts.elements, name)
        for name, facts in present.items()
        if facts.elements is not None and facts.elements.dtype != object
    }
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        raise NotKnownError from None
    by_name = {name: dim for dim, name in names.items()}
    claims = [_from_type(found.get(name, onnx.TypeProto()), by_name) for name in outputs]
    return [trust.believed(call, domain, claim, output) for output, claim in enumerate(claims)]
