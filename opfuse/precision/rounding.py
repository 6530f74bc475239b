"""Makes ONNX Runtime round as a chip would.

On a CPU it runs most float16 nodes in float32 and drops the Casts between them. So each float16 result is
rounded by float32 arithmetic, which it cannot drop.
"""

import math
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from opfuse.core import io
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT16, FLOAT32, dtype_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import infer
from opfuse.core.io import loading
from opfuse.precision import kinds
from opfuse.precision.placing import place

# These need no rounding. Nor does Transpose, but ONNX Runtime can crash on one that feeds a float16 MatMul here.
_EXACT = [op_type for op_type in kinds.MOVES if op_type != "Transpose"]
_NUMBERS = {
    # Veltkamp's splitting drops the 13 bits that float32 has more.
    "splitter": 2**13 + 1,
    # Around this number, float32's steps are those of float16's subnormals.
    "anchor": 0.75,
    "smallest_normal": 2**-14,
    "overflowing": 65520,
    "infinity": math.inf,
}


class _Unread(ir.ExternalTensor):
    """A skeleton's reference to data that is not at hand, so that inference learns no elements from it."""

    def numpy(self) -> Any:
        return None


def _unread(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    where = tensor.location, tensor.offset, tensor.length
    return _Unread(*where, tensor.dtype, shape=tensor.shape, name=tensor.name or "")


def _rounded(b: Builder, value: ir.Value, numbers: dict[str, ir.Value]) -> ir.Value:
    x = b.Cast(value, to=int(FLOAT32))
    size, spread = b.Abs(x), b.Mul(x, numbers["splitter"])
    normal = b.Sub(spread, b.Sub(spread, x))
    subnormal = b.Sub(b.Add(x, numbers["anchor"]), numbers["anchor"])
    finite = b.Where(b.Less(size, numbers["smallest_normal"]), subnormal, normal)
    result = b.Where(b.Less(size, numbers["overflowing"]), finite, b.Mul(x, numbers["infinity"]))
    return b.Cast(result, to=int(FLOAT16))


def as_on_a_chip(proto: onnx.ModelProto) -> None:
    """Edit a model, or its skeleton, so that each float16 result is rounded. Its functions are inlined.

    It needs opset 9 or newer.
    """
    model = loading.deserialize(proto)
    InlinePass()(model)
    for graph in graphs.graphs_within(model.graph):
        graphs.map_tensors(graph, _unread)
    infer(model)
    results = [
        (node, value)
        for node in graphs.all_nodes(model.graph)
        if not graphs.is_op(node, "Constant", *_EXACT)
        for value in node.outputs
        if value.name and dtype_of(value) == FLOAT16
    ]
    names, opset = Names(model), model.opset_imports.get("", 1)
    shared = Builder(opset)
    numbers = {name: shared.constant(number, FLOAT32) for name, number in _NUMBERS.items()}
    if results:
        place(shared, names, "rounding", model.graph.extend, model.graph)
    for node, value in results:
        uses, b = list(value.uses()), Builder(opset)
        rounded = _rounded(b, value, numbers)
        place(b, names, "rounding", node.append, model.graph)
        for reader, index in uses:
            graphs.set_input(reader, index, rounded)
        if value.is_graph_output() and value.graph is not None:
            rounded.name, value.name = value.name, rounded.name
            rounded.type, rounded.shape = value.type, value.shape
            outputs = value.graph.outputs
            outputs[:] = [rounded if each is value else each for each in outputs]
    proto.CopyFrom(io.serialize(model).skeleton)
