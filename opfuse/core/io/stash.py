"""Carries across what onnx-ir would drop or refuse: sparse tensors, map types, training graphs, and the
second declaration of an input that is also an output.

`hide` disguises each as something that onnx-ir keeps, and `restore` undoes that after serialising.
"""

import base64
from typing import Any, TypeVar

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from opfuse.core.io import protos

_MARK = "opfuse.stash"
_AS_OUTPUT = f"{_MARK}.output"
_M = TypeVar("_M", bound=Message)


def _encode(message: Message) -> str:
    return base64.b64encode(message.SerializeToString()).decode()


def _decode(kind: type[_M], text: str | bytes) -> _M:
    return kind.FromString(base64.b64decode(text))


def _take(owner: Any, key: str = _MARK) -> str | None:
    for index, entry in enumerate(owner.metadata_props):
        if entry.key == key:
            return str(owner.metadata_props.pop(index).value)
    return None


def _holds_map(proto: onnx.TypeProto) -> bool:
    kind = proto.WhichOneof("value")
    nested = kind in ("sequence_type", "optional_type")
    return _holds_map(getattr(proto, str(kind)).elem_type) if nested else kind == "map_type"


def is_holder(node: ir.Node) -> bool:
    """Whether the node stands in for a sparse initializer."""
    return node.domain == _MARK


def has_training_graphs(model: ir.Model) -> bool:
    return _MARK in model.metadata_props


def _hide_second_declarations(graph: onnx.GraphProto) -> None:
    """onnx-ir makes one value of both, and would give it the output's declaration."""
    inputs = {info.name: info for info in graph.input}
    for output in graph.output:
        if output.name in inputs and output != inputs[output.name]:
            own = _encode(output)
            output.CopyFrom(inputs[output.name])
            output.metadata_props.add(key=_AS_OUTPUT, value=own)


def _restore_second_declarations(graph: onnx.GraphProto) -> None:
    for info in (*graph.input, *graph.value_info):
        _take(info, _AS_OUTPUT)
    for output in graph.output:
        if own := _take(output, _AS_OUTPUT):
            name = output.name
            output.CopyFrom(_decode(onnx.ValueInfoProto, own))
            output.name = name


def hide(model: onnx.ModelProto) -> None:
    if model.training_info:
        model.metadata_props.add(key=_MARK, value=_encode(onnx.ModelProto(training_info=model.training_info)))
    for node in protos.nodes(model):
        node.name = node.name  # onnx-ir invents a name where the field is unset
        for attribute in node.attribute[:]:
            if attribute.type in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS):
                attribute.CopyFrom(
                    onnx.helper.make_attribute(f"{_MARK}.{attribute.name}", _encode(attribute))
                )
    for graph in protos.graphs(model):
        _hide_second_declarations(graph)
        for info in (*graph.input, *graph.output, *graph.value_info):
            if _holds_map(info.type):
                info.metadata_props.add(key=_MARK, value=_encode(info.type))
                info.ClearField("type")
        inputs = {info.name for info in graph.input}
        for index, sparse in enumerate(graph.sparse_initializer):
            outputs = [] if sparse.values.name in inputs else [sparse.values.name]
            holder = onnx.helper.make_node("Sparse", [], outputs, domain=_MARK, tensor=_encode(sparse))
            graph.node.insert(index, holder)


def restore(model: onnx.ModelProto) -> None:
    if training := _take(model):
        model.training_info.extend(_decode(onnx.ModelProto, training).training_info)
    for graph in protos.graphs(model):
        for info in (*graph.input, *graph.output, *graph.value_info):
            if hidden := _take(info):
                info.type.CopyFrom(_decode(onnx.TypeProto, hidden))
        _restore_second_declarations(graph)
        holders = [index for index, node in enumerate(graph.node) if node.domain == _MARK]
        for removed, index in enumerate(holders):
            holder = graph.node.pop(index - removed)
            graph.sparse_initializer.append(_decode(onnx.SparseTensorProto, holder.attribute[0].s))
    for attribute in protos.parts(model).attributes:
        if attribute.name.startswith(_MARK):
            attribute.CopyFrom(_decode(onnx.AttributeProto, attribute.s))
