"""Smoothing, soft cap, z-loss, class weights and shift, and the statistics of tokens, against float64 PyTorch."""

import functools

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import opfuse
import opfuse.torch
from opfuse.runtime import direct, library
from opfuse.torch import cross_entropy, linear_cross_entropy, linear_token_statistics
from support import assert_close, fused_nodes, run_stock

pytestmark = pytest.mark.filterwarnings("ignore")
TARGET = torch.tensor([[3, -100, 0, 2], [6, 6, 1, 5]])
WEIGHTS = torch.tensor([0.5, 2, 0, 1, 3, 0.25, 1.5])
ALL = {"label_smoothing": 0.2, "softcap": 2.0, "z_loss": 0.05, "class_weight": WEIGHTS, "shift": True}
OPTIONS = [ALL, *({name: value} for name, value in ALL.items()), {"label_smoothing": 1}]
DTYPES = [(torch.float32, 2e-5), (torch.float16, 6e-3), (torch.bfloat16, 5e-2)]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).requires_grad_()


def head(dtype=torch.float32):
    return randn(2, 4, 5, dtype=dtype), randn(7, 5, dtype=dtype), randn(7, dtype=dtype)


def capped_logits(x, w, bias, softcap=None):
    logits = F.linear(x.double(), w.double(), None if bias is None else bias.double())
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def reference(
    x, w, target, bias, reduction="mean", softcap=None, z_loss=0, class_weight=None, shift=False, **smoothing
):
    logits = capped_logits(x, w, bias, softcap)
    if shift:
        logits, target = logits[..., :-1, :], target[..., 1:]
    weights = (torch.ones(len(w)) if class_weight is None else class_weight).double()
    loss = F.cross_entropy(logits.flatten(0, -2), target.flatten(), weights, reduction=reduction, **smoothing)
    z = z_loss * logits.logsumexp(-1).square() * (target >= 0)
    if reduction == "none":
        return loss.reshape(target.shape) + z
    return loss + z.sum() / (weights[target[target >= 0]].sum() if reduction == "mean" else 1)


def of_logits(x, w, target, bias, **options):
    return cross_entropy(F.linear(x, w, bias), target, **options)


def assert_same(got, want, leaves, tolerance=2e-5, retain=True):
    seed = randn(*want.shape).detach()
    results = [
        (y.double(), *torch.autograd.grad((y * seed).sum(), leaves, retain_graph=retain)) for y in (got, want)
    ]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.fixture
def in_a_group(monkeypatch):
    """A mock group of one rank."""
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda _: 1)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda _: 0)
    monkeypatch.setattr(torch.distributed, "all_gather", lambda parts, own, _: parts[0].copy_(own))
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: None)
    return functools.partial(linear_cross_entropy, process_group=object())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
def test_values_and_gradients(in_a_group, reduction, dtype, tolerance):
    x, w, bias = leaves = head(dtype)
    for options in OPTIONS:
        want = reference(x, w, TARGET, bias, reduction, **options)
        for function in linear_cross_entropy, of_logits, in_a_group:
            got = function(x, w, TARGET, bias, reduction=reduction, **options)
            assert got.dtype == torch.float32
            assert_same(got, want, leaves, tolerance)


def test_autocast_and_no_kernel_library(monkeypatch):
    x, w, bias = leaves = head()
    want = reference(x, w, TARGET, bias, **ALL)
    with torch.autocast("cpu"):
        results = [
            each(x.bfloat16(), w, TARGET.int(), bias, **ALL) for each in (linear_cross_entropy, of_logits)
        ]
    for got in results:
        assert_same(got, want, leaves, 5e-2)
    monkeypatch.setattr(library, "find", lambda _: None)
    assert_same(linear_cross_entropy(x, w, TARGET, bias, **ALL), want, leaves)


def test_several_blocks_and_the_kernels_that_run(monkeypatch):
    ran, run_into = [], direct.run_into
    monkeypatch.setattr(direct, "run_into", lambda *call: (ran.append(call[0].name), run_into(*call)))
    leaves = x, w = randn(401, 20), randn(2400, 20)
    target, options = torch.arange(401) * 5, {**ALL, "class_weight": torch.linspace(0, 2, 2400)}
    want = reference(x, w, target, None, **options)
    assert_same(linear_cross_entropy(x, w, target, **options), want, leaves)
    assert ran == ["LinearCrossEntropyStep"]
    assert_same(torch.ops.opfuse.linear_cross_entropy(x, w, target, **options), want, leaves)
    assert_same(of_logits(x, w, target, None, **options), want, leaves)


