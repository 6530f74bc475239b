"""What holds for every built-in operator. A new one is tested here by giving its record `cases`."""

import dataclasses
import inspect
import pickle

import numpy as np
import pytest

import opfuse
from opfuse.core.operators.examples import example
from opfuse.core.operators.operator import OPERATORS
from opfuse.testing import check_op

opfuse.plugins.load_installed()
each_operator = pytest.mark.parametrize(
    "operator", [each for each in OPERATORS.values() if each.built_in], ids=lambda each: each.name
)


def calls(operator):
    """Each case, in the fewest combinations that have every dtype of every type variable."""
    for case in operator.cases:
        record = operator.for_call(case.attributes)
        for turn in range(max(map(len, record.types.values()), default=1)):
            types = {name: [allowed[turn % len(allowed)]] for name, allowed in record.types.items()}
            slots = zip(record.combinations(types)[0], record.padded(case.shapes), strict=False)
            like = [None if shape is None else (dtype, shape) for dtype, shape in slots]
            yield example(record, like, operator.complete(case.attributes))


@each_operator
def test_numpy_body_kernel_and_finite_differences_agree(operator):
    assert operator.cases
    for arrays, attributes in calls(operator):
        check_op(operator, *arrays, **attributes)


@each_operator
def test_a_wrong_numpy_function_is_noticed(operator):
    operator = operator.for_call(operator.cases[0].attributes)

    def doubled(*inputs, **attributes):
        return [2 * each for each in operator.call("compute", *inputs, **attributes)]

    with pytest.raises(opfuse.CheckFailedError):
        check_op(dataclasses.replace(operator, name="Own", compute=doubled, built_in=False))


@each_operator
def test_the_eager_call(operator):
    [name] = [each for each in dir(opfuse.ops) if each.replace("_", "") == operator.name.lower()]
    call = getattr(opfuse.ops, name)
    arrays, attributes = next(calls(operator))
    if operator.specialised:
        results = call(*arrays, **attributes)
        np.testing.assert_array_equal(results, operator(*arrays, **attributes), strict=True)
        return
    given = {slot.name: array for slot, array in zip(operator.inputs, arrays, strict=True)} | attributes
    by_letters = {name.replace("_", "").lower(): value for name, value in given.items()}
    results = call(*(by_letters[each.replace("_", "")] for each in inspect.signature(call).parameters))
    results = results if len(operator.outputs) > 1 else [results]
    assert len(results) == len(operator.outputs)
    for got, want in zip(results, operator(*arrays, **attributes), strict=False):
        np.testing.assert_array_equal(got, want, strict=True)
    assert pickle.loads(pickle.dumps(call)) is call
