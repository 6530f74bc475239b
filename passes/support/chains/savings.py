"""Whether one node would move fewer bytes than a runtime does for a group of nodes."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from opfuse.core.expressions import reading
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT16, dtype_of, facts_of
from opfuse.core.inference.engine import RANDOM_OPS
from opfuse.core.patterns import Const, Pattern, Var, op, views
from opfuse.passes.support.chains.grouping import is_broadcast, results

_x = Var("x")
# What ONNX Runtime makes one node of. For a GELU, that takes in a bias too.
_CUBIC = (_x + op.Pow(_x, 3) * Const("a")) * Const("b")
_GELU_CURVE = op.Erf(op.Div(_x, Const("a")) | op.Mul(_x, Const("a"))) | op.Tanh(_CUBIC)
_STEP = _GELU_CURVE + 1
_GELU = (_x * 0.5) * _STEP | (_x * _STEP) * 0.5 | _x * (_STEP * 0.5)
_SWISH = op.Mul(_x, op.Sigmoid(_x | op.Mul(_x, Const("a"))))
_ONE_NODE: tuple[tuple[Pattern, bool], ...] = (_GELU, True), (op.Gelu(_x), True), (_SWISH, False)


def _is_one_node_anyway(nodes: Sequence[ir.Node]) -> bool:
    for pattern, takes_bias in _ONE_NODE:
        if match := pattern.first(nodes[-1].outputs[0]):
            bias = graphs.producer(match["x"], "Add") if takes_bias else None
            has_bias = bias is not None and any(facts_of(each).rank == 1 for each in reading.operands(bias))
            return set(nodes) <= {*match.nodes, bias if has_bias else None}
    return False


def _costs_nothing(node: ir.Node) -> bool:
    """A runtime drops a copy, and folds a constant factor into the MatMul beside it."""
    result = node.outputs[0]
    factors = {"Mul": node.inputs, "Div": node.inputs[1:]}.get(node.op_type, ())
    if any(views.scalar(each) is not None for each in factors):
        sources = [each.producer() for each in reading.operands(node) if graphs.use_count(each) == 1]
        readers = list(graphs.readers(result)) if graphs.use_count(result) == 1 else []
        if any(graphs.is_op(each, "MatMul") for each in (*sources, *readers)):
            return True
    return views.copied(result) is not None


def _bytes(value: ir.Value, whole: ir.Value) -> float:
    """For each element of the whole. An operand that is repeated stays in the cache."""
    dtype = dtype_of(value)
    return 0 if dtype is None or is_broadcast(value, whole) else dtype.itemsize


def _casts_for_runtime(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> list[ir.Value]:
    """ONNX Runtime keeps float32 between its own float16 nodes, and has to cast for a fused one."""
    sources = [each for each in inputs if (node := each.producer()) and not node.domain]
    read = [each for each in outputs if any(not node.domain for node in graphs.readers(each))]
    return [each for each in (*sources, *read) if dtype_of(each) == FLOAT16]


def _lies_between_transposes(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> bool:
    readers = (node for value in outputs for node in graphs.readers(value))
    comes_from_one = any(graphs.producer(each, "Transpose") for each in inputs)
    return comes_from_one and any(graphs.is_op(node, "Transpose") for node in readers)


def objection(nodes: Sequence[ir.Node], for_chip: bool) -> str | None:
    whole, outputs = nodes[-1].outputs[0], results(nodes)
    read = {each: None for node in nodes for each in reading.operands(node)}
    inputs = [each for each in read if each.producer() not in nodes and not is_broadcast(each, whole)]
    if _lies_between_transposes(inputs, outputs):
        return "runtimes move the Transposes on its two sides through it, so that they cancel"
    if not for_chip and len(outputs) == 1 and _is_one_node_anyway(nodes):
        return "ONNX Runtime makes one node of this by itself"
    working = [node for node in nodes if not _costs_nothing(node)]
    size = {each: _bytes(each, whole) for each in {*read, *(node.outputs[0] for node in nodes)}}
    before = sum(size[each] for node in working for each in {*reading.operands(node), *node.outputs})
    after = sum(size[each] for each in (*inputs, *outputs))
    # ONNX Runtime's Where writes and reads two temporaries.
    before += sum(4 * size[node.outputs[0]] for node in working if node.op_type == "Where")
    widest = max(size[node.outputs[0]] for node in nodes)
    # Logic alone saves so few bytes that it takes a few steps to pay for the call.
    if len(working) < 2 or before - after < (widest if widest > 1 else 4):
        return "one node would read and write nearly as many bytes as these do"
    # In float32, the float16 nodes move twice the bytes. Each Cast moves 6.
    casts = [] if for_chip else _casts_for_runtime(inputs, outputs)
    if casts and after + 6 * len(casts) >= 2 * before:
        return "ONNX Runtime runs the float16 nodes around this in float32, and its Casts would cost more"
    return None


def _attribute_key(attribute: ir.Attr) -> Hashable:
    return attribute.name, tuple(attribute.value) if isinstance(attribute.value, list) else attribute.value


def repeats(graph: ir.Graph) -> dict[ir.Value, list[ir.Value]]:
    """For a value that several standard nodes compute alike: all of them. A runtime computes it once."""
    first: dict[ir.Value, ir.Value] = {}
    alike: dict[Hashable, list[ir.Value]] = {}

    def key(value: ir.Value | None) -> Hashable:
        if value is not None and (facts := facts_of(value)).constant and facts.elements is not None:
            return facts.dtype, facts.shape, facts.elements.tobytes()
        return value and first.get(value, value)

    for node in graph:
        is_repeatable = not node.domain and node.op_type not in RANDOM_OPS
        if is_repeatable and len(node.outputs) == 1 and not facts_of(node.outputs[0]).constant:
            call = node.op_type, *map(key, node.inputs), *map(_attribute_key, node.attributes.values())
            values = alike.setdefault(call, [])
            values.append(node.outputs[0])
            first[node.outputs[0]] = values[0]
    return {value: values for values in alike.values() if len(values) > 1 for value in values}