def test_shift_reads_the_logits_in_place(monkeypatch):
    read, run_into = [], direct.run_into
    monkeypatch.setattr(
        direct, "run_into", lambda *call: (read.append(call[1][0].ctypes.data), run_into(*call))
    )
    cross_entropy(logits := randn(2, 4, 7), TARGET, shift=True)
    assert read[0] == logits.data_ptr()


def test_batched_and_second_derivatives():
    x, w, bias = leaves = head()
    for function in linear_cross_entropy, of_logits:
        got, want = function(x, w, TARGET, bias, **ALL), reference(x, w, TARGET, bias, **ALL)
        seeds = torch.tensor([1.0, -2.0])
        expected = torch.autograd.grad(want, leaves, seeds.double(), is_grads_batched=True)
        for create_graph in False, True:
            gradients = torch.autograd.grad(got, leaves, seeds, True, create_graph, is_grads_batched=True)
            torch.testing.assert_close(gradients, expected)
        with pytest.raises(RuntimeError, match="no autograd formula"):
            torch.autograd.grad(got, x, create_graph=True)[0].square().sum().backward()


def test_nothing_to_predict():
    x, w, bias = head()
    for function in linear_cross_entropy, of_logits:
        for length in 0, 1:
            loss = function(x[:, :length], w, TARGET[:, :length], bias, **ALL)
            assert loss.isnan()
            assert not torch.autograd.grad(loss, w)[0].any()


def reference_tokens(x, w, target, bias, softcap=None, temperature=1):
    policy = torch.distributions.Categorical(logits=capped_logits(x, w, bias, softcap) / temperature)
    return policy.log_prob(target.clamp(min=0)) * (target >= 0), policy.entropy(), policy.logits.argmax(-1)


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "temperature": 0.7}])
def test_token_statistics(dtype, tolerance, options):
    x, w, bias = leaves = head(dtype)
    got = linear_token_statistics(x, w, TARGET, bias, **options)
    log_prob, entropy, argmax = reference_tokens(x, w, TARGET, bias, **options)
    assert_same(got.log_prob, log_prob, leaves, tolerance)
    assert_same(got.entropy, entropy, leaves, tolerance)
    assert torch.equal(got.argmax, argmax)
    assert got.log_prob[0, 1] == 0


def test_the_argmax_may_be_masked_in_place():
    x, w, bias = leaves = head()
    got = linear_token_statistics(x, w, TARGET, bias)
    got.argmax.masked_fill_(TARGET < 0, -100)
    assert_same(got.entropy, reference_tokens(x, w, TARGET, bias)[1], leaves)


def test_options_may_be_numpy_scalars(in_a_group):
    x, w, bias = leaves = head()
    options = {"label_smoothing": np.float32(0.25), "softcap": np.int64(2), "z_loss": np.float32(0.5)}
    want = reference(x, w, TARGET, bias, label_smoothing=0.25, softcap=2, z_loss=0.5)
    for function in linear_cross_entropy, of_logits, in_a_group:
        assert_same(function(x, w, TARGET, bias, ignore_index=np.int64(-100), **options), want, leaves)


def test_a_masked_class_adds_nothing_to_the_entropy():
    x, w, _ = head()
    got = linear_token_statistics(x, w, TARGET, torch.tensor([0, 0, 0, 0, -torch.inf, 0, 0]))
    want = reference_tokens(x, w, TARGET, torch.tensor([0, 0, 0, 0, -1e4, 0, 0]))
    assert_same(got.log_prob + got.entropy, want[0] + want[1], (x, w))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(5, 7)

    def forward(self, x, target):
        return self.using((linear_cross_entropy, of_logits, linear_token_statistics), x, target)

    def using(self, functions, x, target):
        w, bias = self.head.weight, self.head.bias
        log_prob, entropy, argmax = functions[2](x, w, target, bias, 3.0, temperature=0.5)
        rows = functions[1](x, w, target, bias, reduction="none", **ALL)
        return functions[0](x, w, target, None, **ALL) + rows.sum() + (log_prob + 2 * entropy).sum(), argmax

    def plain(self, x, target):
        return self.using((reference, reference, reference_tokens), x, target)


