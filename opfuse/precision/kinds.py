"""What the choice of a precision needs to know about operators."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import FLOAT16, FLOAT32, dtype_of, facts_of
from opfuse.core.operators.operator import DOMAIN, FusedNode

# Each float that these give is one that they read.
MOVES = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat"),
    *("Split", "Slice", "Gather", "GatherElements", "GatherND", "Where", "Pad", "Trilu", "Compress"),
    *("DepthToSpace", "SpaceToDepth", "ReverseSequence"),
)
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Min", "Max", "Sqrt", "Reciprocal", "Pow")
# These take their input in any dtype.
INDIFFERENT = ("Shape", "Size", "Cast")
# The attribute of these names their output's dtype, and conversion rewrites it.
_RETYPED = ("Cast", "ConstantOfShape")
_FEW_ELEMENTS = 1024


@dataclass(frozen=True)
class Slots:
    """The places of a node's float32 operands that can become float16, all together."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    # Why there are none.
    obstacle: str = ""

    def values(self, node: ir.Node) -> list[ir.Value]:
        read = [graphs.operand(node, index) for index in self.inputs]
        return [*read, *(node.outputs[index] for index in self.outputs)]


def float_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and dtype_of(value) == FLOAT32]


def float_outputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name and dtype_of(value) == FLOAT32]


def is_matrix_weight(value: ir.Value) -> bool:
    facts = facts_of(value)
    sizes = dims.as_ints(facts.shape) or []
    return facts.constant and len(sizes) >= 2 and min(sizes[-2:]) > 1


def is_layer(node: ir.Node) -> bool:
    """Whether the node does the kind of work that float16 is wanted for."""
    if graphs.is_op(node, "MatMul", "Gemm", "Einsum"):
        return any(map(is_matrix_weight, float_inputs(node)))
    return node.domain == DOMAIN or graphs.is_op(node, "Conv", "ConvTranspose", "LSTM", "GRU", "RNN")


def _signature(node: ir.Node, opset: int) -> tuple[list[object], list[object], set[str]]:
    """The type of each input and output, and the type variables that may be float16."""
    if node.domain == DOMAIN:
        record = FusedNode.of(node).operator
        variables = {name for name, allowed in record.types.items() if FLOAT16 in allowed}
        return [slot.dtype for slot in record.inputs], [slot.dtype for slot in record.outputs], variables
    schema = onnx.defs.get_schema(node.op_type, opset)
    variables = {
        each.type_param_str for each in schema.type_constraints if "tensor(float16)" in each.allowed_type_strs
    }
    if node.op_type == "Resize":
        variables.discard("T2")  # the region holds coordinates
    if node.op_type == "BitCast":
        variables.clear()
    return [slot.type_str for slot in schema.inputs], [slot.type_str for slot in schema.outputs], variables


def slots(node: ir.Node, opset: int) -> Slots:
    if any(graphs.subgraphs(node)):
        return Slots(obstacle="the ranges inside its subgraphs are not measured")
    if node.domain != DOMAIN and (node.domain or not onnx.defs.has(node.op_type, opset)):
        return Slots(obstacle="its operator is not a standard one")
    operands = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if any(dtype_of(value) is None or facts_of(value).container for value in operands):
        return Slots(obstacle="an operand is not a tensor of a known dtype")
    input_types, output_types, variables = _signature(node, opset)

    def places(values: tuple[ir.Value | None, ...], types: list[object]) -> dict[int, object]:
        found: dict[int, object] = {}
        for index, value in enumerate(values):
            kind = types[min(index, len(types) - 1)]  # the last may be variadic
            if value is not None and dtype_of(value) == FLOAT32 and kind in variables:
                found[index] = kind
        return found

    inputs, outputs = places(tuple(node.inputs), input_types), places(tuple(node.outputs), output_types)
    follow_inputs = set(outputs.values()) <= set(inputs.values())
    if not (inputs or outputs) or not (follow_inputs or graphs.is_op(node, *_RETYPED)):
        return Slots(obstacle="its operator fixes float32")
    return Slots(tuple(inputs), tuple(outputs))


def is_large(value: ir.Value) -> bool:
    return (dims.static_size(facts_of(value).shape) or 0) > _FEW_ELEMENTS
