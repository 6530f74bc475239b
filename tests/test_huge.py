"""More than 2^31 elements. Run with `pytest -m huge`; it needs 5 GB of memory."""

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


@pytest.mark.parametrize("queries", [1, 5])
def test_attention_on_keys_beyond_the_limit(queries):
    """Keys and values are one array, whose last row is the only one that the queries like."""
    cache = np.zeros((1, 1, (1 << 22) + 1, 512), np.float16)
    cache[..., -1, :] = 1 + normal(512) / 8
    query = np.ones((1, 1, queries, 512), np.float16)
    [y] = run_node("native", "Attention", [query, cache, cache], [np.float16])
    np.testing.assert_array_equal(y[0, 0, -1], cache[0, 0, -1])
