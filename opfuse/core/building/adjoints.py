"""Pieces that gradients of standard and fused operators share."""

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import dims
from opfuse.core.graph.facts import Facts, dtype_of, known_shape, set_facts


def filled(b: Builder, number: float, model: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    """A tensor of the model's shape."""
    shape = known_shape(model)
    result = b.Expand(b.constant(number, dtype), Ruler(b, model).sizes(shape))
    set_facts(result, Facts(dtype, shape))
    return result


def only_where(b: Builder, condition: ir.Value, value: ir.Value) -> ir.Value:
    """Not a product with 0, which would let NaN through."""
    return b.Where(condition, value, b.like(0, value))


def sum_over(b: Builder, value: ir.Value, axes: list[int], keep: bool = False) -> ir.Value:
    return b.reduce("ReduceSum", value, axes, keep) if axes else value


def sum_to(b: Builder, gradient: ir.Value, operand: ir.Value, own_axes: int = 0) -> ir.Value:
    """Undo the operand's broadcast to the gradient's shape. Its last `own_axes` took no part in it."""
    shape = known_shape(operand)
    gradient = sum_over(b, gradient, list(range(len(known_shape(gradient)) - len(shape))))
    unequal = [axis for axis in range(len(shape) - own_axes) if shape[axis] != known_shape(gradient)[axis]]
    gradient = sum_over(b, gradient, [axis for axis in unequal if shape[axis] == 1], keep=True)
    unsure = [axis for axis in unequal if not isinstance(shape[axis], int)]
    if not unsure:
        return gradient
    # Only a run can tell if these were stretched from 1, so each is split into (copies, size).
    own, full = b.Shape(operand), b.Shape(gradient)
    copies = b.Where(b.Equal(own, b.constant(1)), full, b.constant(1))
    picks = [each for axis in range(len(shape)) for each in [len(shape) + axis] * (axis in unsure) + [axis]]
    split = b.reshape(
        gradient,
        b.Gather(b.Concat(own, copies, axis=0), b.constant(picks)),
        tuple(shape[pick] if pick < len(shape) else dims.unknown() for pick in picks),
    )
    return sum_over(b, split, [place for place, pick in enumerate(picks) if pick >= len(shape)])


def add_in_columns(b: Builder, matrix: ir.Value, columns: ir.Value, amounts: ir.Value) -> ir.Value:
    """matrix[i, columns[i]] += amounts[i], whatever further axes all three have."""
    places = b.unsqueeze(columns, [1])
    sums = b.Add(b.GatherElements(matrix, places, axis=1), b.unsqueeze(amounts, [1]))
    return b.ScatterElements(matrix, places, sums, axis=1)


def add_in_rows(b: Builder, matrix: ir.Value, rows: ir.Value, amounts: ir.Value) -> ir.Value:
    """matrix[rows[i]] += amounts[i], where rows are not negative and may repeat."""
    places = b.unsqueeze(rows, [1])
    if b.opset >= 16:
        # ONNX Runtime's ScatterND adds from several threads at once, and loses repeats.
        return b.ScatterElements(matrix, b.Expand(places, b.Shape(amounts)), amounts, axis=0, reduction="add")
    # Older opsets can only overwrite, so every repeat carries the total of them all.
    is_repeat = b.cast(b.Equal(places, rows), dtype_of(amounts))
    return b.ScatterND(matrix, places, b.Add(b.Gather(matrix, rows), b.MatMul(is_repeat, amounts)))
