import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import BACKENDS, BF16, FLOATS, normal, run_node

LOWEST = np.finfo(np.float32).min
LAYOUTS = ("BNSD", "BSND", "SBND")
TOLERANCES = {np.float32: 2e-6, np.float16: 1e-3, BF16: 8e-3}


def exact(q, k, v, bias=None, mask=None, second_bias=None, **given):
    """The formula in float64."""
    q, k, v = (each.astype(float) for each in (q, k, v))
    k, v = (np.repeat(each, given.get("heads_per_key", 1), axis=1) for each in (k, v))

    with np.errstate(all="ignore"):
        scores = np.einsum("bnqd,bnkd->bnqk", q, k) * np.float32(given.get("scale", 1))
        if cap := given.get("softcap"):
            scores = cap * np.tanh(scores / cap)
        scores = scores if bias is None else scores + bias.astype(float)
        scores = scores if mask is None else np.where(mask, scores, given.get("mask_value", -np.inf))
        scores = scores if second_bias is None else scores + second_bias.astype(float)
        if corner := {"top_left": 1, "bottom_right": 2}.get(given.get("causal")):
            rows, columns = scores.shape[2:]
            scores = scores + np.triu(np.full((rows, columns), -np.inf), 1 + (corner - 1) * (columns - rows))
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights /= weights.sum(-1, keepdims=True)
        if given.get("nan_to_zero"):
            weights[np.isnan(weights)] = 0
        return np.einsum("bnqk,bnkd->bnqd", weights, v)


def attend(backend, *inputs, threads=0, **attributes):
    [y] = run_node(backend, "Attention", inputs, [inputs[0].dtype], threads, **attributes)
    return y


def check(backend, *inputs, **attributes):
    want = exact(*inputs, **attributes)
    size = np.abs(want[np.isfinite(want)]).max(initial=1)
    got = attend(backend, *inputs, **attributes)
    assert got.shape == want.shape
    np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=TOLERANCES[inputs[0].dtype.type] * size)


def operands(queries, keys, size=8, dtype=np.float32):
    shapes = (1, 2, queries, size), (1, 2, keys, size), (1, 2, keys, size)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


@settings(max_examples=120)
@given(st.integers(0, 2**32), st.sampled_from(FLOATS))
def test_native_on_any_sizes_terms_and_layouts(seed, dtype):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    batch, key_heads, group = pick(1, 2), pick(1, 2), pick(1, 1, 3)
    queries, keys = pick(1, 3, 5, 17, 64, 130), pick(1, 7, 64, 65, 200, 300)
    size, value_size = pick(1, 5, 16, 40), pick(1, 6, 32, 70)
    scores = batch, key_heads * group, queries, keys

    def floats(*shape):
        return random.standard_normal(shape).astype(dtype)

    def term(make):
        shape = [pick(1, each, each) for each in scores][pick(0, 0, 1, 2, 4) :]
        return pick(None, np.asarray(make(*shape)))

    def hiding(*shape):
        hidden = np.indices(shape, sparse=True)[-1] >= pick(1, 64, 128) if shape else False
        return np.where(hidden, -np.inf, pick(0, 1) * floats(*shape)).astype(dtype)

    q = floats(pick(1, batch), key_heads * group, queries, size)
    k, v = floats(pick(1, batch), key_heads, keys, size), floats(batch, key_heads, keys, value_size)
    terms = term(pick(floats, hiding)), term(lambda *shape: random.random(shape) > 0.3), term(hiding)
    attributes = {
        "scale": size**-0.5,
        "heads_per_key": group,
        "softcap": pick(0.0, 0.0, 1.5),
        "mask_value": pick(-math.inf, -2.0),
        "causal": pick("none", "top_left", "bottom_right"),
        "nan_to_zero": pick(0, 1),
    }
    want = exact(q, k, v, *terms, **attributes)
    layouts = {f"{name}_layout": pick(*LAYOUTS) for name in ("query", "key", "value", "output")}
    q, k, v, want = (
        np.ascontiguousarray(np.einsum(f"BNSD->{layout}", each))
        for each, layout in zip((q, k, v, want), layouts.values(), strict=True)
    )
    got = attend("library" if dtype != BF16 else "native", q, k, v, *terms, **attributes, **layouts)
    assert got.shape == want.shape
    np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=4 * TOLERANCES[dtype])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [2, 150])
