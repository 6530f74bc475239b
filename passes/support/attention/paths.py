"""The ways from a product of two tensors through a softmax to another product."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of, known_shape, shape_of
from opfuse.core.inference.shapes import RESHAPES
from opfuse.core.rules import Declined

# A way may cross more than the operator can do, so that a near miss gets its reason.
_ON_ANY_INPUT = ("Add", "Sum", "Sub", "Mul", "Div", "Where", "Max", "Min")
_ON_FIRST_INPUT = (
    *(*RESHAPES, "Transpose", "Expand", "Cast", "CastLike", "Dropout", "Tanh", "Clip", "Neg", "Relu"),
    *("QuantizeLinear", "DequantizeLinear"),
)
# Bounds that keep the time linear in the graph.
_MOST_STEPS = 16
_MOST_VISITS = 96
_MOST_BRANCHES = 8


class Step(NamedTuple):
    """A node, and the input by which the way enters it."""

    node: ir.Node
    source: ir.Value

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def other(self) -> ir.Value:
        """The other input of a node with two."""
        return graphs.operand(self.node, int(self.node.inputs[0] is self.source))


def _is_product(node: ir.Node | None) -> bool:
    """A product with a constant matrix is a linear layer, as in a classifier or a router."""
    if node is None or not graphs.is_op(node, "MatMul", "Einsum") or len(node.inputs) != 2:
        return False
    operands = [facts_of(graphs.operand(node, index)) for index in (0, 1)]
    return not any(each.constant and (each.rank or 0) <= 2 for each in operands)


def _crossed_inputs(node: ir.Node) -> list[ir.Value]:
    if graphs.is_op(node, *_ON_ANY_INPUT):
        return [each for each in node.inputs[node.op_type == "Where" : _MOST_BRANCHES] if each is not None]
    return [graphs.operand(node, 0)] if graphs.is_op(node, *_ON_FIRST_INPUT) else []


def from_products(scores: ir.Value) -> Iterator[tuple[ir.Node, list[Step]]]:
    """Each product that leads to the scores, and the steps from it."""
    pending: list[tuple[ir.Value, list[Step]]] = [(scores, [])]
    for _ in range(_MOST_VISITS):
        if not pending:
            return
        value, steps = pending.pop()
        node = value.producer()
        if node is not None and _is_product(node):
            yield node, steps
        elif node is not None and len(steps) < _MOST_STEPS:
            # Full-size inputs are taken first: the others are more likely biases.
            inputs = sorted(_crossed_inputs(node), key=lambda each: shape_of(each) != shape_of(value))
            pending += [(each, [Step(node, each), *steps]) for each in reversed(inputs)]


def to_product(weights: ir.Value) -> list[Step] | None:
    """The shortest way on to a product, which is its last step."""
    ways: list[tuple[ir.Value, list[Step]]] = [(weights, [])]
    for value, steps in itertools.islice(ways, _MOST_VISITS):
        for node in itertools.islice(graphs.readers(value), _MOST_BRANCHES):
            if _is_product(node):
                return [*steps, Step(node, value)]
            if value in _crossed_inputs(node) and len(steps) < _MOST_STEPS:
                ways.append((node.outputs[0], [*steps, Step(node, value)]))
    return None


class Factor(NamedTuple):
    """An operand or the result of a product, with a letter for each axis."""

    value: ir.Value
    letters: str


# Letters that no equation has. The last one is for the axis next to the matrices.
_LEADING = "0123456789"


def factors(product: ir.Node) -> tuple[Factor, Factor, Factor] | Declined:
    """The two operands and the result of a MatMul or an Einsum, whose ranks are known."""
    values = graphs.operand(product, 0), graphs.operand(product, 1), product.outputs[0]
    equation = "".join(product.attributes.get_string("equation", "...ij,...jk->...ik").split())
    left, arrow, right = equation.partition("->")
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        right = "..." * ("..." in left) + "".join(once)
    found = []
    for value, term in zip(values, [*left.split(","), right], strict=True):
        rank = len(known_shape(value))
        spare = rank - len(term.replace("...", ""))
        letters = term.replace("...", _LEADING[len(_LEADING) - spare :])
        if rank < 2 or len(set(letters)) != rank or len(letters) != rank:
            return Declined("one of the products is not of two matrices")
        found.append(Factor(value, letters))
    return found[0], found[1], found[2]
