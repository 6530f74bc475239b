"""What a graph does with an integer input: the tables that it indexes, and the values that it singles out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import dtype_of, shape_of
from opfuse.core.inference.shapes import RESHAPES
from opfuse.core.operators.operator import DOMAIN, OPERATORS, FusedNode, Indices
from opfuse.core.patterns import views
from opfuse.errors import OpfuseError

LABELLED_LOSSES = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"

_MOVES = "Cast", "Slice", "Split", "Pad", "Concat", "Where", "Expand", "Transpose", "Gather", "GatherND"
_PASSES_ON = *RESHAPES, *_MOVES, "Add", "Sub", "Max", "Min", "Clip"
_ORDERS = "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Max", "Min", "Clip"
_SEARCH_LIMIT = 256
# The input may be a size, and a larger one would fill the memory.
_LARGEST_EDGE = 1 << 20


@dataclass(frozen=True)
class IntegerUse:
    # How many values from 0 up are valid; 2 for an input that indexes nothing, like a mask.
    count: int
    # The values at which the graph changes its behaviour, such as an ignore_index or a shard's ends.
    edges: tuple[int, ...]


def _constant(value: ir.Value | None) -> int | None:
    dtype = None if value is None else dtype_of(value)
    number = views.scalar(value) if dtype is not None and dtype.is_integer() else None
    return None if number is None else int(number)


def _table_sizes(node: ir.Node, value: ir.Value) -> Iterator[dims.Dim]:
    table = shape_of(node.inputs[0]) if node.inputs[0] is not None else None
    if graphs.optional_operand(node, 1) is value and table:
        if graphs.is_op(node, "Gather", "GatherElements"):
            yield table[node.attributes.get_int("axis", 0) % len(table)]
        elif graphs.is_op(node, *LABELLED_LOSSES):
            yield table[1 % len(table)]
    elif graphs.is_op(node, "Mod"):
        yield _constant(node.inputs[1]) or 2


def _indices(node: ir.Node, value: ir.Value) -> list[Indices]:
    """What a fused node's record says about the value."""
    operator = OPERATORS.get(node.op_type) if node.domain == DOMAIN else None
    if operator is None or operator.indices is None:
        return []
    fused = FusedNode.of(node)
    answers = operator.call("indices", *fused.input_facts, **fused.attributes)
    if len(answers) != len(fused.inputs) or not all(isinstance(each, Indices | None) for each in answers):
        raise OpfuseError(f"{operator.name}: its indices must give Indices or None for each input")
    return [answer for answer, given in zip(answers, fused.inputs, strict=True) if answer and given is value]


def _edges(node: ir.Node) -> Iterator[int]:
    constants = [number for number in map(_constant, node.inputs) if number is not None]
    if graphs.is_op(node, "Equal"):
        yield from constants
    elif graphs.is_op(node, *_ORDERS):
        yield from (number + step for number in constants for step in (-1, 0, 1))
    elif graphs.is_op(node, *LABELLED_LOSSES):
        ignored = node.attributes.get_int("ignore_index")
        yield from [] if ignored is None else [ignored]


def _shift(node: ir.Node, value: ir.Value) -> int:
    """The constant that the node adds to the value."""
    if graphs.is_op(node, "Add"):
        return sum(_constant(each) or 0 for each in node.inputs)
    if graphs.is_op(node, "Sub") and node.inputs[0] is value:
        return -(_constant(node.inputs[1]) or 0)
    return 0


def _readers(start: ir.Value) -> Iterator[tuple[ir.Node, ir.Value, int]]:
    """Each node that reads the input's numbers, the value that carries them, and what was added on the way."""
    shifts, carriers = {start: 0}, [start]
    for value in carriers:
        for node in value.consumers():
            yield node, value, shifts[value]
            if not graphs.is_op(node, *_PASSES_ON) or len(carriers) >= _SEARCH_LIMIT:
                continue
            for result in node.outputs:
                dtype = dtype_of(result)
                if dtype is not None and dtype.is_integer() and result not in shifts:
                    shifts[result] = shifts[value] + _shift(node, value)
                    carriers.append(result)


def integer_use(versions: Iterable[ir.Value]) -> IntegerUse:
    """`versions` are the same input in each of the models that are compared."""
    counts, edges = [1], []
    for start in versions:
        sizes, shard_ends = [], [2]
        for node, value, shift in _readers(start):
            sizes += [size for size in _table_sizes(node, value) if isinstance(size, int)]
            edges += [edge - shift for edge in _edges(node)]
            for indices in _indices(node, value):
                if isinstance(indices.table_size, int):
                    sizes.append(indices.table_size)
                if indices.owned is not None:
                    first, end = indices.owned.start, indices.owned.stop
                    shard_ends.append(end)
                    edges += [edge - shift for edge in (first - 1, first, end - 1, end)]
        counts.append(min(sizes, default=max(shard_ends)))
    count = max(counts)
    if count > 2:
        edges += [0, count - 1, -1]  # a negative index counts from the end
    return IntegerUse(count, tuple(edge for edge in dict.fromkeys(edges) if abs(edge) <= _LARGEST_EDGE))
