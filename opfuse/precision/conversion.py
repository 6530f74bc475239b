"""Rewrites a model in float16, with a Cast wherever the two precisions meet."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT16, FLOAT32, dtype_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import infer, stored_tensor
from opfuse.core.io.blobs import Blob, DeferredTensor
from opfuse.core.rules import bodies
from opfuse.errors import OpfuseError
from opfuse.precision import kinds, masks, needs, ranges
from opfuse.precision.choice import Choice

# Before this, every weight is declared as an input too.
_IR_WITH_PLAIN_WEIGHTS = 4


@dataclass(frozen=True)
class Kept:
    """A node that stays float32."""

    node: str
    op_type: str
    reason: str


class _Halved(Blob):
    """Float32 data, read as float16."""

    def __init__(self, source: Blob) -> None:
        self._source = source
        self.length = source.length // 2

    def read(self, offset: int, length: int) -> bytes:
        first, end = offset // 2, (offset + length + 1) // 2
        numbers = np.frombuffer(self._source.read(4 * first, 4 * (end - first)), "<f4")
        return numbers.astype("<f2").tobytes()[offset % 2 :][:length]


def _halved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, DeferredTensor):
        return DeferredTensor(_Halved(tensor.blob), FLOAT16, tensor.shape)
    return ir.Tensor(tensor.numpy().astype(np.float16))


class _Conversion:
    def __init__(self, model: ir.Model, choice: Choice, needed: needs.Needs) -> None:
        self._graph, self._choice, self._needs = model.graph, choice, needed
        self._names = Names(model)

    def run(self) -> None:
        for value in list(graphs.defined_values(self._graph)):
            if dtype_of(value) == FLOAT32:
                self._convert(value)
        for node in filter(self._choice.is_narrow, self._choice.slots):
            if graphs.is_op(node, "Cast") and kinds.float_outputs(node):
                node.attributes["to"] = ir.AttrInt64("to", FLOAT16)
            elif graphs.is_op(node, "ConstantOfShape"):
                fill = node.attributes.get_tensor("value") or ir.tensor([0.0], FLOAT32)
                node.attributes["value"] = ir.AttrTensor("value", _halved(fill))

    def _cast(self, value: ir.Value, dtype: ir.DataType, wish: str) -> ir.Value:
        name = self._names.fresh(wish)
        node = ir.node("Cast", [value], {"to": int(dtype)}, name=self._names.fresh(f"{name}_Cast"))
        node.outputs[0].name = name
        if (producer := value.producer()) is not None:
            producer.append(node)
        else:
            self._graph.insert_before(self._graph[0], node)
        return node.outputs[0]

    def _convert(self, value: ir.Value) -> None:
        """Give each reader the value in the dtype that it computes in."""
        uses = [use for use in value.uses() if not graphs.is_op(use.node, *kinds.INDIFFERENT)]
        narrow = [use for use in uses if self._choice.reads_narrow(*use)]
        wide = [use for use in uses if not self._choice.reads_narrow(*use)]
        tensor = stored_tensor(value)
        if tensor is None:
            becomes_narrow = self._choice.is_made_narrow(value)
        else:
            # A large weight is stored once, and widened for the readers that stay float32.
            becomes_narrow = value not in self._needs and (kinds.is_large(value) or bool(narrow and not wide))
        if becomes_narrow:
            _retype(value, tensor)
            if wide or value.is_graph_output():
                widened = self._cast(value, FLOAT32, f"{value.name}_float32")
                _redirect(wide, widened)
                self._return_instead(value, widened)
        elif narrow and tensor is not None:
            copy = ir.Value(name=self._names.fresh(f"{value.name}_float16"), const_value=_halved(tensor))
            self._graph.register_initializer(copy)
            _redirect(narrow, copy)
        elif narrow:
            _redirect(narrow, self._cast(value, FLOAT16, f"{value.name}_float16"))

    def _return_instead(self, value: ir.Value, widened: ir.Value) -> None:
        if not value.is_graph_output():
            return
        widened.name, value.name = value.name, self._names.fresh(f"{value.name}_float16")
        widened.type, widened.shape, widened.doc_string = (
            ir.TensorType(FLOAT32),
            value.shape,
            value.doc_string,
        )
        for index, output in enumerate(self._graph.outputs):
            if output is value:
                self._graph.outputs[index] = widened


def _retype(value: ir.Value, tensor: ir.TensorProtocol | None) -> None:
    if value.type is not None:
        value.type = ir.TensorType(FLOAT16)
    if tensor is None:
        return
    if (node := value.producer()) is None:
        value.const_value = _halved(tensor)
    else:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", _halved(tensor))


def _redirect(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    for node, index in uses:
        graphs.set_input(node, index, value)


def _drop_idle_casts(graph: ir.Graph) -> None:
    for node in graph:
        if graphs.is_op(node, "Cast") and not node.outputs[0].is_graph_output():
            source, result = graphs.operand(node, 0), node.outputs[0]
            if dtype_of(source) == dtype_of(result) and dtype_of(result) in (FLOAT32, FLOAT16):
                _redirect(result.uses(), source)
                graphs.remove(node, graph)


def _holds_floats(node: ir.Node) -> bool:
    inner = [each for graph in graphs.subgraphs(node) for each in graphs.all_nodes(graph)]
    touches = any(kinds.float_inputs(each) or kinds.float_outputs(each) for each in (node, *inner))
    return touches and not graphs.is_op(node, "Shape", "Size")


def to_float16(model: ir.Model, feeds: ranges.Feeds) -> list[Kept]:
    """Convert the model in place, and list the nodes that stay float32. Its inputs and outputs keep their types.

    The model must have its facts, and runs once on each of the feeds.
    """
    if not feeds:
        raise OpfuseError("float16 needs inputs to measure the model's ranges on")
    _drop_idle_casts(model.graph)
    bodies.attach_functions(model)
    needed = needs.find(model.graph, ranges.measure(model, feeds))
    model.ir_version = max(model.ir_version, _IR_WITH_PLAIN_WEIGHTS)
    choice = Choice(model, needed, dict.fromkeys(masks.bring_into_range(model, needed), masks.REASON))
    kept = [
        Kept(graphs.label(node), node.op_type, choice.kept[node])
        for node in model.graph
        if node in choice.kept and _holds_floats(node)
    ]
    _Conversion(model, choice, needed).run()
    infer(model)
    _drop_idle_casts(model.graph)
    bodies.attach_functions(model)
    return kept
