"""The ways to take one class from each row: "the target's logit"."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import INT64, LABEL_TYPES, dtype_of, facts_of, known_shape, shape_of
from opfuse.core.inference import constant_of
from opfuse.core.patterns import ROW, Rows, Var, op, rows, through, views
from opfuse.core.rules import Declined
from opfuse.passes.support.shaping import as_vector

ONE_HOT = op.ReduceSum(rows("data") * through(views.carried, op.OneHot(Var("labels"))), axes=ROW)


@dataclass(frozen=True)
class Pick:
    """`result` is `rows[labels]`. A negative label counts from the end, and one out of range is an error."""

    result: ir.Value
    rows: Rows
    labels: ir.Value
    # TorchScript indexes all the rows at once, so that a label out of range strays into another row.
    flat_index: ir.Value | None = None
    # Why it cannot be fused, though it is a pick.
    objection: Declined | None = None

    @property
    def is_plain(self) -> bool:
        return self.flat_index is None and self.objection is None

    def stray(self, b: Builder, logits: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        """What the flat index reaches in a matrix of logits: the logit, its row and its column."""
        assert self.flat_index is not None
        index = b.cast(as_vector(b, self.flat_index), INT64)
        classes = Ruler(b, logits).sizes(known_shape(logits)[1:])
        column = b.Mod(index, classes)
        return b.Gather(b.as_vector(logits), index), b.Div(b.Sub(index, column), classes), column


def _counts(value: ir.Value, grid: Shape, axis: int, step: dims.Dim = 1) -> bool:
    """Whether the value holds each row's position along one axis of the grid of rows, times `step`."""
    sizes = dims.as_ints(grid)
    if sizes is not None and isinstance(step, int) and (array := constant_of(value)) is not None:
        return np.array_equal(array.ravel(), np.indices(sizes)[axis].ravel() * step)
    source = views.origin(value, views.carried)
    if graphs.producer(source, "Mul"):
        products = (Var("count") * Var("step")).matches(source)
        return any(_holds(each["step"], step) and _counts(each["count"], grid, axis) for each in products)
    if expand := graphs.producer(source, "Expand"):
        spread = shape_of(graphs.operand(expand, 0)) or ()
        along_axis = tuple(dim if index == axis else 1 for index, dim in enumerate(grid))
        if shape_of(source) != grid or (1,) * (len(grid) - len(spread)) + spread != along_axis:
            return False
        return _counts(graphs.operand(expand, 0), grid[axis : axis + 1], 0, step)
    numbers = graphs.producer(source, "Range")
    return (
        numbers is not None
        and shape_of(source) == (dims.product(grid),) == (grid[axis],)
        and _holds(graphs.operand(numbers, 0), 0)
        and _holds(graphs.operand(numbers, 2), step)
    )


def _holds(value: ir.Value, number: dims.Dim) -> bool:
    elements = facts_of(value).elements
    return elements is not None and elements.size == 1 and elements.item() == number


def _along_axis(node: ir.Node, data: ir.Value, index: ir.Value) -> Pick | None:
    rows = Rows.of(data, node.attributes.get_int("axis", 0))
    shape = shape_of(index)
    if rows is None or shape is None or len(shape) != len(rows.shape) or shape[rows.axis] != 1:
        return None
    # GatherElements also takes fewer labels than there are rows.
    unproven = Declined(
        "the labels and the logits are not proven to have the same rows",
        "give the logits and the labels the same dimension names when exporting, or fix both with --dim",
    )
    return Pick(node.outputs[0], rows, index, objection=None if rows.has_column(index) else unproven)


def _by_coordinates(node: ir.Node, data: ir.Value, index: ir.Value) -> Pick | None:
    rows, shape = Rows.of(data, -1), shape_of(index)
    if rows is None or not shape:
        return None
    grid, batch_dims = rows.shape[:-1], node.attributes.get_int("batch_dims", 0)
    if batch_dims == len(grid):
        fits = shape[: len(grid)] == grid and dims.product(shape[len(grid) :]) == 1
        return Pick(node.outputs[0], rows, index) if fits else None
    joined = graphs.producer(views.origin(index, views.widened), "Concat")
    if joined is None or batch_dims or len(joined.inputs) != len(rows.shape):
        return None
    *positions, labels = (graphs.operand(joined, each) for each in range(len(rows.shape)))
    # Concat itself insists that the labels have as many rows as the positions.
    fits = joined.attributes.get_int("axis") in (-1, len(shape) - 1) and all(
        shape_of(each) == (*grid, 1) and _counts(each, grid, axis) for axis, each in enumerate(positions)
    )
    return Pick(node.outputs[0], rows, labels) if fits and (shape_of(labels) or ())[-1:] == (1,) else None


def _addends(value: ir.Value, limit: int) -> list[ir.Value]:
    """The value as a sum of `limit` terms at most, nested on either side."""
    total = graphs.producer(value, "Add") if limit > 1 else None
    if total is None:
        return [value]
    left = _addends(graphs.operand(total, 0), limit - 1)
    return left + _addends(graphs.operand(total, 1), limit - len(left))


def _labels_among(terms: list[ir.Value], rows: Rows) -> ir.Value | None:
    """The one term that is left when each axis of rows has found its offsets."""
    grid, rest = rows.shape[:-1], list(terms)
    for axis, size in enumerate(grid):
        along_axis, step = (1, size, *[1] * (len(grid) - axis - 1)), dims.product(rows.shape[axis + 1 :])
        fitting = [each for each in rest if rows.padded(each) == (1,) * axis + along_axis]
        offsets = next((each for each in fitting if _counts(each, (size,), 0, step)), None)
        if offsets is None:
            return None
        rest.remove(offsets)
    return rest[0] if len(rest) == 1 and shape_of(rest[0]) == grid else None


def _by_flat_index(node: ir.Node, data: ir.Value, index: ir.Value) -> Pick | None:
    flat, total = shape_of(data), views.origin(index, views.carried)
    if not flat or dims.product(flat[1:]) != 1 or node.attributes.get_int("axis"):
        return None
    for earlier in views.trail(data, views.reshaped):
        rows = Rows.of(earlier, -1)
        labels = rows and len(rows.shape) > 1 and _labels_among(_addends(total, len(rows.shape)), rows)
        if rows and labels:
            return Pick(node.outputs[0], rows, labels, flat_index=index)
    return None


_GATHERS = {"GatherElements": _along_axis, "GatherND": _by_coordinates, "Gather": _by_flat_index}


def pick_of(node: ir.Node) -> Pick | None:
    if graphs.is_op(node, "ReduceSum") and (match := ONE_HOT.first(node.outputs[0])):
        objection = Declined(
            "a one-hot product makes NaN of any -inf in the row, which a fused loss would not",
            "take the target with a gather",
        )
        return Pick(match.result, match.rows("data"), match["labels"], objection=objection)
    if not graphs.is_op(node, *_GATHERS) or shape_of(node.outputs[0]) is None:
        return None
    pick = _GATHERS[node.op_type](node, graphs.operand(node, 0), graphs.operand(node, 1))
    return pick if pick and dtype_of(pick.labels) in LABEL_TYPES else None
