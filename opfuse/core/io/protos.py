"""Walks over a ModelProto, without importing onnx."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from google.protobuf.message import Message

from opfuse.core.io.schema import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

_TENSOR_DETAILS = [
    TensorProto.DESCRIPTOR.fields_by_name[name]
    for name in ("name", "doc_string", "external_data", "metadata_props")
]


def _graphs_in(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
            yield from attribute.graphs


def graphs_under(root: GraphProto | FunctionProto) -> list[GraphProto]:
    """The graph itself, if it is one, and all its subgraphs."""
    found = [root] if isinstance(root, GraphProto) else list(_graphs_in(root.node))
    for graph in found:
        found.extend(_graphs_in(graph.node))
    return found


def graphs(model: ModelProto) -> list[GraphProto]:
    roots: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    return [graph for root in roots for graph in graphs_under(root)]


def messages(root: Any) -> Iterator[tuple[Any, list[tuple[str, str | bytes]]]]:
    """Every message within the root, each with its text by field name."""
    pending = [root]
    while pending:
        message = pending.pop()
        if isinstance(message, TensorProto):  # ListFields would copy its data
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


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    for graph in graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every dense tensor: initializers first, then attributes."""
    for graph in graphs(model):
        yield from graph.initializer
    for node in nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def other_tensors(model: ModelProto) -> list[TensorProto]:
    """Those that `tensors` leaves out: in sparse tensors, functions' default attributes and training graphs."""
    roots: list[Message] = [sparse for graph in graphs(model) for sparse in graph.sparse_initializer]
    for attribute in (each for node in nodes(model) for each in node.attribute):
        if attribute.type in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS):
            roots.append(attribute)
    roots += [default for function in model.functions for default in function.attribute_proto]
    roots += model.training_info
    return [each for root in roots for each, _ in messages(root) if isinstance(each, TensorProto)]


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def external_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def location(tensor: TensorProto) -> str:
    return external_entries(tensor).get("location", "")


def leads_outside(location: str) -> bool:
    """Judged by the text alone: a Hugging Face cache links each file to a blob elsewhere."""
    as_on_windows = PureWindowsPath(location)  # only there is `w:0` a file on drive W
    return bool(Path(location).anchor or as_on_windows.root) or ".." in as_on_windows.parts


def is_utf8(name: str) -> bool:
    """Whether a model can hold this file name. Python shows any other bytes as surrogates."""
    return not re.search("[\ud800-\udfff]", name)


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def make_inline(tensor: TensorProto, data: bytes | None) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    if data is not None:
        tensor.raw_data = data
