"""The nodes whose last bit decides a whole number, as the Log does in `Floor(Log(x) / Log(2))`."""

import onnx_ir as ir

from opfuse.core.expressions import reading
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of
from opfuse.core.patterns import views

# Two good implementations of these may differ in the last bit.
_APPROXIMATE = (
    *("Pow", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf"),
    *("Sigmoid", "Softplus", "Elu", "Selu", "Mish", "Gelu", "HardSigmoid", "HardSwish"),
)
_MOVES = "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Concat", "Slice", "Gather"


def _is_approximate(node: ir.Node) -> bool:
    is_product = node.op_type == "Pow" and views.scalar(graphs.operand(node, 1)) in (2, 3)
    return graphs.is_op(node, *_APPROXIMATE) and not is_product


def _jumps(node: ir.Node) -> bool:
    if graphs.is_op(node, "Cast", "CastLike"):
        dtype = dtype_of(node.outputs[0])
        return dtype is not None and dtype.is_integer()
    return graphs.is_op(node, "Floor", "Ceil", "Round", "Equal", "Mod")


def deciding_nodes(graph: ir.Graph) -> set[ir.Node]:
    found: set[ir.Node] = set()
    sharp: set[ir.Value] = set()
    for node in reversed(graph):
        passes_on = not node.domain and (node.op_type in reading.OP_TYPES or node.op_type in _MOVES)
        is_sharp = passes_on and not sharp.isdisjoint(node.outputs)
        if is_sharp and _is_approximate(node):
            found.add(node)
        if is_sharp or _jumps(node):
            dtypes = ((each, dtype_of(each)) for each in reading.operands(node))
            sharp.update(each for each, dtype in dtypes if dtype and dtype.is_floating_point())
    return found
