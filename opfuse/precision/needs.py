"""The values that float16 cannot hold, each with the reason.

Some needs show in the measured ranges. Others follow from the graph, since the inputs at hand may have
no padding, no late position and no row of zeros.
"""

from collections.abc import Iterable

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of, shape_of
from opfuse.core.inference import stored_tensor
from opfuse.precision import kinds, masks
from opfuse.precision.ranges import Ranges

# Other inputs may move a value this many times further than the measured ones did.
HEADROOM = 4
LARGEST = 65504 / HEADROOM
SMALLEST = 2**-14 * HEADROOM
# A difference this many times smaller than its terms loses 4 of float16's 11 bits.
_CANCELLATION = 16
# Beyond this, rounding a logit to float16 can move its probability by 6%.
_LARGEST_LOGIT = 128

# A huge operand of these can make a huge result.
_PASS_MASKS = (
    *kinds.MOVES,
    *("Cast", "CastLike", "Add", "Sub", "Mul", "Neg", "Sum", "Min", "Max", "ReduceMin", "ReduceMax"),
    *("ScatterND", "ScatterElements", "LogSoftmax"),
)
# These lie between an epsilon, or a sum of squares, and the division that it is for.
_PASS_GUARDS = (*kinds.MOVES, "Cast", "Sqrt", "Reciprocal", "Pow")
_ADD_GUARDS = ("Add", "Max", "Clip")
SUMS = (
    *("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceLogSum"),
    *("ReduceLogSumExp", "CumSum", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"),
)
# The inputs that are angles, coordinates, or on their way to becoming integers.
_NEED_DIGITS = {
    **dict.fromkeys(("Sin", "Cos", "Tan"), ((0,), "an angle")),
    **dict.fromkeys(("Floor", "Ceil", "Round", "Mod"), ((0, 1), "a number that is rounded to an integer")),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool", "Upsample"), ((1,), "a coordinate")),
    "Resize": ((1, 2), "a coordinate"),
    "OneHot": ((0, 1), "an index"),
    "Range": ((0, 1, 2), "a position"),
}

Needs = dict[ir.Value, str]


def _out_of_range(ranges: Ranges) -> Needs:
    needs = {}
    for value, size in ranges.smallest.items():
        if size < SMALLEST:
            needs[value] = "a divisor comes too near 0 for float16"
    for value, size in ranges.largest.items():
        are_logits = any(graphs.is_op(node, "Softmax", "LogSoftmax") for node in graphs.readers(value))
        if size > LARGEST:
            needs[value] = "a value is too large for float16, or nearly so"
        elif are_logits and size > _LARGEST_LOGIT:
            needs[value] = "large logits need float32's digits"
        elif 0 < size < SMALLEST:
            needs[value] = "a value is too small for float16"
    return needs


def _constant_sizes(graph: ir.Graph, ranges: Ranges) -> dict[ir.Value, float]:
    sizes = {value: size for value, size in ranges.largest.items() if stored_tensor(value) is not None}
    for node in graph:
        if graphs.is_op(node, "ConstantOfShape") and "value" in node.attributes:
            fill = node.attributes["value"].as_tensor()
            sizes.update(dict.fromkeys(kinds.float_outputs(node), abs(float(fill.numpy().item()))))
    return sizes


def _masks(graph: ir.Graph, constants: dict[ir.Value, float]) -> Needs:
    found = [value for value, size in constants.items() if size > LARGEST]
    needs = dict.fromkeys(found, "a mask or another constant is beyond float16's range")
    for node in graph:
        passed = node.inputs[:1] if graphs.is_op(node, "Clip", "Div") else ()
        for value in node.inputs if graphs.is_op(node, *_PASS_MASKS) else passed:
            if value in needs:
                needs.update(dict.fromkeys(kinds.float_outputs(node), needs[value]))
    return needs


def _is_square(value: ir.Value | None) -> bool:
    product = graphs.producer(value, "Mul")
    return graphs.producer(value, "Pow") is not None or (
        product is not None and len(set(product.inputs)) == 1
    )


def _norms(graph: ir.Graph, constants: dict[ir.Value, float]) -> Needs:
    """Sums of squares and epsilons, up to the division or product that uses them."""
    needs: Needs = {}
    for value, size in constants.items():
        if 0 < size < SMALLEST and dims.static_size(shape_of(value)) == 1:
            needs[value] = "an epsilon is too small for float16"
    squares = []
    for node in graph:
        reasons = [needs[value] for value in kinds.float_inputs(node) if value in needs]
        sums_squares = graphs.is_op(node, *SUMS) and _is_square(node.inputs[0])
        if sums_squares:
            squares += kinds.float_inputs(node)[:1]
        if sums_squares or graphs.is_op(node, "ReduceL2", "ReduceSumSquare"):
            needs.update(dict.fromkeys(kinds.float_outputs(node), "it is part of a norm"))
        elif reasons and graphs.is_op(node, *_PASS_GUARDS, *_ADD_GUARDS):
            # Beside any other tensor, the sum is no longer a guard, and its own range decides.
            others = [value for value in kinds.float_inputs(node) if value not in constants]
            if len(others) <= 1:
                needs.update(dict.fromkeys(kinds.float_outputs(node), reasons[0]))
    return needs | dict.fromkeys(squares, "it is part of a norm")


def _cancels(node: ir.Node, ranges: Ranges) -> bool:
    if not graphs.is_op(node, "Add", "Sub"):
        return False
    terms = [ranges.largest.get(value, 0.0) for value in kinds.float_inputs(node)]
    return 0 < ranges.largest.get(node.outputs[0], 0.0) * _CANCELLATION < min(terms, default=0.0)


def _needing_digits(node: ir.Node, ranges: Ranges) -> tuple[Iterable[ir.Value | None], str]:
    if _cancels(node, ranges):
        return node.inputs, "a small difference of large numbers"
    if terms := masks.unbounded_terms(node):
        return terms, "an attention mask"
    result = dtype_of(node.outputs[0]) if graphs.is_op(node, "Cast", "CastLike") else None
    if result is not None and not result.is_floating_point():
        return node.inputs[:1], "a number that is rounded to an integer"
    places, what = _NEED_DIGITS.get(node.op_type, ((), ""))
    return [graphs.optional_operand(node, place) for place in places], what


def _digits(graph: ir.Graph, ranges: Ranges) -> Needs:
    """Values whose every digit counts, and what they are computed from, back to the nearest layers."""
    needs: Needs = {}
    for node in reversed(graph):
        if kinds.is_layer(node):
            for value in node.outputs:
                needs.pop(value, None)
        elif reasons := [needs[value] for value in node.outputs if value in needs]:
            needs.update(dict.fromkeys(kinds.float_inputs(node), reasons[0]))
        values, what = _needing_digits(node, ranges)
        for operand in values:
            if operand is not None and dtype_of(operand) == FLOAT32:
                needs[operand] = f"{what} needs float32's digits"
    return needs


def find(graph: ir.Graph, ranges: Ranges) -> Needs:
    constants = _constant_sizes(graph, ranges)
    needs = _out_of_range(ranges) | _digits(graph, ranges)
    needs |= _norms(graph, constants) | _masks(graph, constants)
    for value in ranges.largest:
        is_returned_by_subgraph = value.is_graph_output() and value not in graph.outputs
        if is_returned_by_subgraph or (value.is_graph_output() and stored_tensor(value) is not None):
            needs[value] = "a graph returns the value as it is"
    return needs
