import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opfuse
from support import BACKENDS, FLOATS, labels, normal, run_node

NAME = "FusedLinearOnlineMaxSum"


def run(backend, hidden, weight, target, bias=None, start=0, end=None, logits=False, threads=0):
    outputs = [np.float32] * 3 + [np.uint8, target.dtype] + [hidden.dtype] * logits
    attributes = {"vocab_start_index": start, "vocab_end_index": len(weight) if end is None else end}
    inputs = [hidden, weight, target] + [bias] * (bias is not None)
    return run_node(
        backend, NAME, inputs, outputs, threads, vocab_parallel_logits_out_flag=int(logits), **attributes
    )


def check(results, hidden, weight, target, bias, start, end):
    logits = hidden.astype(float) @ weight.astype(float).T + (0 if bias is None else bias.astype(float))
    maximum = logits.max(1)
    outside = (target < start) | (target >= end)
    column = np.where(outside, 0, target - start)
    predicted = np.where(outside, 0, logits[range(len(target)), column] - maximum)
    for got, want in zip(
        results, (maximum, np.exp(logits - maximum[:, None]).sum(1), predicted), strict=False
    ):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)
    assert np.unpackbits(results[3], count=len(target), bitorder="little").tolist() == outside.tolist()
    assert (len(results[3]), results[4].tolist()) == ((len(target) + 7) // 8, column.tolist())
    for got in results[5:]:
        np.testing.assert_allclose(got.astype(float), logits, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    rows=st.sampled_from([0, 1, 2, 3, 4, 9, 17, 97, 200]),
    depth=st.sampled_from([1, 5, 64, 1030]),
    classes=st.sampled_from([1, 7, 97, 1600]),
    dtype=st.sampled_from(FLOATS),
    label_type=st.sampled_from([np.int32, np.int64]),
    start=st.sampled_from([0, 5]),
    biased=st.booleans(),
    logits=st.booleans(),
)
def test_against_float64(backend, rows, depth, classes, dtype, label_type, start, biased, logits):
    operands = (
        normal(rows, depth, dtype=dtype),
        (normal(classes, depth, seed=1) / depth**0.5).astype(dtype),
        labels(classes + 12, rows, dtype=label_type) - 2,
        normal(classes, dtype=dtype) if biased else None,
        start,
        start + classes,
    )
    check(run(backend, *operands, logits), *operands)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [2, 20])
def test_minus_infinity_and_nan(backend, rows):
    hidden, weight, target = normal(rows, 4), normal(4000, 4), np.full(rows, 3999)
    bias = np.where(np.arange(4000) < 3300, -np.inf, 0).astype(np.float32)
    check(run(backend, hidden, weight, target, bias), hidden, weight, target, bias, 0, 4000)

    maximum, total, *_ = run(backend, hidden, weight, target, np.full(4000, -np.inf, np.float32))
    assert (maximum.tolist(), total.tolist()) == ([-np.inf] * rows, [0] * rows)

    hidden[1, 2] = np.nan
    assert np.isnan(run(backend, hidden, weight, target)[1]).tolist() == [row == 1 for row in range(rows)]


def test_the_thread_count_changes_no_bit():
    operands = normal(201, 40), normal(5000, 40), labels(5000, 201)
    one, *others = (run("native", *operands, threads=threads) for threads in (1, 2, 5))
    for other in others:
        assert [each.tobytes() for each in other] == [each.tobytes() for each in one]


@pytest.mark.parametrize("backend", ["library", "python"])
@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ((normal(2, 3), normal(5, 4), labels(5, 2)), "must be .rows, hidden."),
        ((normal(2, 1, 3), normal(5, 3), labels(5, 2)), "must be .rows, hidden."),
        ((normal(2, 3), normal(5, 3), labels(5, 3)), "target has shape"),
        ((normal(2, 3), normal(5, 3), labels(5, 2), normal(4)), "bias has shape"),
        ((normal(2, 3), normal(0, 3), labels(5, 2)), "at least one class"),
        ((normal(2, 3), normal(5, 3), labels(5, 2), None, 0, 6), "range is longer"),
        ((normal(2, 3), normal(5, 3), labels(5, 2), None, 3, 2), "range"),
    ],
)
def test_bad_operands_are_errors(backend, operands, message):
    with pytest.raises(Exception, match=message):
        run(backend, *operands)


def test_eager_call():
    operands = normal(9, 3), normal(5, 3), labels(9, 9)
    results = opfuse.ops.fused_linear_online_max_sum(*operands, 2, 7, vocab_parallel_logits_out_flag=True)
    check(results, *operands, None, 2, 7)
