import numpy as np
import pytest

import opfuse
from support import BACKENDS, FLOATS, labels, normal, run_node

LOSS = "FusedCrossEntropyLossWithMaxSum"
EVERYWHERE = [*BACKENDS, "eager"]
CHECKED = ["library", "python", "eager"]


def statistics(backend, logits, target, threads=0, **attributes):
    if backend == "eager":
        return opfuse.ops.online_max_sum(logits, target, **attributes)
    return run_node(backend, "OnlineMaxSum", [logits, target], [np.float32] * 3, threads, **attributes)


def loss(backend, maximum, total, predicted, logits=None, **attributes):
    if backend == "eager":
        return opfuse.ops.fused_cross_entropy_loss_with_max_sum(
            maximum, total, predicted, logits, **attributes
        )
    if logits is None:
        return *run_node(backend, LOSS, [maximum, total, predicted], [np.float32], **attributes), None
    return run_node(
        backend, LOSS, [maximum, total, predicted, None, None, logits], [np.float32] * 2, **attributes
    )


def log_softmax64(logits):
    shifted = logits.astype(np.float64) - logits.astype(np.float64).max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("backend", EVERYWHERE)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 5, 33, 1025, 50257])
def test_loss_and_softmax_against_float64(backend, dtype, width):
    logits, target = (normal(6, width) * 4).astype(dtype), labels(width, 6)
    got_loss, softmax = loss(backend, *statistics(backend, logits, target), logits)
    reference = log_softmax64(logits)
    tolerance = 2e-6 if backend != "portable" else 2e-5
    np.testing.assert_allclose(got_loss, -reference[range(6), target], rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(softmax, np.exp(reference), rtol=2 * tolerance)
    assert got_loss.dtype == softmax.dtype == np.float32


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_loss_alone(backend):
    total, predicted = np.float32([1, 2.5, 40]), np.float32([0, -1, -7])
    got, softmax = loss(backend, normal(3), total, predicted)
    np.testing.assert_allclose(got, np.log(total.astype(np.float64)) - predicted, rtol=1e-6)
    assert softmax is None


@pytest.mark.parametrize("backend", EVERYWHERE)
@pytest.mark.parametrize("label_type", [np.int32, np.int64])
def test_a_shard_masks_targets_outside_its_range(backend, label_type):
    logits, target = normal(6, 8), np.array([9, 10, 15, 16, -100, 2**31 - 1], label_type)
    maximum, _, predicted = statistics(backend, logits, target, vocab_start_index=10, vocab_end_index=16)
    np.testing.assert_array_equal(
        predicted, [0, logits[1, 0] - maximum[1], logits[2, 5] - maximum[2], 0, 0, 0]
    )


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_whole_vocabulary_wraps_negative_labels_and_refuses_others(backend):
    logits = normal(2, 4)
    maximum, _, predicted = statistics(backend, logits, np.array([-1, -4]))
    np.testing.assert_array_equal(predicted, logits[[0, 1], [3, 0]] - maximum)
    for label in 4, -5, 2**62:
        with pytest.raises(Exception, match=r"(?i)out of range"):
            statistics(backend, logits, np.array([0, label]))


@pytest.mark.parametrize("backend", EVERYWHERE)
@pytest.mark.parametrize("width", [3000, 40000])
def test_minus_infinity_and_large_offsets(backend, width):
    logits = normal(3, width)
    logits[0, :-3] = -np.inf
    logits[1] += 1e7
    logits[2] = -np.inf
    maximum, total, predicted = statistics(backend, logits, np.array([-1, 5, 0]))
    want = -log_softmax64(logits[:2])[[0, 1], [-1, 5]]
    np.testing.assert_allclose(np.log(total[:2]) - predicted[:2], want, rtol=1e-5)
    assert (maximum[2], total[2], predicted[2]) == (-np.inf, 0, -np.inf)


@pytest.mark.parametrize("backend", EVERYWHERE)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 1023, 20000, 39999])
def test_nan_stays_in_its_row(backend, poison, column):
    logits = normal(2, 40000)
    logits[0, column] = poison
    _, total, _ = statistics(backend, logits, np.array([1, 1]))
    assert np.isnan(total).tolist() == [True, False]


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_softmax_over_the_whole_range_of_exp(backend):
    logits = np.float32([[-np.inf, -200, -100, -90, -87, 0, 50, 88.5, 89, np.inf, np.nan]])
    _, softmax = loss(backend, *np.float32([[0], [1], [0]]), logits)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(softmax, np.exp(logits.astype(np.float64)).astype(np.float32), 1e-6, 2e-45)


@pytest.mark.parametrize("backend", EVERYWHERE)
def test_zero_rows(backend):
    got, softmax = loss(backend, *statistics(backend, normal(0, 7), labels(7, 0)), normal(0, 7))
    assert (got.shape, softmax.shape) == ((0,), (0, 7))


@pytest.mark.parametrize("shape", [(1, 151936), (300, 777)])
def test_thread_count_changes_no_bit(shape):
    inputs = normal(*shape), labels(shape[1], shape[0])
    one, *others = (np.stack(statistics("native", *inputs, threads=threads)) for threads in (1, 2, 5))
    assert all(one.tobytes() == other.tobytes() for other in others)


def test_an_error_on_a_pool_thread_is_an_ordinary_error():
    target = labels(10, 100_000)
    target[77_777] = 10
    with pytest.raises(Exception, match="label 10 in row 77777"):
        statistics("native", normal(100_000, 10), target, threads=4)


@pytest.mark.parametrize("backend", CHECKED)
@pytest.mark.parametrize(
    ("logits", "rows", "attributes", "message"),
    [
        ((2, 3, 4), 2, {}, "rank 2"),
        ((2, 4), 3, {}, "target has shape"),
        ((2, 0), 2, {}, "at least one class"),
        ((2, 4), 2, {"vocab_end_index": 5}, "longer than"),
        ((2, 4), 2, {"vocab_start_index": 3, "vocab_end_index": 2}, "not valid"),
        ((2, 4), 2, {"vocab_start_index": 3}, "not valid"),
    ],
)
def test_illegal_statistics(backend, logits, rows, attributes, message):
    with pytest.raises(Exception, match=message):
        statistics(backend, normal(*logits), labels(1, rows), **attributes)


@pytest.mark.parametrize("backend", CHECKED)
@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(2,), (3,), (2,)], {}, "one length"),
        ([(2, 1)] * 3, {}, "one length"),
        ([(2,)] * 3 + [(3, 4)], {}, "must have rank 2 and"),
        ([(2,)] * 3 + [(2,)], {}, "must have rank 2 and"),
        ([(2,)] * 3, {"label_smoothing": 0.1}, "label_smoothing must be 0"),
    ],
)
def test_illegal_loss(backend, shapes, attributes, message):
    with pytest.raises(Exception, match=message):
        loss(backend, *(normal(*shape) for shape in shapes), **attributes)


@pytest.mark.parametrize("backend", ["library", *BACKENDS])
def test_softmax_output_needs_logits(backend):
    with pytest.raises(Exception, match=r"needs vocab_parallel_logits|only 1 of the 2 outputs"):
        run_node(backend, LOSS, [normal(2)] * 3, [np.float32] * 2)
