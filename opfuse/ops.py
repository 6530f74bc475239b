"""Eager calls to the fused operators: NumPy arrays in and out, checked as Ascend checks them.

Every registered operator has one, under its name in snake case. bfloat16 arrays use `ml_dtypes.bfloat16`.
"""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse import plugins
from opfuse.core.graph.facts import BOOL, FLOAT32, Array
from opfuse.core.operators.operator import OPERATORS, Operand, Operator
from opfuse.errors import OpfuseError

_REQUIRED = inspect.Parameter.empty
# By operator name, with the record that each was made from.
_calls: dict[str, tuple[Operator, Callable[..., Any]]] = {}


def _python_name(name: str) -> str:
    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    return f"{snake}_" if keyword.iskeyword(snake) else snake


def _parameters(operator: Operator) -> dict[str, inspect.Parameter]:
    """The call's parameters in order, by the record's names for them."""
    defaults: dict[str, Any] = {}
    for slot in operator.inputs:
        if not slot.placeholder:
            defaults[slot.name] = None if slot.optional else _REQUIRED
    for attribute in operator.attributes:
        defaults[attribute.name] = _REQUIRED if attribute.required else attribute.default
    names = [name for name in operator.eager_order if name in defaults]
    names += [name for name in defaults if name not in names]
    names.sort(key=lambda name: defaults[name] is not _REQUIRED)

    parameters: dict[str, inspect.Parameter] = {}
    for name in names:
        spelled = _python_name(name)
        while any(spelled == each.name for each in parameters.values()):  # as for x and X
            spelled += "_"
        parameters[name] = inspect.Parameter(
            spelled, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=defaults[name]
        )
    return parameters


def _plain_dtype(operator: Operator, slot: Operand) -> np.dtype[Any] | None:
    """The dtype for Python numbers and lists, or None for NumPy's choice."""
    if isinstance(slot.dtype, ir.DataType):
        return slot.dtype.numpy()
    allowed = operator.types[slot.dtype]
    if FLOAT32 in allowed:
        return FLOAT32.numpy()
    if BOOL in allowed:
        return BOOL.numpy()
    return allowed[0].numpy() if len(allowed) == 1 else None


def _arrays(operator: Operator, given: Mapping[str, Any]) -> list[Array | None]:
    """Arrays keep their dtype. Python numbers and lists follow an earlier input of the same type."""
    arrays: list[Array | None] = []
    earlier: dict[ir.DataType | str, np.dtype[Any]] = {}
    for slot in operator.inputs:
        data = given.get(slot.name)
        if data is None:
            arrays.append(None)
            continue
        dtype = None if hasattr(data, "dtype") else earlier.get(slot.dtype, _plain_dtype(operator, slot))
        try:
            array = np.asarray(data, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise OpfuseError(f"expected an array of numbers: {error}") from error
        earlier.setdefault(slot.dtype, array.dtype)
        arrays.append(array)
    return arrays


def _specialised_call(operator: Operator) -> Callable[..., Any]:
    """The attributes say what the inputs are, so they come by keyword."""

    def call(*inputs: Any, **attributes: Any) -> Any:
        with operator.named_in_refusals():
            record = operator.for_call(attributes)
        return _eager_call(record)(*inputs, **attributes)

    call.__name__ = call.__qualname__ = _python_name(operator.name)
    call.__doc__ = operator.summary
    return call


def _eager_call(operator: Operator) -> Callable[..., Any]:
    if operator.specialised:
        return _specialised_call(operator)
    parameters = _parameters(operator)
    signature = inspect.Signature(list(parameters.values()))

    def call(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords).arguments
        given = {name: bound.get(each.name, each.default) for name, each in parameters.items()}
        attributes = {each.name: given[each.name] for each in operator.attributes}
        results = operator(*_arrays(operator, given), **attributes)
        absent = [None] * (len(operator.outputs) - len(results))
        outputs = (*results, *absent)
        return outputs[0] if len(outputs) == 1 else outputs

    call.__name__ = call.__qualname__ = _python_name(operator.name)
    call.__doc__ = f"{operator.summary}\n\nReturns {', '.join(slot.name for slot in operator.outputs)}."
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def _by_python_name() -> dict[str, Operator]:
    """Of two operators whose names come to the same, the first keeps it."""
    return {_python_name(name): OPERATORS[name] for name in reversed(OPERATORS)}


def __dir__() -> list[str]:
    plugins.load_installed()
    return sorted(_by_python_name())


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    operator = _by_python_name().get(name)
    if operator is None and not name.startswith("_"):
        plugins.load_installed()
        operator = _by_python_name().get(name)
    if operator is None:
        raise AttributeError(f"module 'opfuse.ops' has no attribute {name!r}")
    if operator.name not in _calls or _calls[operator.name][0] is not operator:
        _calls[operator.name] = operator, _eager_call(operator)
    return _calls[operator.name][1]