def test_compile_without_a_graph_break():
    module = Model()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    x = randn(2, 4, 5)
    (got, argmax), (want, largest) = compiled(x, TARGET), module.plain(x, TARGET)
    assert_same(got, want, [x, *module.parameters()], retain=False)
    assert torch.equal(argmax, largest)


def test_opcheck_of_the_primitives():
    target, checks = torch.tensor([1, 0, 2]), ("test_schema", "test_autograd_registration", "test_faketensor")
    for name, arguments in {
        "_row_statistics": (randn(3, 7), target, WEIGHTS, 1.0, 2.0),
        "_head_statistics": (randn(3, 4), randn(7, 4), target, randn(7), None, 0.5, 0.0),
    }.items():
        results = torch.library.opcheck(getattr(torch.ops.opfuse, name), arguments, test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamo", [True, False])
def test_export(tmp_path, dynamo):
    module, axes = Model().eval(), {"x": {0: "batch"}, "target": {0: "batch"}}
    shapes = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    path = tmp_path / "m.onnx"
    torch.onnx.export(
        module, (randn(2, 4, 5).detach(), TARGET), path, input_names=list(axes), dynamo=dynamo, **shapes
    )
    assert {node.op_type for node in fused_nodes(onnx.load(path))} == {"RowStatistics", "LinearRowStatistics"}
    x, target = randn(4, 4, 5), TARGET.repeat(2, 1)
    feed = {"x": x.detach().numpy(), "target": target.numpy()}
    loss, argmax = module.plain(x, target)
    for got in opfuse.InferenceSession(path).run(None, feed), run_stock(opfuse.optimize(path).model, feed):
        assert_close(got[0], loss.detach().float().numpy())
        assert got[1].tolist() == argmax.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"label_smoothing": each}, "label_smoothing must") for each in (-0.1, 1.5, torch.nan, "0.1")),
        *(({"softcap": each}, "softcap must") for each in (0, -1.0, torch.inf, 1e-60)),
        *(({"z_loss": each}, "z_loss must") for each in (-1e-4, torch.inf, None)),
        *(({"class_weight": each}, "all 7 classes") for each in (WEIGHTS[1:], WEIGHTS[None], WEIGHTS[0])),
        *(({"class_weight": each}, "tensor of floats") for each in ([1.0] * 7, WEIGHTS.long())),
        ({"ignore_index": None}, "ignore_index must"),
        *(({"shift": each}, "shift must") for each in (2, "no")),
        ({"class_weight": randn(7)}, "detach it"),
        ({"class_weight": WEIGHTS.to("meta")}, "on the CPU"),
        ({**ALL, "target": TARGET + 1, "ignore_index": -99}, "7 is out of range"),
        ({**ALL, "ignore_index": 0}, "-100 is out of range"),
        ({**ALL, "target": TARGET[:, 1:]}, "does not fit"),
        ({"shift": True, "x": randn(5), "target": TARGET[0, 0]}, "sequence axis"),
    ],
)
def test_bad_options(in_a_group, options, message):
    x, w, bias = head()
    options = {"x": x, "target": TARGET, **options}
    x, target = options.pop("x"), options.pop("target")
    for function in linear_cross_entropy, of_logits, in_a_group:
        for reduction in "mean", "none":
            with pytest.raises(opfuse.OpfuseError, match=message):
                function(x, w, target, bias, reduction=reduction, **options)


def test_a_weight_that_is_no_matrix_of_classes():
    x, w, _ = head()
    for function in linear_cross_entropy, torch.ops.opfuse.linear_cross_entropy, linear_token_statistics:
        for wrong in w[0, 0], w[0], w[:0]:
            with pytest.raises(opfuse.OpfuseError, match="weight must be"):
                function(x, wrong, TARGET, softcap=2.0)


def test_bad_input_for_token_statistics():
    x, w, _ = head()
    for message, arguments in {
        "temperature must": (x, w, TARGET, None, None, -100, 0),
        "1 / temperature must": (x, w, TARGET, None, None, -100, 3e38),
        "ignore_index must": (x, w, TARGET, None, None, None),
        "softcap must": (x, w, TARGET, None, -1),
        "6 is out of range": (x, w[:6], TARGET),
        "weight .classes, hidden.": (x, w.T, TARGET.clamp(max=4)),
    }.items():
        with pytest.raises(opfuse.OpfuseError, match=message):
            linear_token_statistics(*arguments)
