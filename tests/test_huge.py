"""More than 2^31 elements. Run with `pytest -m huge`; it needs 10 GB of memory."""

import numpy as np
import pytest

from support import labels, normal, run_node

pytestmark = pytest.mark.huge
ROWS, CLASSES = 8200, 262147


def statistics(logits, target):
    maximum = logits.max(1)
    return maximum, np.exp(logits - maximum[:, None]).sum(1), logits[range(len(target)), target] - maximum


def test_statistics_of_stored_logits():
    logits, target = np.zeros((ROWS, CLASSES), np.float16), labels(CLASSES, ROWS)
    logits[-3:] = normal(3, CLASSES)
    results = run_node("native", "OnlineMaxSum", [logits, target], [np.float32] * 3)
    for got, want in zip(results, statistics(logits[-3:].astype(float), target[-3:]), strict=True):
        np.testing.assert_allclose(got[-3:], want, rtol=1e-5)


def test_a_head():
    hidden, weight, target = normal(ROWS, 4), normal(CLASSES, 4), labels(CLASSES, ROWS)
    outputs = [np.float32] * 3 + [np.uint8, np.int64]
    shard = {"vocab_start_index": 0, "vocab_end_index": CLASSES}
    results = run_node("native", "FusedLinearOnlineMaxSum", [hidden, weight, target], outputs, **shard)
    for got, want in zip(
        results, statistics(hidden[-3:].astype(float) @ weight.T, target[-3:]), strict=False
    ):
        np.testing.assert_allclose(got[-3:], want, rtol=1e-5)


@pytest.mark.parametrize("op_type", ["RowStatistics", "LinearRowStatistics"])
def test_all_statistics(op_type):
    hidden, weight, target = normal(ROWS, 4), normal(CLASSES, 4), labels(CLASSES, ROWS)
    last, inputs = hidden[-3:].astype(float) @ weight.T, [hidden, weight, target]
    if op_type == "RowStatistics":
        logits = np.zeros((ROWS, CLASSES), np.float16)
        logits[-3:] = last
        last, inputs = logits[-3:].astype(float), [logits, target]
    shard = {"vocab_start_index": 0, "vocab_end_index": CLASSES}
    results = run_node("native", op_type, inputs, [np.float32] * 6 + [np.int64], **shard)
    for got, want in zip(results, statistics(last, target[-3:]), strict=False):
        np.testing.assert_allclose(got[-3:], want, rtol=1e-5)
    np.testing.assert_array_equal(results[-1][-3:], last.argmax(1))


@pytest.mark.parametrize("queries", [1, 5])
def test_attention_on_keys_beyond_the_limit(queries):
    """Keys and values are one array, whose last row is the only one that the queries like."""
    cache = np.zeros((1, 1, (1 << 22) + 1, 512), np.float16)
    cache[..., -1, :] = 1 + normal(512) / 8
    query = np.ones((1, 1, queries, 512), np.float16)
    [y] = run_node("native", "Attention", [query, cache, cache], [np.float16])
    np.testing.assert_array_equal(y[0, 0, -1], cache[0, 0, -1])


def tall(width, seed=None):
    """Rows of zeros up to element 2^31, and three of numbers behind it."""
    rows = np.zeros(((1 << 31) // width + 4, width), np.float16)
    rows[-3:] = normal(3, width, seed=seed)
    return rows


@pytest.mark.parametrize("op_type", ["RmsNorm", "AddRmsNorm"])
def test_norms(op_type):
    x, gamma = tall(512), normal(512, dtype=np.float16)
    terms = [x, x] if op_type == "AddRmsNorm" else [x]
    outputs = [np.float16, np.float32, np.float16][: len(terms) + 1]
    y, rstd, *_ = run_node("native", op_type, [*terms, gamma], outputs)
    total = x[-3:].astype(float) * len(terms)
    factor = (np.mean(total**2, 1, keepdims=True) + 1e-6) ** -0.5
    np.testing.assert_allclose(rstd[-3:], factor, rtol=1e-5)
    np.testing.assert_allclose(y[-3:], total * factor * gamma, rtol=1e-3, atol=1e-6)


def test_a_rotation_with_tables_as_large_as_x():
    x, cos, sin = (tall(512, seed) for seed in range(3))
    [y] = run_node("native", "RotaryPositionEmbedding", [x, cos, sin], [np.float16])
    rows = x[-3:].astype(float)
    turned = np.concatenate([-rows[:, 256:], rows[:, :256]], 1)
    np.testing.assert_allclose(y[-3:], rows * cos[-3:] + turned * sin[-3:], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("width", "inputs"), [(512, 1), (32, 1), (512, 2)])
def test_gates(width, inputs):
    """Long halves, short halves and two tensors each have a loop, which GeGluV2 shares."""
    parts = [tall(width, seed) for seed in range(inputs)]
    [y] = run_node("native", "SwiGlu", parts, [np.float16])
    gate, linear = np.split(np.concatenate([each[-3:] for each in parts], 1).astype(float), 2, 1)
    np.testing.assert_allclose(y[-3:], gate / (1 + np.exp(-gate)) * linear, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("other", ["rows", "columns", "whole"])
def test_an_expression(other):
    x = tall(512)
    g = {"rows": x[:, :1].copy(), "columns": normal(512, dtype=np.float16), "whole": x}[other]
    text = "input x float16; input g float16; t = Mul x g; output t float16"
    [y] = run_node("native", "Elementwise", [x, g], [np.float16], expression=text)
    product = x[-3:].astype(float) * np.broadcast_to(g, x.shape)[-3:]
    np.testing.assert_array_equal(y[-3:], product.astype(np.float16))
