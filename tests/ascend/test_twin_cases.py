"""The twin's sizes, values and tolerances. NumPy in float32 plays the kernel."""

import math

import numpy as np
import pytest

from opfuse.ascend.twin import sizes, tolerance
from opfuse.ascend.twin.values import Values
from opfuse.chip_families import Family
from opfuse.core.expressions import parse

ONE = np.float32(1)


def tanh(x):
    grown = np.exp(2 * np.clip(x, -8.8, 8.8))
    return (grown - 1) / (grown + 1)


def erf(x):
    return np.vectorize(math.erf, otypes=[np.float32])(x)


def wrong_count(steps, kernel, dtype="float32"):
    expression = parse(f"input x float32; input w float32; {steps}; output y {dtype}")
    arrays = Values(expression).draw([(5000,), (5000,)])
    (expected,) = expression.evaluate(arrays)
    with np.errstate(all="ignore"):
        got = kernel(*arrays).astype(expected.dtype)
    return tolerance.wrong_elements(expression, 0, arrays, got, expected, Family.A2).size


# The steps, a right kernel that rounds differently, and a wrong one.
KERNELS = {
    "cancellation": (
        "t = Tanh x; y = Sub t x",
        lambda x, w: tanh(x) - x,
        lambda x, w: tanh(x) * 1.00001 - x,
    ),
    "floor at a boundary": (
        "a = Log x; b = Exp a; y = Floor b",
        lambda x, w: np.floor(np.exp(np.log(x)) * np.nextafter(ONE, 0)),
        lambda x, w: np.rint(np.exp(np.log(x))),
    ),
    "comparison at a boundary": (
        "a = Div x 3; b = Mul a 3; c = Less b x; y = Where c x w",
        lambda x, w: np.where(x * (ONE / 3) * 3 < x, x, w),
        lambda x, w: np.where(x / 3 * 3 < x, x, -w),
    ),
    "equal inputs": (
        "c = Less x w; y = ToFloat c",
        lambda x, w: x < w,
        lambda x, w: x <= w,
    ),
    "a distant threshold": (
        "y = Clip x -600 600",
        lambda x, w: np.clip(x, -600, 600),
        lambda x, w: np.clip(x, -601, 600),
    ),
    "nan": ("y = Max x w", np.maximum, np.fmax),
    "ties": ("y = Round x", lambda x, w: np.rint(x) + 0, lambda x, w: np.floor(x + 0.5)),
    "the other gelu": (
        "y = Gelu x",
        lambda x, w: x / 2 * (1 + erf(x * 0.70710678)),
        lambda x, w: x / 2 * (1 + tanh(0.79788456 * (x + 0.044715 * x**3))),
    ),
    "a pole": (
        "t = Tanh x; d = Sub t x; y = Div w d",
        lambda x, w: w / (tanh(x) - x),
        lambda x, w: w / (tanh(x) - w),
    ),
    "a branch that is not taken": (
        "z = Sub x x; q = Div w z; c = Less x 0; y = Where c q w",
        lambda x, w: np.where(x < 0, w / (x - x), w),
        lambda x, w: np.where(x < 0, w / (x - x), x),
    ),
    "a large sine": (
        "a = Mul x 1000; y = Sin a",
        lambda x, w: np.where(abs(x * 1000) > 65504, 0, np.sin(x * 1000)),
        lambda x, w: np.sin(x * 1000.01),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_right_kernel_passes(name, dtype):
    steps, right, _ = KERNELS[name]
    assert wrong_count(steps, right, dtype) == 0


@pytest.mark.parametrize("name", KERNELS)
def test_a_wrong_kernel_fails(name):
    steps, _, wrong = KERNELS[name]
    assert wrong_count(steps, wrong) > 0


def test_rounding_that_the_expression_asks_for_is_required():
    steps = "a = Mul x w; b = ToFloat16 a; y = Add b x"
    assert wrong_count(steps, lambda x, w: (x * w).astype(np.float16) + x, "float16") == 0
    assert wrong_count(steps, lambda x, w: x * w + x, "float16") > 0


def test_most_results_are_finite_and_some_are_not():
    expression = parse(
        "input x float16; input w float32; a = Log x; b = Neg w; c = Sqrt b; y = Mul a c; output y float32"
    )
    (y,) = expression.evaluate(Values(expression).draw([(4000,), (4000,)]))
    assert 0.7 < np.isfinite(y).mean() < 0.99


def test_sizes_keep_the_pattern_of_broadcasting():
    cases = sizes.cases([(("batch", 128, "n"), (128, 1)), ((2, 64, 10), (64, 1))], [[0, 1]], cores=40)
    shapes = [each.shapes for each in cases]
    assert all(gain == (x[1], 1) for x, gain in shapes)
    assert {((3, 128, 3), (128, 1)), ((2, 64, 10), (64, 1))} <= set(shapes)
    assert all({0, 1, 41} <= {x[axis] for x, _ in shapes} for axis in range(3))
    assert max(math.prod(each.shapes[0]) / each.cores for each in cases) > 70_000


def test_an_output_of_a_broadcast_input_gets_long_too():
    cases = sizes.cases([(("rows", 8), ("rows", 1))], [[0, 1], [1]], cores=40)
    assert max(each.shapes[1][0] for each in cases) > 70_000


def test_two_dynamic_sizes_on_an_axis_may_broadcast():
    shapes = {each.shapes for each in sizes.cases([(("a",), ("b",))], [[0, 1]], cores=8)}
    assert {((1,), (67,)), ((67,), (1,)), ((33,), (33,))} <= shapes


@pytest.mark.parametrize("call", [((),), ((1, 1),), ((2,) * 20, (2, 1) * 10), ((2**20, 2**20), (2**20,))])
def test_sizes_stay_small(call):
    assert 0 < max(math.prod(each.shapes[0]) for each in sizes.cases([call], [[0]], cores=48)) <= 2**20


def test_a_broadcast_gets_a_row_that_16_bits_cannot_index():
    cases = sizes.cases([(("B", 64, "T"), (64, 1))], [[0, 1]], 48)
    assert any(case.shapes[0][-1] > 2**16 and case.shapes[1][0] > 1 for case in cases)
