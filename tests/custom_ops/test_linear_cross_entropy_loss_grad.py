import numpy as np
import pytest

from opfuse import ops
from support import BACKENDS, BF16, assert_close, labels, normal, run_node

NAME = "FusedLinearCrossEntropyLossGrad"


def case(rows, hidden, classes, dtype=np.float32):
    """The operands, and the gradients in float64."""
    x, w, bias = (
        (normal(rows, hidden) / max(hidden, 1) ** 0.5).astype(dtype),
        normal(classes, hidden, dtype=dtype, seed=1),
        normal(classes, dtype=dtype),
    )
    grad, mask, target = normal(rows, seed=2), np.arange(rows) % 3 == 1, labels(classes, rows)
    logits = x.astype(float) @ w.astype(float).T + bias.astype(float)
    maximum = logits.max(axis=1).astype(np.float32)
    powers = np.exp(logits - maximum[:, None])
    softmax = powers / powers.sum(axis=1, keepdims=True)
    g = (softmax - (np.arange(classes) == target[:, None]) * ~mask[:, None]) * grad[:, None]
    expected = [each.astype(dtype) for each in (g @ w.astype(float), g.T @ x.astype(float), g.sum(axis=0))]
    return (
        [grad, x, w, mask, target, maximum, powers.sum(axis=1).astype(np.float32), None, bias],
        softmax,
        expected,
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (3, 67, 5), (0, 4, 9), (70, 20, 400), (801, 3, 2400), (5, 1030, 13)]
)
def test_against_float64(backend, sizes):
    inputs, _, expected = case(*sizes)
    for got, want in zip(run_node(backend, NAME, inputs, [np.float32] * 3), expected, strict=True):
        assert_close(got, want, 2e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3), (BF16, 2e-2)])
def test_packed_mask_and_given_softmax(backend, dtype, tolerance):
    inputs, softmax, expected = case(67, 9, 390, dtype)
    inputs[3:5] = np.packbits(inputs[3], bitorder="little"), inputs[4].astype(np.int32)
    for operands in inputs, [*inputs[:5], None, None, softmax.astype(np.float32)]:
        for got, want in zip(run_node(backend, NAME, operands, [dtype] * 2), expected, strict=False):
            assert_close(got, want, tolerance)


def test_any_thread_count_gives_the_same_bits():
    inputs, _, _ = case(800, 70, 2500)
    one, three = (run_node("library", NAME, inputs, [np.float32] * 3, threads) for threads in (1, 3))
    assert all(map(np.array_equal, one, three))


def test_no_hidden_size_and_a_stray_target():
    inputs, _, expected = case(4, 0, 6)
    assert_close(run_node("library", NAME, inputs, [np.float32] * 3)[2], expected[2])
    inputs[4] = np.array([-(2**63), 2**63 - 1, 6, -1])
    assert_close(
        run_node("library", NAME, inputs, [np.float32] * 3)[2],
        ops.fused_linear_cross_entropy_loss_grad(*inputs)[2],
    )


@pytest.mark.parametrize("backend", ["library", "python"])
@pytest.mark.parametrize(
    ("index", "message"),
    [
        (0, "grad must"),
        (3, "target_mask must"),
        (4, "masked_target must"),
        (5, "logits_max must"),
        (6, "sum_expLogits must"),
        (8, "bias has"),
    ],
)
def test_an_operand_that_is_too_short(backend, index, message):
    inputs, _, _ = case(4, 3, 6)
    inputs[index] = inputs[index][:-1]
    with pytest.raises(Exception, match=message):
        run_node(backend, NAME, inputs, [np.float32] * 2)


def test_it_needs_the_softmax_or_its_statistics():
    with pytest.raises(Exception, match="needs softmax, or both"):
        run_node("library", NAME, case(4, 3, 6)[0][:6], [np.float32] * 2)
