"""RmsNorm and AddRmsNorm, against float64 NumPy."""

import re

import numpy as np
import pytest

import opfuse
from opfuse.core.graph.facts import Facts
from opfuse.custom_ops.rms_norm import RMS_NORM
from opfuse.hardware.chips import CHIPS
from support import BACKENDS, BF16, FLOATS, normal, run_node

STEP = {np.float32: 2e-6, np.float16: 2.0**-10, BF16: 2.0**-7}


def exact(x, gamma, epsilon):
    x, gamma = x.astype(np.float64), gamma.astype(np.float64)
    rstd = (np.mean(x * x, tuple(range(-gamma.ndim, 0)), keepdims=True) + epsilon) ** -0.5
    return x * rstd * gamma, rstd


def norm(backend, x, gamma, threads=0, **attributes):
    return run_node(backend, "RmsNorm", [x, gamma], [x.dtype, np.float32], threads, **attributes)


def add_norm(backend, x1, x2, gamma, threads=0):
    return run_node(backend, "AddRmsNorm", [x1, x2, gamma], [x1.dtype, np.float32, x1.dtype], threads)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "count"), [((5,), 1), ((700, 77), 1), ((2, 3, 5, 9), 2), ((2, 600_000), 1)]
)
def test_the_native_kernel_rounds_once(dtype, shape, count):
    x = (normal(*shape) + 3).astype(dtype)
    for gamma_type in {dtype, np.float32}:
        gamma = normal(*shape[-count:], dtype=gamma_type, seed=1)
        y, rstd = norm("native", x, gamma, epsilon=0.25)
        want_y, want_rstd = exact(x, gamma, 0.25)
        np.testing.assert_allclose(y.astype(np.float64), want_y, STEP[dtype], 1e-7)
        np.testing.assert_allclose(rstd, want_rstd.astype(np.float32), 5e-7, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_sum_is_rounded_and_no_result_depends_on_the_thread_count(dtype):
    x1, x2, gamma = (
        normal(900, 130, dtype=dtype),
        normal(900, 130, dtype=dtype, seed=1),
        normal(130, dtype=dtype),
    )
    one, three = (add_norm("native", x1, x2, gamma, threads) for threads in (1, 3))
    assert [each.tobytes() for each in one] == [each.tobytes() for each in three]
    assert one[2].tobytes() == (x1 + x2).tobytes()
    np.testing.assert_allclose(one[0].astype(np.float64), exact(x1 + x2, gamma, 1e-6)[0], STEP[dtype], 1e-7)


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_tensors_and_rows_that_are_not_finite(backend):
    y, rstd = norm(backend, normal(0, 3, 4), normal(4))
    assert (y.shape, rstd.shape) == ((0, 3, 4), (0, 3, 1))
    x = np.array([[0, 0], [np.nan, 1], [3, 3], [np.inf, 1]], np.float32)
    y, _ = norm(backend, x, np.ones(2, np.float32))
    np.testing.assert_allclose(y[:3], [[0, 0], [np.nan, np.nan], [1, 1]], 1e-6)
    if backend != "portable":  # there ONNX Runtime 1.20 runs its own norm, which makes the whole row NaN
        np.testing.assert_array_equal(y[3], [np.nan, 0])


@pytest.mark.parametrize("backend", ["native", "python"])
def test_a_row_of_nothing_has_a_mean_of_zero(backend):
    y, rstd = norm(backend, normal(2, 0), normal(0), epsilon=0.25)
    assert (y.shape, rstd.tolist()) == ((2, 0), [[2], [2]])


@pytest.mark.parametrize(
    ("x", "gamma", "message"),
    [((2, 3), (2,), "not the end of"), ((3,), (1, 3), "not the end of"), ((3,), (), "rank 1 or more")],
)
def test_python_and_the_library_refuse_a_gamma_that_does_not_fit(x, gamma, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.ops.rms_norm(normal(*x), normal(*gamma))
    with pytest.raises(Exception, match=message):
        norm("library", normal(*x), normal(*gamma))


def test_the_library_refuses_a_sum_that_would_broadcast():
    with pytest.raises(Exception, match="x2 has shape"):
        add_norm("library", normal(2, 3), normal(1, 3), normal(3))


@pytest.mark.parametrize(
    ("chip", "width", "gamma_type", "is_refused"),
    [
        ("Ascend910B3", 8, np.float32, False),
        ("Ascend910B3", 8, BF16, True),
        ("Ascend310P3", 16, np.float16, False),
        ("Ascend310P3", 16, np.float32, True),
        ("Ascend310P3", 8, np.float16, True),
    ],
)
def test_limits_of_the_chips(chip, width, gamma_type, is_refused):
    inputs = [
        Facts.of_array(normal(2, width, dtype=np.float16)),
        Facts.of_array(normal(width, dtype=gamma_type)),
    ]
    assert bool(CHIPS[chip].refusal(RMS_NORM, inputs, {"epsilon": 1e-6})) == is_refused


@pytest.mark.parametrize(
    ("chip", "mixed"),
    [("Ascend910B3", [("FLOAT16", "FLOAT"), ("BFLOAT16", "FLOAT")]), ("Ascend310P3", [])],
)
def test_a_chip_lists_only_the_dtypes_that_go_together(chip, mixed):
    pairs = [
        tuple(each[slot][0].name for slot in RMS_NORM.inputs) for each in CHIPS[chip].combinations(RMS_NORM)
    ]
    assert [(x, gamma) for x, gamma in pairs if x != gamma] == mixed
    assert ("FLOAT16", "FLOAT16") in pairs


def test_info_names_each_dtype_once(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    listed = re.findall(r" RmsNorm: (.*\S)", cli("info").out)
    assert "float32, float16" in listed
    assert all(each.count("float32") == 1 for each in listed)
