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


@pytest.mark.parametrize("rows", [0, 2, 384, 386, 576, 577])
@pytest.mark.parametrize("classes", [5, 768, 1540])
def test_logits_that_wait_in_the_gradient_of_a_wide_weight(rows, classes):
    """Its rows have room for 384 tokens. Up to 192 more are worked out twice, and beyond that a buffer is used."""
    inputs = operands(rows, 390, classes)
    results = run_node("library", "LinearCrossEntropyStep", inputs, OUTPUTS)
    for got, want in zip(results, in_float64(*inputs), strict=True):
        assert_close(got, want.astype(np.float32), 1e-4)  # the sums have hundreds of terms


@pytest.mark.parametrize("index", [0, 3, 4])
def test_the_library_refuses_a_short_operand(index):
    inputs = operands(5, 3, 7)
    inputs[index] = inputs[index][:-1]
    with pytest.raises(Exception, match=r"must each have 5 rows|weight has 7 classes"):
        run_node("library", "LinearCrossEntropyStep", inputs, OUTPUTS)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sizes", [(2, 3, 7), (390, 9, 800), (390, 384, 400)])
def test_every_option_means_what_it_does_in_pytorch(backend, sizes):
    torch = pytest.importorskip("torch")
    inputs = [*operands(*sizes), np.abs(normal(sizes[2], seed=3))]
    grad, hidden, weight, target, bias, class_weight = (
        torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in inputs
    )
    logits = 3 * torch.tanh(2 * (hidden @ weight.T + bias) / 3)
    loss = torch.nn.functional.cross_entropy(
        logits, target.long(), class_weight.detach(), reduction="none", label_smoothing=0.25
    )
    loss = loss + 0.125 * logits.logsumexp(1) ** 2
    expected = loss.detach(), *torch.autograd.grad(loss, (hidden, weight, bias), grad)
    options = {"scale": 2.0, "softcap": 3.0, "label_smoothing": 0.25, "z_loss": 0.125}
    results = run_node(backend, "LinearCrossEntropyStep", inputs, OUTPUTS, **options)
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want.float().numpy())


@pytest.mark.parametrize("backend", ["library", "python"])
@pytest.mark.parametrize("name", ["label_smoothing", "z_loss", "softcap"])
def test_a_negative_option_is_refused(backend, name):
    with pytest.raises(Exception, match=f"{name} must be"):
        run_node(backend, "LinearCrossEntropyStep", operands(5, 3, 7), OUTPUTS, **{name: -0.5})
