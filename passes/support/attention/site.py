"""A site, read as query, key, value and what happens to the scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import dtype_of, known_shape
from opfuse.core.patterns import views
from opfuse.core.rules import Declined, decline_unless_float
from opfuse.passes.support.attention import paths
from opfuse.passes.support.attention.paths import Factor, Step
from opfuse.passes.support.attention.scores import Scores

_NO_ATTENTION = Declined("the products do not pair queries with keys and then keys with values")
_UNEQUAL = Declined("the operands of an Einsum are not proven to agree in size")


@dataclass(frozen=True)
class Matrices:
    """A value as a stack of matrices, with the sequence on their rows."""

    value: ir.Value
    # Which of the value's axes each axis of the stack is, or None where it broadcasts.
    axes: Sequence[int | None]

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else known_shape(self.value)[axis] for axis in self.axes)


@dataclass(frozen=True)
class Site:
    query: Matrices
    key: Matrices
    value: Matrices
    result: Matrices
    scores: Scores
    # The scores' shapes at the softmax and at the second product.
    at_softmax: Shape
    at_end: Shape
    # Every value of the scores' size.
    large: list[ir.Value]


def _matrices(factor: Factor, letters: str) -> Matrices | None:
    if not set(letters[-2:]) <= set(factor.letters) <= set(letters):
        return None
    axes = [factor.letters.index(each) if each in factor.letters else None for each in letters]
    return Matrices(factor.value, axes)


def _sizes_agree(product: ir.Node, operands: Sequence[Factor], summed: str) -> bool:
    """Einsum also broadcasts the axis that it sums over, and runtimes differ on a 0 beside a 1."""
    sizes: list[dict[str, Dim]] = [
        dict(zip(each.letters, known_shape(each.value), strict=True)) for each in operands
    ]
    pairs = {letter: (sizes[0][letter], sizes[1][letter]) for letter in sizes[0].keys() & sizes[1].keys()}
    return product.op_type == "MatMul" or all(
        a == b or (letter != summed and 1 in (a, b)) for letter, (a, b) in pairs.items()
    )


def _first_product(product: ir.Node) -> tuple[Matrices, Matrices] | Declined:
    found = paths.factors(product)
    if isinstance(found, Declined):
        return found
    left, right, result = found
    leading, rows, columns = result.letters[:-2], result.letters[-2], result.letters[-1]
    summed = "".join(set(left.letters + right.letters) - set(result.letters))
    first, second = (left, right) if rows in left.letters else (right, left)
    query, key = _matrices(first, leading + rows + summed), _matrices(second, leading + columns + summed)
    if len(summed) != 1 or query is None or key is None:
        return _NO_ATTENTION
    return (query, key) if _sizes_agree(product, found[:2], summed) else _UNEQUAL


def _second_product(step: Step, transpose: ir.Node | None) -> tuple[Matrices, Matrices] | Declined:
    found = paths.factors(step.node)
    if isinstance(found, Declined):
        return found
    weights, other = found[:2] if step.node.inputs[0] is step.source else (found[1], found[0])
    order = views.permutation(transpose) if transpose else range(len(weights.letters))
    letters = "".join(letter for _, letter in sorted(zip(order, weights.letters, strict=True)))
    extra = [each for each in other.letters if each not in letters]
    leading = "".join(extra[:-1]) + letters[:-2]
    if not extra or letters[-1] in found[2].letters or len(found[2].letters) != len(leading) + 2:
        return _NO_ATTENTION
    # Of the value's own axes, a MatMul has the head size last, or before the keys if the value comes first.
    value = _matrices(other, leading + letters[-1] + extra[-1])
    result = _matrices(found[2], leading + letters[-2] + extra[-1])
    if value is None or result is None:
        return _NO_ATTENTION
    return (value, result) if _sizes_agree(step.node, found[:2], letters[-1]) else _UNEQUAL


def _decline_operand(value: ir.Value, role: str) -> Declined | None:
    if (dtype := dtype_of(value)) is not None and not dtype.is_floating_point():
        return Declined("the scores or the probabilities are quantised")
    return decline_unless_float(value, role)


def read(product: ir.Node, before: list[Step], after: list[Step]) -> Site | Declined:
    """`before` leads from the first product to the softmax, and `after` from it through the second one."""
    *after, last = after
    operands = {"the query": graphs.operand(product, 0), "the key": graphs.operand(product, 1)}
    operands |= {"the value": last.other, "the scores": product.outputs[0], "the result": last.result}
    large = [product.outputs[0], *(step.result for step in before), *(step.source for step in (*after, last))]
    for role, each in (*operands.items(), *(("the scores", each) for each in large)):
        if declined := _decline_operand(each, role):
            return declined
    scores = Scores([known_shape(product.outputs[0])])
    for step in before:
        if declined := scores.read_before_softmax(step):
            return declined
    transpose = after.pop() if after and graphs.is_op(after[-1].node, "Transpose") else None
    for step in after:
        if declined := scores.read_after_softmax(step, dtype_of(last.other)):
            return declined
    first, second = _first_product(product), _second_product(last, transpose.node if transpose else None)
    if isinstance(first, Declined):
        return first
    if isinstance(second, Declined):
        return second
    at_softmax, at_end = known_shape(large[len(before)]), known_shape((transpose or last).source)
    return Site(*first, *second, scores, at_softmax, at_end, large)
