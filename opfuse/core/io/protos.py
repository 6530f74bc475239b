"""Walks over a ModelProto."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from google.protobuf.message import Message

_TENSOR_DETAILS = [
    onnx.TensorProto.DESCRIPTOR.fields_by_name[name]
    for name in ("name", "doc_string", "external_data", "metadata_props")
]


def _graphs_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
            yield from attribute.graphs


def graphs_under(root: onnx.GraphProto | onnx.FunctionProto) -> list[onnx.GraphProto]:
    """The graph itself, if it is one, and all its subgraphs."""
    found = [root] if isinstance(root, onnx.GraphProto) else list(_graphs_in(root.node))
    for graph in found:
        found.extend(_graphs_in(graph.node))
    return found


def graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    roots: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    return [graph for root in roots for graph in graphs_under(root)]


def messages(root: Any) -> Iterator[tuple[Any, list[tuple[str, str | bytes]]]]:
    """Every message within the root, each with its text by field name."""
    pending = [root]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):  # ListFields would copy its data
            fields = [(field, getattr(message, field.name)) for field in _TENSOR_DETAILS]
        else:
            fields = message.ListFields()
        texts: list[tuple[str, str | bytes]] = []
        for field, value in fields:
            if field.type == field.TYPE_MESSAGE:
                pending.extend([value] if isinstance(value, Message) else value)
            elif field.type == field.TYPE_STRING:
                texts.extend(
                    (field.name, each) for each in ([value] if isinstance(value, str | bytes) else value)
                )
        yield message, texts


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every dense tensor: initializers first, then attributes."""
    for graph in graphs(model):
        yield from graph.initializer
    for node in nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def other_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Those that `tensors` leaves out: in sparse tensors, functions' default attributes and training graphs."""
    roots: list[Message] = [sparse for graph in graphs(model) for sparse in graph.sparse_initializer]
    for attribute in (each for node in nodes(model) for each in node.attribute):
        if attribute.type in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS):
            roots.append(attribute)
    roots += [default for function in model.functions for default in function.attribute_proto]
    roots += model.training_info
    return [each for root in roots for each, _ in messages(root) if isinstance(each, onnx.TensorProto)]


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def make_inline(tensor: onnx.TensorProto, data: bytes | None) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    if data is not None:
        tensor.raw_data = data
