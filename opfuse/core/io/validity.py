"""Refuses a damaged ModelProto, so that the code behind the loader can rely on what ONNX promises.

This is narrower than onnx.checker, which also refuses models that runtimes take.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx import AttributeProto, TensorProto

from opfuse.core import wire
from opfuse.core.io import protos
from opfuse.errors import OpfuseError, counted

_DTYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}
_MAX_SIZE = 2**63 - 1
_MAX_RANK = 64


def check(model: onnx.ModelProto) -> None:
    for message, texts in protos.messages(model):
        for field, text in texts:
            if isinstance(text, bytes):  # protobuf's way to say that it could not decode
                owner = message.DESCRIPTOR.name.removesuffix("Proto")
                raise OpfuseError(f"the text {text[:60]!r} ({owner}.{field}) is not UTF-8; export it again")
        if isinstance(message, TensorProto):
            _check_tensor(message)
    opset = _standard_opset(model.opset_import)
    for graph in protos.graphs_under(model.graph):
        _check_graph(graph, opset)
    for function in model.functions:
        own = _standard_opset(function.opset_import)
        for node in function.node:
            _check_node(node, own)
        for graph in protos.graphs_under(function):
            _check_graph(graph, own)


def _standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    """0 if there is none whose operators the installed onnx knows."""
    version = {each.domain or "ai.onnx": each.version for each in imports}.get("ai.onnx", 0)
    return version if 0 < version <= onnx.defs.onnx_opset_version() else 0


def byte_size(tensor: TensorProto) -> int:
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def misfit(tensor: TensorProto) -> OpfuseError:
    return OpfuseError(f"the data of tensor '{tensor.name}' does not fit its shape; export it again")


def _check_tensor(tensor: TensorProto) -> None:
    if tensor.data_type not in _DTYPES:
        raise OpfuseError(f"the tensor '{tensor.name}' has no known dtype; export it again, or upgrade onnx")
    dims, dtype = list(tensor.dims), ir.DataType(tensor.data_type)
    if len(dims) > _MAX_RANK or min(dims, default=0) < 0 or 16 * math.prod(filter(None, dims)) > _MAX_SIZE:
        raise OpfuseError(f"the tensor '{tensor.name}' has the impossible shape {dims[:_MAX_RANK]}")
    count = math.prod(dims)
    if dtype.is_string():
        fits = len(tensor.string_data) == count and not protos.is_external(tensor)
    elif protos.is_external(tensor):
        place = protos.external_entries(tensor)
        # Another file is checked when it is opened.
        fits = place.get("location") != wire.OWN_FILE or int(place["length"]) == byte_size(tensor)
    elif tensor.HasField("raw_data"):
        fits = len(tensor.raw_data) == byte_size(tensor)
    else:
        # An entry holds one element, half of a complex one, or a byte of packed ones.
        entries = 2 * count if "COMPLEX" in dtype.name else min(count, byte_size(tensor))
        stored = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
        fits = stored == entries or (8 % dtype.bitwidth != 0 and dtype.bitwidth < 8)
    if not fits:
        raise misfit(tensor)


def _check_graph(graph: onnx.GraphProto, opset: int) -> None:
    for kind, entries in (
        ("an input", graph.input),
        ("an output", graph.output),
        ("a weight", graph.initializer),
    ):
        if not all(each.name for each in entries):
            raise OpfuseError(f"{kind} of the graph '{graph.name}' has no name")
    seen = set()
    for each in graph.input:
        if each.name in seen:
            raise OpfuseError(f"the graph '{graph.name}' has two inputs called '{each.name}'")
        seen.add(each.name)
    for node in graph.node:
        _check_node(node, opset)


class _Signature(NamedTuple):
    input_counts: range
    # For each input, whether it may not be blank.
    needed_inputs: list[bool]
    attribute_types: dict[str, int]
    needed_attributes: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _signature(op_type: str, opset: int) -> _Signature | None:
    if not opset or not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        [each.option == onnx.defs.OpSchema.FormalParameterOption.Single for each in schema.inputs],
        {name: each.type.value for name, each in schema.attributes.items()},  # type: ignore[attr-defined]
        frozenset(name for name, each in schema.attributes.items() if each.required),
    )


def _attribute_fault(attribute: AttributeProto, is_standard: bool) -> str | None:
    if attribute.type == AttributeProto.UNDEFINED:
        return "without a type"
    if (
        attribute.type == AttributeProto.TENSOR
        and not attribute.HasField("t")
        and not attribute.ref_attr_name
    ):
        return "without its tensor"
    # Other domains keep binary data in a single string.
    texts = (*attribute.strings, attribute.s) if is_standard else attribute.strings
    return (
        "whose text is not UTF-8"
        if any(each.decode(errors="ignore").encode() != each for each in texts)
        else None
    )


def _fault_of(node: onnx.NodeProto, opset: int) -> str | None:
    is_standard = node.domain in ("", "ai.onnx")
    attributes, inputs = node.attribute[:], node.input[:]
    for attribute in attributes:
        if fault := _attribute_fault(attribute, is_standard):
            return f"has an attribute '{attribute.name}' {fault}"
    if not is_standard or (signature := _signature(node.op_type, opset)) is None:
        return None
    given = {each.name: each.type for each in attributes}
    for name, wanted in signature.attribute_types.items():
        if (name in given or name in signature.needed_attributes) and given.get(name) != wanted:
            return f"needs an attribute '{name}' of type {AttributeProto.AttributeType.Name(wanted)}"
    if len(inputs) not in signature.input_counts:
        return f"cannot take {counted(len(inputs), 'input')} in opset {opset}"
    if "" in itertools.compress(inputs, signature.needed_inputs):
        return "lacks an input that it needs"
    return None if node.output else "has no output"


def _check_node(node: onnx.NodeProto, opset: int) -> None:
    if fault := _fault_of(node, opset):
        raise OpfuseError(f"{node.op_type} '{node.name or next(iter(node.output), '')}' {fault}")
