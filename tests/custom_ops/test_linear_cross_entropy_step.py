import numpy as np
import pytest

from support import BACKENDS, assert_close, labels, normal, run_node

OUTPUTS = [np.float32] * 4


def operands(rows, hidden, classes):
    weight = normal(classes, hidden, seed=1) / 8
    return [normal(rows), normal(rows, hidden), weight, labels(classes, rows), normal(classes, seed=2)]


def in_float64(grad, hidden, weight, target, bias):
    logits = hidden.astype(np.float64) @ weight.T + bias
    loss = np.logaddexp.reduce(logits, axis=1)
    of_logits = np.exp(logits - loss[:, None])
    for row, label in enumerate(target):
        if 0 <= label < len(weight):
            loss[row] -= logits[row, label]
            of_logits[row, label] -= 1
    of_logits *= grad[:, None]
    return loss, of_logits @ weight, of_logits.T @ hidden, of_logits.sum(axis=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 3, 7), (390, 9, 2310)])
def test_losses_and_gradients(backend, sizes):
    inputs = operands(*sizes)
    inputs[3][1::4], inputs[3][2::4] = -1, sizes[2]  # no class
    results = run_node(backend, "LinearCrossEntropyStep", inputs, OUTPUTS)
    for got, want in zip(results, in_float64(*inputs), strict=True):
        assert_close(got, want.astype(np.float32))


@pytest.mark.parametrize("index", [0, 3, 4])
def test_the_library_refuses_a_short_operand(index):
    inputs = operands(5, 3, 7)
    inputs[index] = inputs[index][:-1]
    with pytest.raises(Exception, match=r"must each have 5 rows|weight has 7 classes"):
        run_node("library", "LinearCrossEntropyStep", inputs, OUTPUTS)
