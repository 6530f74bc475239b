"""Reshapes that copy nothing and give exactly the shape asked for, also if a size is 0."""

import collections
import functools
import itertools
from collections.abc import Iterable

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import INT64, Facts, dtype_of, facts_of, known_shape, set_facts, shape_of
from opfuse.core.graph.nonzero import Nonzero

# Bounds that keep the time linear in the graph.
_MOST_EARLIER_NODES = 96
_MOST_INPUTS = 8


def _nonzero_after(reshape: ir.Node) -> list[Dim]:
    """The sizes that would fail the node if they were 0: beside a -1, or with no input axis to copy."""
    source, result = shape_of(graphs.operand(reshape, 0)), shape_of(reshape.outputs[0])
    given = graphs.optional_operand(reshape, 1)
    elements = None if given is None else facts_of(given).elements
    if source is None or result is None or elements is None or reshape.attributes.get_int("allowzero"):
        return []
    target = elements.ravel().tolist()
    first = 0 if -1 in target else len(source)
    return [result[axis] for axis in range(first, len(result)) if dims.is_nonnegative(target[axis])]


def nonzero_before(value: ir.Value) -> Nonzero:
    """What the Reshapes shortly before a value say about every run that gets as far as it."""
    sizes: list[Dim] = []
    related: list[Dim] = []
    pending, seen = collections.deque([value]), {value}
    for _ in range(_MOST_EARLIER_NODES):
        if not pending or (node := pending.popleft().producer()) is None:
            continue
        if graphs.is_op(node, "Reshape"):
            sizes += _nonzero_after(node)
            related += shape_of(node.outputs[0]) or ()
        for each in node.inputs[:_MOST_INPUTS]:
            if each and each not in seen and facts_of(each).elements is None and each.producer():
                seen.add(each)
                pending.append(each)
    return Nonzero(sizes, related)


class Reshaper(Ruler):
    """A ruler that also works out a size from its formula, and may measure the first inputs of `graph`."""

    def __init__(self, b: Builder, nonzero: Nonzero, graph: ir.Graph, sources: Iterable[ir.Value]) -> None:
        super().__init__(b, *sources, *itertools.islice(graph.inputs, _MOST_INPUTS))
        self._nonzero = nonzero
        for dim, place in list(self._places.items()):
            self._places.setdefault(nonzero.size(dim), place)

    def _operands(self, dim: Dim) -> list[Dim]:
        kind, operands = dims.parts(dim)
        return operands[:2] if kind == "or" else operands

    def knows(self, shape: Shape | None) -> bool:
        def is_known(dim: Dim) -> bool:
            operands = tuple(self._operands(dim))
            return isinstance(dim, int) or dim in self._places or (bool(operands) and self.knows(operands))

        return shape is not None and all(map(is_known, self._nonzero.shape(shape)))

    def _size(self, dim: Dim) -> ir.Value:
        dim = self._nonzero.size(dim)
        if isinstance(dim, int) or dim in self._places:
            return super()._size(dim)
        operands = [self.sizes((each,)) for each in self._operands(dim)]
        return functools.reduce(functools.partial(self._combine, dims.parts(dim)[0]), operands)

    def _combine(self, kind: str, first: ir.Value, second: ir.Value) -> ir.Value:
        b = self._b
        if kind in ("or", "broadcast"):
            return b.Where(b.Equal(first, int(kind == "broadcast")), second, first)
        if kind in ("min", "max"):  # Min and Max take integers only from opset 12 on
            return b.Where(b.Less(first, second), *((first, second) if kind == "min" else (second, first)))
        op_type = {"sum": "Add", "product": "Mul", "divide": "Div"}[kind]
        return b.node("", op_type, [first, second], {}).outputs[0]

    def can_reshape(self, source: Shape | None, target: Shape | None) -> bool:
        if source is None or target is None or not self._nonzero.hold_as_many(source, target):
            return False
        return self.is_same(_without_ones(source), _without_ones(target)) or self.knows(target)

    def is_same(self, first: Iterable[Dim], second: Iterable[Dim]) -> bool:
        return self._nonzero.shape(first) == self._nonzero.shape(second)

    def reshape(self, x: ir.Value, shape: Shape) -> ir.Value:
        b, source, target = self._b, self._nonzero.shape(known_shape(x)), self._nonzero.shape(shape)
        if source == target:
            return x
        if (fixed := self._constant_target(source, target)) is not None:
            result = b.Reshape(x, b.constant(fixed, INT64))
        elif _without_ones(source) == _without_ones(target):
            result = b.unsqueeze(b.squeeze(x, _ones(source)), _ones(target))
        elif all(map(self._nonzero.includes, target[1:])) and dims.is_zero_with(source[0], target[0]):
            result = b.Reshape(x, self.sizes(target))
        else:
            result = b.reshape(x, self.sizes(target), shape)
        set_facts(result, Facts(dtype_of(x), shape))
        return result

    def _constant_target(self, source: Shape, target: Shape) -> list[int] | None:
        """The target in numbers, where 0 copies a size and -1 stands for the rest."""
        entries = []
        for axis, size in enumerate(target):
            if isinstance(size, int) and size:
                entries.append(size)
            else:
                entries.append(0 if source[axis : axis + 1] == (size,) else -1)
        others = [size for size, entry in zip(target, entries, strict=True) if entry != -1]
        is_solvable = entries.count(-1) == 1 and all(map(self._nonzero.includes, others))
        return entries if is_solvable or -1 not in entries else None


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _ones(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size == 1]
