"""Walks over a ModelProto, without importing onnx."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from google.protobuf.message import Message

from opfuse.core.io.schema import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

_TENSOR_DETAILS = [
    TensorProto.DESCRIPTOR.fields_by_name[name]
    for name in ("name", "doc_string", "external_data", "metadata_props")
]


class Parts(NamedTuple):
    """What one walk over a model's nodes finds. Each walk is slow, since it wraps every node in an object."""

    graphs: list[GraphProto]
    # Of the nodes of those graphs, and then of the functions' own nodes.
    attributes: list[Any]


def _attributes_of(nodes: Iterable[NodeProto]) -> list[Any]:
    # A slice is far cheaper than an iterator, which ends by raising IndexError.
    return [attribute for node in nodes for attribute in node.attribute[:]]


def _graphs_in(attributes: Iterable[Any]) -> Iterator[GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs[:]


def _parts_under(root: GraphProto | FunctionProto) -> Parts:
    found = [root] if isinstance(root, GraphProto) else list(_graphs_in(_attributes_of(root.node)))
    attributes = []
    for graph in found:
        own = _attributes_of(graph.node)
        attributes += own
        found.extend(_graphs_in(own))
    return Parts(found, attributes)


def parts(model: ModelProto) -> Parts:
    found = _parts_under(model.graph)
    for inner in map(_parts_under, model.functions):
        found.graphs.extend(inner.graphs)
        found.attributes.extend(inner.attributes)
    for function in model.functions:
        found.attributes.extend(_attributes_of(function.node))
    return found


def graphs_under(root: GraphProto | FunctionProto) -> list[GraphProto]:
    """The graph itself, if it is one, and all its subgraphs."""
    return _parts_under(root).graphs


def graphs(model: ModelProto) -> list[GraphProto]:
    return parts(model).graphs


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
                pending += [value] if isinstance(value, Message) else value[:]
            elif field.type == field.TYPE_STRING:
                for each in [value] if isinstance(value, (str, bytes)) else value[:]:
                    texts.append((field.name, each))
        yield message, texts


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    for graph in graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every dense tensor: initializers first, then attributes."""
    found = parts(model)
    for graph in found.graphs:
        yield from graph.initializer
    for attribute in found.attributes:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors[:]


def other_tensors(model: ModelProto) -> list[TensorProto]:
    """Those that `tensors` leaves out: in sparse tensors, functions' default attributes and training graphs."""
    found = parts(model)
    roots: list[Message] = [sparse for graph in found.graphs for sparse in graph.sparse_initializer]
    for attribute in found.attributes:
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
