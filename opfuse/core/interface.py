"""A model's inputs as its callers see them."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from opfuse.core import dims
from opfuse.core.facts import Array, dtype_name
from opfuse.core.inference.declarations import declared
from opfuse.errors import BadInputsError, OpfuseError, did_you_mean


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def dimension_names(model: ir.Model) -> list[str]:
    """The inputs' dynamic dimensions. One without a name goes by its place, such as `x[2]`."""
    sizes = (dim for value in model.graph.inputs for dim in declared(value).shape or ())
    return list(dict.fromkeys(filter(None, map(dims.handle_of, sizes))))


def check_dimension_names(model: ir.Model, given: Iterable[str]) -> None:
    known = dimension_names(model)
    for name in given:
        if name not in known:
            have = f"they have {', '.join(known)}" if known else "they have no dynamic dimensions"
            raise OpfuseError(f"the inputs have no dimension '{name}'{did_you_mean(name, known)}; {have}")


def fix_dimensions(model: ir.Model, sizes: Mapping[str, int]) -> None:
    """Write sizes into the inputs, so that a runtime refuses any others."""
    check_dimension_names(model, sizes)
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise OpfuseError(f"the dimension '{name}' needs one size of 1 or more, not {size!r}")
    for value in model.graph.inputs:
        handles = [dims.handle_of(dim) for dim in declared(value).shape or ()]
        if value.shape is not None and not sizes.keys().isdisjoint(handles):
            fixed = value.shape.copy(frozen=False)
            for axis, handle in enumerate(handles):
                if handle is not None and handle in sizes:
                    fixed[axis] = sizes[handle]
            value.shape = fixed


def _cast_exactly(name: str, array: Array, dtype: ir.DataType) -> Array:
    if dtype.is_string() and array.dtype.kind in "USO":
        return array.astype(str).astype(object)
    if array.dtype == dtype.numpy():
        return array
    if array.dtype.kind in "biuf" and not dtype.is_string():
        with np.errstate(all="ignore"):
            cast = array.astype(dtype.numpy())
            if (
                np.array_equal(cast.astype(array.dtype), array, equal_nan=True)
                and ((cast < 0) == (array < 0)).all()
            ):
                return cast
    raise BadInputsError(
        f"the input '{name}' must be {dtype_name(dtype)}, and this {array.dtype} array does not convert "
        "exactly; cast it before saving"
    )


def conform(model: ir.Model, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays as inputs for the model. A dtype is converted only where no value changes."""
    return conform_to(model.graph.inputs, required_inputs(model), arrays)


def conform_to(
    accepted: Iterable[ir.Value], required: Iterable[ir.Value], arrays: Mapping[str, Array]
) -> dict[str, Array]:
    if not isinstance(arrays, Mapping):
        raise BadInputsError(f"the inputs must be a dict of arrays by name, not a {type(arrays).__name__}")
    inputs = {value.name or "": value for value in accepted}
    for name in arrays:
        if name not in inputs:
            raise BadInputsError(
                f"the model has no input '{name}'{did_you_mean(name, inputs)}; it has {', '.join(inputs)}"
            )
    if missing := [value.name or "" for value in required if value.name not in arrays]:
        raise BadInputsError(f"no array is given for the input {', '.join(map(repr, missing))}")
    result = {}
    sizes: dict[str, tuple[str, int]] = {}
    for name, given in arrays.items():
        facts, array = declared(inputs[name]), np.asarray(given)
        if not dims.may_equal(facts.shape, array.shape):
            raise BadInputsError(
                f"the input '{name}' must have shape {dims.describe(facts.shape)}, not {list(array.shape)}"
            )
        for dim, size in zip(facts.shape or (), array.shape, strict=False):
            label = dims.name_of(dim)
            if label and sizes.setdefault(label, (name, size))[1] != size:
                other, known = sizes[label]
                raise BadInputsError(
                    f"the dimension '{label}' is {size} in the input '{name}' but {known} in '{other}'"
                )
        result[name] = array if facts.dtype is None else _cast_exactly(name, array, facts.dtype)
    return result
