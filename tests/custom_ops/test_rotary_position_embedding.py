"""RotaryPositionEmbedding, against products of complex numbers in float64."""

import itertools

import numpy as np
import pytest

import opfuse
from opfuse.core.graph.facts import FLOAT16, Facts
from opfuse.custom_ops.rotary_position_embedding import ROTARY
from opfuse.hardware.chips import CHIPS
from support import BACKENDS, BF16, FLOATS, normal, run_node

STEP = {np.float32: 1e-6, np.float16: 2.0**-10, BF16: 2.0**-7}


def rotate(backend, x, cos, sin, mode=0, threads=0):
    return run_node(backend, "RotaryPositionEmbedding", [x, cos, sin], [x.dtype], threads, mode=mode)[0]


def check(shape, table, dtype, mode, threads=0):
    x, cos, sin = (
        normal(*shape, dtype=dtype),
        normal(*table, dtype=dtype),
        normal(*table, dtype=dtype, seed=1),
    )
    wide, turn = x.astype(np.float64), cos.astype(np.float64) + 1j * sin.astype(np.float64)
    if mode:
        want = (wide.view(np.complex128) * turn).view(np.float64)
    else:
        pairs = (wide[..., : table[-1]] + 1j * wide[..., table[-1] :]) * turn
        want = np.concatenate([pairs.real, pairs.imag], -1)
    doubled = [np.repeat(each, 2, -1) if mode else np.tile(each, 2) for each in (cos, sin)]
    got = rotate("native", x, *doubled, mode, threads)
    np.testing.assert_allclose(got.astype(np.float64), want, STEP[dtype], 1e-6)
    return got


@pytest.mark.parametrize("mode", [0, 1])
def test_the_native_kernel_under_every_broadcast(mode):
    for table in itertools.product((1, 2), (1, 3), (1, 5), [3]):
        check((2, 3, 5, 6), table, np.float32, mode)
    check((4,), (2,), np.float32, mode)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_no_result_depends_on_the_thread_count(dtype, mode):
    one, three = (check((2, 101, 7, 80), (1, 101, 1, 40), dtype, mode, threads) for threads in (1, 3))
    assert one.tobytes() == three.tobytes()


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_tensors(backend, mode):
    for shape, table in ((0, 3, 4), (1, 3, 4)), ((2, 0, 4), (1, 0, 4)):
        assert rotate(backend, normal(*shape), normal(*table), normal(*table), mode).shape == shape


@pytest.mark.parametrize(
    ("x", "cos", "sin", "mode", "message"),
    [
        ((2, 4), (2, 4), (2, 4), 2, "mode must be 0 or 1"),
        ((2, 3), (2, 3), (2, 3), 0, "must be even"),
        ((2, 4), (2, 4), (1, 4), 0, "sin has shape"),
        ((2, 4), (4,), (4,), 0, "cos has shape"),
        ((2, 4), (2, 1), (2, 1), 0, "cos has shape"),
        ((1, 4), (2, 4), (2, 4), 0, "cos has shape"),
    ],
)
def test_python_and_the_library_refuse_illegal_calls(x, cos, sin, mode, message):
    arrays = normal(*x), normal(*cos), normal(*sin)
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.ops.rotary_position_embedding(*arrays, mode)
    with pytest.raises(Exception, match=message):
        rotate("library", *arrays, mode)


@pytest.mark.parametrize(
    ("x", "table", "mode", "accepting"),
    [
        ((2, 7, 32, 64), (1, 7, 1, 64), 0, "910B3 310P3 950PR_9579"),
        ((2, 32, 8, 64), (1, 1, 8, 64), 0, "910B3 310P3 950PR_9579"),
        ((2, 32, 7, 64), (1, 1, 7, 64), 0, "950PR_9579"),
        ((2, 7, 4, 80), (2, 7, 1, 80), 0, "910B3 950PR_9579"),
        ((2, 7, 4, 64), (1, 7, 1, 64), 1, "910B3 950PR_9579"),
        ((2, 7, 4, 64), (2, 7, 1, 64), 1, "950PR_9579"),
        ((2, 7, 4, 64), (1, 7, 4, 64), 0, "950PR_9579"),
        ((2, 7, 1000, 64), (1, 7, 1, 64), 0, "950PR_9579"),
        ((2, 7, 4, 2048), (1, 7, 1, 2048), 0, ""),
        ((7, 4, 64), (7, 1, 64), 0, ""),
    ],
)
def test_limits_of_the_chips(x, table, mode, accepting):
    inputs = [Facts(FLOAT16, shape) for shape in (x, table, table)]
    chips = "910B3", "310P3", "950PR_9579"
    found = [name for name in chips if not CHIPS[f"Ascend{name}"].refusal(ROTARY, inputs, {"mode": mode})]
    assert found == accepting.split()
