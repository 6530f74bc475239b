"""Evaluates shape arithmetic and small constant expressions, on numbers or on symbolic dimensions."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import BOOL, LABEL_TYPES, Array, Facts
from opfuse.core.inference.call import Call, NotKnownError
from opfuse.core.inference.shapes import RESHAPES


def _equal(a: Dim, b: Dim) -> Dim:
    return 1 if a == b else 0 if dims.differ(a, b) else dims.unknown()


def _less(a: Dim, b: Dim) -> Dim:
    return 1 if dims.is_nonnegative(b - a - 1) else 0 if dims.is_nonnegative(a - b) else dims.unknown()


def _where(condition: Dim, a: Dim, b: Dim) -> Dim:
    return a if condition == 1 or a == b else b if condition == 0 else dims.unknown_integer()


def _divide(a: Array, b: Array) -> Any:
    return (
        np.frompyfunc(dims.divide, 2, 1)(a.astype(object), b.astype(object))
        if a.dtype.kind in "iu"
        else a / b
    )


# For each operator: the function on arrays of numbers, and on single symbolic dimensions.
_ELEMENTWISE: dict[str, tuple[Callable[..., Any], Callable[..., Dim] | None]] = {
    "Add": (np.add, operator.add),
    "Sub": (np.subtract, operator.sub),
    "Mul": (np.multiply, operator.mul),
    "Div": (_divide, dims.divide),
    "Neg": (np.negative, operator.neg),
    "Min": (lambda *xs: functools.reduce(np.minimum, xs), lambda *xs: functools.reduce(dims.minimum, xs)),
    "Max": (lambda *xs: functools.reduce(np.maximum, xs), lambda *xs: functools.reduce(dims.maximum, xs)),
    "Equal": (np.equal, _equal),
    "Less": (np.less, _less),
    "Greater": (np.greater, lambda a, b: _less(b, a)),
    "LessOrEqual": (np.less_equal, lambda a, b: _less(a, b + 1)),
    "GreaterOrEqual": (np.greater_equal, lambda a, b: _less(b, a + 1)),
    "Where": (np.where, _where),
    "Not": (np.logical_not, None),
    "And": (np.logical_and, None),
    "Or": (np.logical_or, None),
    "Abs": (np.abs, None),
    "Sqrt": (np.sqrt, None),
    "Reciprocal": (np.reciprocal, None),
    "Floor": (np.floor, None),
    "Ceil": (np.ceil, None),
}


def _is_symbolic(array: Array) -> bool:
    return array.dtype == object


def _as_dims(array: Array) -> Array:
    return array if _is_symbolic(array) else array.astype(np.int64).astype(object)


def _elementwise(op_type: str, inputs: Sequence[Array]) -> Any:
    on_numbers, on_dims = _ELEMENTWISE[op_type]
    if not any(map(_is_symbolic, inputs)):
        return on_numbers(*inputs)
    if on_dims is None or any(array.dtype.kind not in "iubO" for array in inputs):
        raise NotKnownError
    return np.frompyfunc(on_dims, len(inputs), 1)(*map(_as_dims, inputs))


def _check_range(numbers: Array, result: Facts) -> None:
    """Gives up on numbers that an integer result cannot hold, where runtimes may wrap, clamp or round."""
    if result.dtype is not None and result.dtype.is_integer():
        low, high = max(result.dtype.min, -(2**53)), min(result.dtype.max, 2**53)
        if not all(isinstance(each, dims.Expr) or low <= each <= high for each in numbers.ravel().tolist()):
            raise NotKnownError


def _castable(array: Array, result: Facts) -> Array:
    if array.dtype.kind not in "iubO":
        _check_range(array.astype(np.float64), result)
    return array


def _product(array: Array, axes: list[int], result: Facts) -> Array:
    product = np.asarray(_as_dims(array).prod(tuple(axes)), dtype=object)
    _check_range(product, result)
    return product


def _compute(call: Call, read: Callable[[int], Array], result: Facts, shape: list[int], output: int) -> Any:
    match call.op_type:
        case "Shape":
            return np.array(call.shape()[call.attribute("start") : call.attribute("end")], dtype=object)
        case "Size":
            return dims.product(call.shape())
        case "ConstantOfShape":
            fill = call.attribute("value")
            return np.full(shape, 0 if fill is None else fill.numpy().ravel()[0])
        case "Cast" | "CastLike" if not _is_symbolic(read(0)) or result.dtype in LABEL_TYPES:
            return _castable(read(0), result)
        case "Expand":
            return np.broadcast_to(read(0), shape)
        case "Transpose":
            return read(0).transpose(call.attribute("perm"))
        case "Concat":
            return np.concatenate([read(index) for index in range(len(call.inputs))], call.attribute("axis"))
        case "Gather":
            return np.take(read(0), read(1), call.attribute("axis", 0))
        case "Slice":
            index = [slice(None)] * read(0).ndim
            for axis, start, end, step in call.slices():
                index[axis] = slice(start, end, step)
            return read(0)[tuple(index)]
        case "Split":
            sizes = call.ints(1, "split")
            cuts = np.cumsum(sizes[:-1]) if sizes else call.output_count
            return np.split(read(0), cuts, call.attribute("axis", 0))[output]
        case "Range" if read(0).dtype.kind == "i":
            return read(0) + np.arange(shape[0]) * read(2)
        case "ReduceProd" if read(0).dtype.kind in "iO":
            return _product(read(0), call.reduced_axes(), result)
        case "Mod" if read(0).dtype.kind == read(1).dtype.kind == "i" and read(1).all():
            return (np.fmod if call.attribute("fmod", 0) else np.mod)(read(0), read(1))
        case op_type if op_type in RESHAPES:
            return read(0)
        case op_type if op_type in _ELEMENTWISE:
            return _elementwise(op_type, [read(index) for index in range(len(call.inputs))])
    raise NotKnownError


def evaluate(call: Call, inputs: Sequence[Array | None], result: Facts, output: int = 0) -> Array:
    """The contents of one output, whose dtype and shape are `result`. Raises one of GIVE_UP."""

    def read(index: int) -> Array:
        array = inputs[index]
        if array is None:
            raise NotKnownError
        return array

    shape = dims.as_ints(result.shape)
    if shape is None or result.dtype is None or result.dtype.is_string():
        raise NotKnownError
    # NumPy neither saturates nor rounds as ONNX does for the 8-bit and smaller floats.
    if result.dtype.bitwidth < 16 and result.dtype.numpy().kind not in "iub":
        raise NotKnownError
    with np.errstate(all="ignore"):
        array = np.asarray(_compute(call, read, result, shape, output)).reshape(shape)
        if _is_symbolic(array) and result.dtype in LABEL_TYPES:
            wrapped = [dims.wrapped(element, result.dtype.bitwidth) for element in array.flat]
            array = np.array(wrapped, dtype=object).reshape(shape)
        if _is_symbolic(array) and any(isinstance(element, dims.Expr) for element in array.flat):
            if result.dtype not in (*LABEL_TYPES, BOOL):
                raise NotKnownError
            return array
        return array.astype(result.dtype.numpy(), copy=False)
