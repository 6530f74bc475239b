"""The elementwise nodes that a runtime merges with another kind of node. A fused node would be in its way."""

from collections.abc import Iterator

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.operators.operator import DOMAIN
from opfuse.core.patterns import ANY, Pattern, Var, op, through, views
from opfuse.core.patterns.settings import axes_from_end, setting

_ACTIVATIONS = "Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid"
_ARITHMETIC = "Mul", "Add", "Sub", "Div"
# What ONNX Runtime computes in the blocked layout of its two-dimensional convolutions.
_MAKE_BLOCKS = "Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"
_KEEP_BLOCKS = "Add", "Sum", "Mul", "Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Identity"
_ALSO_KEEP_BLOCKS = "BatchNormalization", "Concat", "Resize", "Upsample"

_Claims = Iterator[tuple[ir.Node, str]]


def _varying(node: ir.Node) -> list[ir.Value]:
    return [each for each in node.inputs if each is not None and not facts_of(each).constant]


def _only_reader(value: ir.Value) -> ir.Node | None:
    is_alone = graphs.use_count(value) == 1 and not value.is_graph_output()
    return next(graphs.readers(value)) if is_alone else None


def _is_scale(node: ir.Node) -> bool:
    """Where it stands in the runtime's way, a session turns it back into Mul and Add."""
    return node.domain == DOMAIN and node.op_type == "Scale"


def _constant_steps(node: ir.Node, *op_types: str) -> list[ir.Node]:
    """The node, and the unbranched run behind it of nodes whose other operands are constants."""
    run = [node]
    while (reader := _only_reader(run[-1].outputs[0])) and len(_varying(reader)) == 1:
        if not graphs.is_op(reader, *op_types) and not _is_scale(reader):
            break
        run.append(reader)
    return run


def _with_activation(run: list[ir.Node]) -> list[ir.Node]:
    reader = _only_reader(run[-1].outputs[0])
    return [*run, reader] if reader and graphs.is_op(reader, *_ACTIVATIONS) else run


def _behind_convolution(conv: ir.Node) -> _Claims:
    for node in _with_activation(_constant_steps(conv, "Mul", "Add", "BatchNormalization", "Identity")):
        yield node, "runtimes fold this into the Conv before it"


def _behind_product(product: ir.Node) -> _Claims:
    reader = _only_reader(product.outputs[0])
    run = [product]
    is_matrix = facts_of(product.outputs[0]).rank == 2
    adds_bias = "Add" if product.op_type == "MatMul" else "Sum"
    if is_matrix and not graphs.optional_operand(product, 2) and reader and graphs.is_op(reader, adds_bias):
        run.append(reader)
    if run[-1].op_type != "MatMul":
        for node in _with_activation(run):
            yield node, "runtimes make one Gemm of this and the product before it"


def _behind_integer_product(product: ir.Node) -> _Claims:
    node: ir.Node | None = product
    for op_type in "Cast", "Mul", "Add":
        node = _only_reader(node.outputs[0]) if node else None
        if node is None or not graphs.is_op(node, op_type):
            return
        scales = [graphs.producer(each, "Mul") for each in node.inputs] if op_type == "Mul" else []
        for each in node, *filter(None, scales):
            yield each, "ONNX Runtime makes one quantised product of this and the node before it"


def _beside_quantisation(node: ir.Node) -> _Claims:
    is_before = node.op_type == "DequantizeLinear"
    for each in graphs.readers(node.outputs[0]) if is_before else [graphs.operand(node, 0).producer()]:
        if each is not None:
            yield each, "runtimes compute this on the quantised values"


def _past_cast(value: ir.Value) -> ir.Value | None:
    node = graphs.producer(value, "Cast")
    return node.inputs[0] if node else views.copied(value)


def _cast(pattern: Pattern) -> Pattern:
    return through(_past_cast, pattern)


def _ends_in_last_axis(mean: ir.Value) -> bool:
    node = graphs.producer(mean, "ReduceMean")
    return node is not None and -1 in (axes_from_end(node, setting(node, "axes")) or ())


_CENTRED = _cast(op.Sub(_cast(Var("x")), op.ReduceMean()))
_VARIANCE = op.ReduceMean(op.Pow(_CENTRED | _cast(Var("x")), 2)).only(_ends_in_last_axis)
_DEVIATION = op.Sqrt(op.Add(_VARIANCE, ANY))
_NUMERATOR = _cast(op.Sub(ANY, op.ReduceMean())) | ANY
_NORMALISED = op.Div(_NUMERATOR, _cast(_DEVIATION)) | op.Mul(
    ANY, op.Div(1, _DEVIATION) | op.Reciprocal(_DEVIATION)
)
_ONE_NORM = "runtimes make one LayerNormalization of this and the nodes beside it"


def _before_norm(x: ir.Value, norm: set[ir.Node], depth: int = 2) -> _Claims:
    """A residual and a bias, which ONNX Runtime adds as it normalises."""
    node = graphs.producer(x, "Add")
    if node and depth and not x.is_graph_output() and norm.issuperset(graphs.readers(x)):
        yield node, _ONE_NORM
        for each in _varying(node):
            yield from _before_norm(each, {node}, depth - 1)


def _spelled_out_norm(node: ir.Node) -> _Claims:
    if match := next(_NORMALISED.matches(node.outputs[0]), None):
        for each in *match.nodes, *_constant_steps(node, "Cast", "Mul", "Add"):
            yield each, _ONE_NORM
        yield from _before_norm(match["x"], set(match.nodes))


def _adds_a_number(node: ir.Node) -> bool:
    """ONNX Runtime leaves the layout for that, as in a spelled-out HardSwish."""
    return node.op_type == "Add" and any(views.scalar(each) is not None for each in node.inputs)


def _in_blocked_layout(graph: ir.Graph) -> _Claims:
    blocked: set[ir.Value] = set()
    for node in graph:
        keeps = graphs.is_op(node, *_KEEP_BLOCKS, *_ALSO_KEEP_BLOCKS) or _is_scale(node)
        if graphs.is_op(node, *_MAKE_BLOCKS) and facts_of(node.outputs[0]).rank == 4:
            blocked.update(each.outputs[0] for each in _with_activation(_constant_steps(node, *_ARITHMETIC)))
        elif keeps and not blocked.isdisjoint(node.inputs) and not _adds_a_number(node):
            images = [each for each in _varying(node) if facts_of(each).rank == 4]
            if blocked.issuperset(images):
                blocked.add(node.outputs[0])
                yield node, "runtimes compute this in the layout of the convolutions around it"


_AROUND = {
    "Conv": _behind_convolution,
    "MatMul": _behind_product,
    "Gemm": _behind_product,
    "MatMulInteger": _behind_integer_product,
    "ConvInteger": _behind_integer_product,
    "QuantizeLinear": _beside_quantisation,
    "DequantizeLinear": _beside_quantisation,
    "LayerNormalization": lambda node: _before_norm(graphs.operand(node, 0), {node}),
    "Div": _spelled_out_norm,
    "Mul": _spelled_out_norm,
}


def claims(graph: ir.Graph) -> dict[ir.Node, str]:
    """Why each such node is better left alone."""
    found = dict(_in_blocked_layout(graph))
    for node in graph:
        if not node.domain and node.op_type in _AROUND:
            found.update(_AROUND[node.op_type](node))
    return found
