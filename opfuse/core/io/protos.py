"""Walks over a ModelProto."""

from collections.abc import Iterable, Iterator

import onnx


def _graphs_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
            yield from attribute.graphs


def graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    found = [model.graph]
    for function in model.functions:
        found.extend(_graphs_in(function.node))
    for graph in found:
        found.extend(_graphs_in(graph.node))
    return found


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


def sparse_parts(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    found = [sparse for graph in graphs(model) for sparse in graph.sparse_initializer]
    found += [a.sparse_tensor for node in nodes(model) for a in node.attribute if a.HasField("sparse_tensor")]
    for sparse in found:
        yield from (sparse.values, sparse.indices)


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
