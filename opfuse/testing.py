"""Tests for any operator, opfuse's own or a user's."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse import plugins
from opfuse.autodiff import add_gradients
from opfuse.core import io
from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import FLOAT32, Array, Facts, dtype_name, set_facts
from opfuse.core.graph.names import Names
from opfuse.core.inference.declarations import declare
from opfuse.core.operators.examples import example
from opfuse.core.operators.operator import (
    DOMAIN,
    DOMAIN_VERSION,
    OPERATORS,
    Case,
    IllegalOperandsError,
    Operator,
)
from opfuse.core.rules import bodies
from opfuse.core.rules.editing import Editor
from opfuse.errors import CheckFailedError, OpfuseError, did_you_mean
from opfuse.runtime import library
from opfuse.runtime.runner import Runner
from opfuse.verification.comparison import Tolerance, compare, narrowest

__all__ = ["check_op"]

_OPSET = 20
_SHAPE = (3, 5)
_ELEMENTS_TRIED = 48
# A slope that is known this well needs no other step.
_GOOD_ENOUGH = 1e-3
# A NumPy function may round to 16 bits at every step.
_RTOL: dict[ir.DataType | None, float] = {ir.DataType.FLOAT16: 1e-2, ir.DataType.BFLOAT16: 5e-2}
_Inputs = Sequence[Array | None]


def _is_float(array: Array | None) -> bool:
    dtype = None if array is None else Facts.of_array(array).dtype
    return dtype is not None and dtype.is_floating_point()


def _model(
    operator: Operator, inputs: _Inputs, attributes: Mapping[str, Any], weights: _Inputs = ()
) -> ir.Model:
    """One node. With weights, the only output is the weighted sum of its results, named `0`."""
    values = [
        None if array is None else ir.Value(name=slot.name)
        for slot, array in zip(operator.inputs, inputs, strict=True)
    ]
    for value, array in zip(values, inputs, strict=True):
        if value is not None and array is not None:
            set_facts(value, Facts.of_array(array))
            declare(value)
    b = Builder(max(_OPSET, operator.min_opset))
    outputs = list(b.fused(operator, *values, **attributes))
    if weights:
        pairs = [
            (b.cast(y, FLOAT32), b.constant(w, FLOAT32))
            for y, w in zip(outputs, weights, strict=True)
            if w is not None
        ]
        outputs = [b.Sum(*(b.ReduceSum(b.Mul(*pair), keepdims=0) for pair in pairs))]
    imports = {"": b.opset, DOMAIN: DOMAIN_VERSION}
    graph = ir.Graph(list(filter(None, values)), [], nodes=[], opset_imports=imports, name=operator.name)
    model = ir.Model(graph, ir_version=10)
    for index, output in enumerate(outputs):
        output.name = str(index)
        declare(output)
    Editor(graph, Names(model)).append(b, outputs, operator.name)
    graph.outputs.extend(outputs)
    return model


def _run(model: ir.Model, backend: str, operator: Operator, inputs: _Inputs) -> list[Array]:
    bodies.attach_functions(model)
    feed = {
        slot.name: array for slot, array in zip(operator.inputs, inputs, strict=True) if array is not None
    }
    return list(Runner.of(io.serialize(model), backend)(feed).values())


def _slope(objective: Callable[[float], Array], unit: float) -> tuple[float, float]:
    """The slope at 0 of a sum of terms, and how far off it may be, from the step that suits it best."""
    middle, estimates = objective(0.0), []

    def differences(step: float) -> tuple[float, float, float]:
        low, high = objective(-step), objective(step)
        moved = (low != middle) | (high != middle)
        rounding = (
            2.0**-23 * np.abs(middle[moved]).sum()
            if moved.any()
            else 2.0**-24 * np.abs(middle).max(initial=0)
        )
        return (
            (high - low).sum() / (2 * step),
            abs((high - middle + (low - middle)).sum()) / step,
            rounding / step,
        )

    for step in unit * 2.0 ** np.array([-5, -8, -11, -2]):
        (coarse, coarse_bend, _), (slope, bend, rounding) = differences(step), differences(step / 2)
        # A kink bends as much at any step, and its slope is anything between those on its two sides.
        kink = bend if bend > 0.75 * coarse_bend else 0
        estimates.append((slope, 2 * abs(slope - coarse) + rounding + kink))
        if estimates[-1][1] < _GOOD_ENOUGH * abs(slope):
            break
    return min(
        (each for each in estimates if np.isfinite(sum(each))), key=lambda each: each[1], default=(0, np.inf)
    )


def _check_results(operator: Operator, inputs: _Inputs, attributes: Mapping[str, Any]) -> None:
    expected = operator(*inputs, **attributes)
    dtype = narrowest(Facts.of_array(each).dtype for each in (*inputs, *expected) if each is not None)
    tolerance = Tolerance(_RTOL.get(dtype), through=dtype)
    for backend, what, applies in (
        ("portable", "body", operator.body),
        ("python", "custom op", library.find("bridge")),
        ("native", "kernel", operator.has_kernel and library.find("kernels")),
    ):
        actual = _run(_model(operator, inputs, attributes), backend, operator, inputs) if applies else []
        for slot, want, got in zip(operator.outputs, expected, actual, strict=False):
            if fault := compare(want, got, tolerance).fault:
                raise CheckFailedError(
                    f"{operator.name}: against its NumPy function, its {what}'s {slot.name} {fault}"
                )


def _check_gradient(operator: Operator, inputs: _Inputs, attributes: Mapping[str, Any]) -> None:
    random = np.random.default_rng(0)
    outputs = operator(*inputs, **attributes)
    weights = [
        random.standard_normal(each.shape, np.float32) if _is_float(each) else None for each in outputs
    ]
    floats = {index: array for index, array in enumerate(inputs) if array is not None and _is_float(array)}
    if not floats or all(each is None for each in weights):
        return
    model = _model(operator, inputs, attributes, weights)
    if operator.bprop is None:  # a body need not read every input
        bodies.expand(model)
        read = {value.name for value in model.graph.inputs if value.uses()}
        floats = {index: array for index, array in floats.items() if operator.inputs[index].name in read}
    add_gradients(model, "0", [operator.inputs[index].name for index in floats])
    _, *gradients = _run(model, "native" if library.find("kernels") else "portable", operator, inputs)
    wide = [x.astype(np.float64) if x is not None and _is_float(x) else x for x in inputs]
    tolerance = 0.005 + _RTOL.get(narrowest(Facts.of_array(each).dtype for each in floats.values()), 1e-4)

    def objective(index: int, place: int, step: float) -> Array:
        moved = np.array(wide[index])
        moved.reshape(-1)[place] += step
        results = operator.call(
            "compute", *wide[:index], moved, *wide[index + 1 :], **operator.complete(attributes)
        )
        return np.concatenate(
            [
                np.ravel(y * w.astype(np.float64))
                for y, w in zip(results, weights, strict=True)
                if w is not None
            ]
        )

    for (index, array), gradient in zip(floats.items(), gradients, strict=True):
        places = random.permutation(array.size)[:_ELEMENTS_TRIED]
        unit = min(1.0, float(np.abs(array.astype(np.float64)).max(initial=0)) or 1.0)
        with np.errstate(all="ignore"):
            slopes = [_slope(functools.partial(objective, index, place), unit) for place in places]
        if slopes and not any(np.isfinite(doubt) for _, doubt in slopes):
            raise CheckFailedError(
                f"{operator.name}: its results are not finite near these inputs; pass others"
            )
        typical = max((abs(slope) for slope, _ in slopes), default=0) / 4
        for place, (slope, doubt) in zip(places, slopes, strict=True):
            claim = float(gradient.flat[place])
            if np.isfinite(doubt) and not abs(claim - slope) <= tolerance * (abs(slope) + typical) + doubt:
                where = list(map(int, np.unravel_index(place, array.shape)))
                raise CheckFailedError(
                    f"{operator.name}: its gradient for {operator.inputs[index].name}{where} is {claim:.4g}, "
                    f"but finite differences give {slope:.4g}"
                )


def _generated(
    operator: Operator, attributes: Mapping[str, Any]
) -> Iterator[tuple[_Inputs, Mapping[str, Any]]]:
    for case in operator.cases or [Case([_SHAPE] * len(operator.inputs))]:
        record = operator.for_call({**case.attributes, **attributes})
        for dtypes in record.combinations(record.types):
            try:
                slots = zip(dtypes, record.padded(case.shapes), strict=False)
                like = [None if shape is None else (dtype, tuple(shape)) for dtype, shape in slots]
                settings = operator.complete({**case.attributes, **attributes})
                if not operator.cases:  # a case's shapes need only suit its `example`
                    operator.check([Facts(*each) for each in like if each], settings)
                arrays, settings = example(record, like, settings)
                operator.check([None if each is None else Facts.of_array(each) for each in arrays], settings)
            except IllegalOperandsError as error:
                raise OpfuseError(
                    f"pass {operator.name} some inputs, since generated ones do not suit it: {error}"
                ) from error
            yield arrays, settings


def check_op(operator: Operator | str, /, *inputs: Array | None, **attributes: Any) -> None:
    """Raise CheckFailedError unless the body, the NumPy function and the kernel agree, as far as each exists,
    and the gradient agrees with finite differences.

    Without inputs, every dtype combination is tried on the record's cases, or else on random inputs of shape
    [3, 5]. The operator gets registered.
    """
    plugins.load_installed()
    if isinstance(operator, str):
        if operator not in OPERATORS:
            raise OpfuseError(f"there is no operator '{operator}'{did_you_mean(operator, OPERATORS)}")
        operator = OPERATORS[operator]
    plugins.register(operator)
    padded = operator.for_call(attributes).padded(inputs) if inputs else []
    given = [None if each is None else np.asarray(each) for each in padded]
    for arrays, settings in [(given, attributes)] if inputs else _generated(operator, attributes):
        try:
            record = operator.for_call(settings)
            _check_results(record, arrays, settings)
            if record.bprop or record.body:
                _check_gradient(record, arrays, settings)
        except OpfuseError as error:
            dtypes = ", ".join(dtype_name(Facts.of_array(each).dtype) for each in arrays if each is not None)
            message = str(error) if str(error).startswith(operator.name) else f"{operator.name}: {error}"
            raise type(error)(f"{message} (on {dtypes})") from error
