import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opfuse
from support import BACKENDS, FLOATS, normal, run_node

X = (2, 3, 4, 5)

# scale's shape, the attributes, and the shape in which NumPy would broadcast it
LEGAL = [
    ((3,), {}, (3, 1, 1)),
    ((2,), {"axis": 0}, (2, 1, 1, 1)),
    ((5,), {"axis": -1}, (5,)),
    ((3, 4), {"num_axes": 2}, (3, 4, 1)),
    ((4, 5), {"axis": 2, "num_axes": -1}, (4, 5)),
    (X, {"axis": -4, "num_axes": -1}, X),
    ((), {"num_axes": 0}, ()),
    ((1,), {"num_axes": 0}, ()),
    ((1, 1, 1, 1, 1), {"axis": 3, "num_axes": 0}, ()),
    ((3, 4), {"scale_from_blob": False}, (3, 4, 1)),
    ((3,), {"scale_from_blob": False, "num_axes": 3}, (3, 1, 1)),
    ((1,), {"scale_from_blob": False}, ()),
    ((), {"scale_from_blob": False}, ()),
]

# the shapes of x, scale and bias, the attributes, and a part of the message
ILLEGAL = [
    (X, (4,), None, {}, r"needs \[3\]"),
    (X, (1,), None, {}, r"needs \[3\]"),
    (X, (1, 3, 1, 1), None, {"axis": 0, "num_axes": 4}, "needs"),
    (X, (3,), (1,), {}, "bias has shape"),
    (X, (3,), None, {"axis": 4}, "outside"),
    (X, (3,), None, {"axis": -5}, "outside"),
    (X, (5,), None, {"axis": 3, "num_axes": 2}, "do not fit"),
    (X, (5,), None, {"axis": 3, "num_axes": 2**63 - 1}, "do not fit"),
    (X, (3,), None, {"num_axes": -2}, "-1 or more"),
    (X, (3,), None, {"num_axes": 0}, "one element"),
    (X, (1, 1), None, {"scale_from_blob": False}, "needs"),
    (X, (5, 1), None, {"axis": 3, "scale_from_blob": False}, "do not fit"),
    ((), (), None, {"axis": 0, "num_axes": 0}, "rank 1 to 8"),
    ((1,) * 9, (1,), None, {}, "rank 1 to 8"),
    (X, (1,) * 9, None, {"num_axes": 0}, "rank 8 at most"),
]


def call(backend, x, scale, bias, **attributes):
    if backend == "eager":
        return opfuse.ops.scale(x, scale, bias, **attributes)
    return run_node(backend, "Scale", [x, scale, bias], [x.dtype], **attributes)[0]


def expected(x, scale, bias, shape):
    """The product and the sum each rounded to float32, and the result to x's dtype."""
    y = (x.astype(np.float64) * scale.astype(np.float64).reshape(shape)).astype(np.float32)
    if bias is not None:
        y = (y.astype(np.float64) + bias.astype(np.float64).reshape(shape)).astype(np.float32)
    return y.astype(x.dtype)


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("backend", [*BACKENDS, "eager"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "attributes", "broadcast"), LEGAL)
def test_every_legal_window(backend, dtype, shape, attributes, broadcast):
    x, scale = normal(*X, dtype=dtype), normal(*shape, dtype=dtype, seed=1)
    for bias in normal(*shape, dtype=dtype, seed=2), None:
        assert_same_bits(call(backend, x, scale, bias, **attributes), expected(x, scale, bias, broadcast))


@pytest.mark.parametrize("backend", ["library", "python", "eager"])
@pytest.mark.parametrize(("x", "scale", "bias", "attributes", "message"), ILLEGAL)
def test_illegal_windows_are_errors(backend, x, scale, bias, attributes, message):
    with pytest.raises(Exception, match=message):
        call(backend, normal(*x), normal(*scale), bias and normal(*bias), **attributes)


@given(
    st.lists(st.sampled_from([1, 2, 3, 7, 8, 17, 33, 130]), min_size=3, max_size=3), st.sampled_from(FLOATS)
)
def test_native_kernel_on_odd_sizes(shape, dtype):
    x, scale, bias = normal(*shape, dtype=dtype), *normal(2, shape[1], dtype=dtype)
    assert_same_bits(call("native", x, scale, bias), expected(x, scale, bias, (-1, 1)))


@pytest.mark.parametrize("shape", [(3, 5, 300_001), (2100, 2049, 1), (1_500_000, 3, 1)])
def test_outputs_large_enough_to_bypass_the_cache(shape):
    x, scale, bias = normal(*shape), *normal(2, shape[1])
    assert_same_bits(call("native", x, scale, bias), expected(x, scale, bias, (-1, 1)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_x(backend):
    assert call(backend, normal(0, 3), normal(3), normal(3)).shape == (0, 3)


def test_negative_zero_survives_without_a_bias():
    assert np.signbit(
        call("native", np.full((1, 2, 40), -0.0, np.float32), np.ones(2, np.float32), None)
    ).all()


def test_eager_call_names_a_wrong_dtype():
    with pytest.raises(opfuse.OpfuseError, match="Scale: scale must be float32, not float16"):
        opfuse.ops.scale(normal(2, 3), normal(3, dtype=np.float16))
    with pytest.raises(opfuse.OpfuseError, match="not float64"):
        opfuse.ops.scale(np.ones((2, 3)), np.ones(3))


def test_eager_call_takes_lists():
    np.testing.assert_array_equal(
        opfuse.ops.scale([[1, 2]], [3, 4], [1, 1]), np.float32([[4, 9]]), strict=True
    )