@pytest.mark.parametrize(("fill", "nan_to_zero"), [(-np.inf, 0), (-np.inf, 1), (LOWEST, 0)])
def test_a_fully_masked_row_keeps_its_result(backend, queries, fill, nan_to_zero):
    """Causal and padded on the left. The first row is NaN, 0, or the mean of all values."""
    seen = np.tri(queries, 200, 200 - queries, dtype=bool) & (np.arange(200) >= 70)
    seen[0] = False
    inputs = operands(queries, 200)
    check(backend, *inputs, np.where(seen, 0, fill).astype(np.float32), nan_to_zero=nan_to_zero)
    check(backend, *inputs, None, seen, mask_value=float(fill), nan_to_zero=nan_to_zero)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("nan_to_zero", [0, 1])
@pytest.mark.parametrize(
    ("operand", "number"), [(1, np.nan), (1, np.inf), (1, 1e7), (2, np.nan), (2, np.inf)]
)
def test_native_skips_no_masked_key_that_reaches_the_result(queries, nan_to_zero, operand, number):
    inputs = operands(queries, 260)
    inputs[operand][0, 1, 200, 3] = number
    seen = np.arange(260) < 100
    check("native", *inputs, np.where(seen, 0, -1e4).astype(np.float32), nan_to_zero=nan_to_zero)
    check("native", *inputs, None, seen, nan_to_zero=nan_to_zero)
    check("native", *inputs, causal="top_left", nan_to_zero=nan_to_zero)


def test_native_sees_a_nan_in_a_hidden_tile_of_the_bias():
    bias = np.triu(np.full((130, 260), -np.inf, np.float32), 1)
    bias[40, 250] = np.nan
    check("native", *operands(130, 260), bias)
    check(
        "native", *operands(130, 260), normal(130, 260) + np.where(np.isnan(bias), bias, 0), causal="top_left"
    )


@pytest.mark.parametrize("backend", ["native", "python"])
@pytest.mark.parametrize(("queries", "keys", "size"), [(0, 3, 4), (3, 0, 4), (9, 0, 4), (9, 3, 0)])
def test_empty_sizes(backend, queries, keys, size):
    q, k, _ = operands(queries, keys, size)
    check(backend, q, k, normal(1, 2, keys, 5), causal="bottom_right", nan_to_zero=1)


@pytest.mark.parametrize("queries", [1, 300])
def test_the_thread_count_changes_no_bit(queries):
    inputs = operands(queries, 2500, 32)
    one, three = (attend("native", *inputs, threads=count, causal="bottom_right") for count in (1, 3))
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("queries", [1, 16])
def test_native_is_accurate_on_a_long_row(queries):
    q, k, v = operands(queries, 50_000, 16)
    check("native", q, k, v + 3, scale=0.25)


Q = (2, 4, 3, 8)


@pytest.mark.parametrize("backend", ["library", "python"])
@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([Q[1:], Q, Q], {}, "rank 4"),
        ([Q, (2, 4, 3, 7), Q], {}, "head size"),
        ([Q, Q, (2, 4, 5, 8)], {}, "5 values"),
        ([Q, (2, 2, 3, 8), (2, 2, 3, 8)], {}, "heads"),
        ([Q, Q, (3, 4, 3, 8)], {}, "batch"),
        ([Q, Q, Q, (2, 3)], {}, "bias"),
        ([Q, Q, Q, None, None, (1,) * 5], {}, "rank 4 at most"),
        ([Q, Q, Q], {"heads_per_key": 0}, "heads_per_key"),
        ([Q, Q, Q], {"heads_per_key": 2**62}, "heads"),
        ([Q, Q, Q], {"key_layout": "BNDS"}, "key_layout"),
        ([Q, Q, Q], {"output_layout": "B"}, "output_layout"),
        ([Q, Q, Q], {"causal": "yes"}, "causal"),
        ([Q, Q, Q], {"softcap": -1.0}, "softcap"),
    ],
)
def test_illegal_operands(backend, shapes, attributes, message):
    with pytest.raises(Exception, match=message):
        attend(backend, *(shape and normal(*shape) for shape in shapes), **attributes)
