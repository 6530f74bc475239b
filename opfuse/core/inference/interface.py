"""A model's inputs as its callers see them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import dims
from opfuse.core.graph.facts import Array, Facts, dtype_name
from opfuse.core.inference.declarations import declared
from opfuse.errors import BadInputsError, OpfuseError, did_you_mean


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def is_optional(value: ir.Value) -> bool:
    return isinstance(value.type, ir.OptionalType)


def is_sequence(value: ir.Value) -> bool:
    held = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return isinstance(held, ir.SequenceType)


def tensor_facts(value: ir.Value, facts: Facts) -> Facts:
    """For a sequence or an optional, the declared facts of the tensors in it. Otherwise `facts`."""
    if value.dtype is None or isinstance(value.type, ir.TensorType):
        return facts
    return declared(ir.Value(type=ir.TensorType(value.dtype), shape=value.shape))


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


def _as_text(name: str, array: Array) -> Array:
    try:
        words = [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
    except UnicodeDecodeError as error:
        raise BadInputsError(f"the input '{name}' holds bytes that are not UTF-8") from error
    return np.array(words, object).reshape(array.shape)


def _cast_exactly(name: str, array: Array, dtype: ir.DataType) -> Array:
    if dtype.is_string() and array.dtype.kind in "USO":
        return _as_text(name, array)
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


def _as_tensor(name: str, given: Any, facts: Facts) -> Array:
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise BadInputsError(f"the input '{name}' must be one array, not a list of different ones") from error
    if not dims.may_equal(facts.shape, array.shape):
        raise BadInputsError(
            f"the input '{name}' must have shape {dims.describe(facts.shape)}, not {list(array.shape)}"
        )
    return array if facts.dtype is None else _cast_exactly(name, array, facts.dtype)


def _as_input(value: ir.Value, given: Any) -> Any:
    name, facts = f"{value.name}", tensor_facts(value, declared(value))
    if isinstance(given, dict) and facts.dtype is None:  # a map
        return given
    if not is_sequence(value):
        return _as_tensor(name, given, facts)
    if not isinstance(given, list | tuple):
        raise BadInputsError(
            f"the input '{name}' is a sequence: give a list of arrays, or the keys '{name}/0', '{name}/1' and so on"
        )
    return [_as_tensor(f"{name}/{index}", each, facts) for index, each in enumerate(given)]


def _with_lists(inputs: Mapping[str, ir.Value], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """An .npz file holds a sequence as `name/0`, `name/1` and so on."""
    gathered = dict(arrays)
    for name, value in inputs.items():
        if is_sequence(value) and name not in gathered:
            parts: list[Any] = []
            while (key := f"{name}/{len(parts)}") in gathered and key not in inputs:
                parts.append(gathered.pop(key))
            if parts:
                gathered[name] = parts
    return gathered


def conform(model: ir.Model, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays as inputs for the model. A dtype is converted only where no value changes."""
    return conform_to(model.graph.inputs, required_inputs(model), arrays)


def conform_to(
    accepted: Iterable[ir.Value], required: Iterable[ir.Value], arrays: Mapping[str, Any]
) -> dict[str, Any]:
    if not isinstance(arrays, Mapping):
        raise BadInputsError(f"the inputs must be a dict of arrays by name, not a {type(arrays).__name__}")
    inputs = {value.name or "": value for value in accepted}
    given = {name: each for name, each in _with_lists(inputs, arrays).items() if each is not None}
    for name in given:
        if name not in inputs:
            raise BadInputsError(
                f"the model has no input '{name}'{did_you_mean(name, inputs)}; it has {', '.join(inputs)}"
            )
    if missing := [value.name for value in required if value.name not in given and not is_optional(value)]:
        raise BadInputsError(f"no array is given for the input {', '.join(map(repr, missing))}")
    return {name: _as_input(inputs[name], each) for name, each in given.items()}
