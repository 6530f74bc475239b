import functools
import itertools
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import opfuse
import opfuse.torch
from opfuse.runtime import direct, library
from support import assert_close, fused_nodes, operators, run_stock

TARGET = torch.tensor([[3, -100, 0], [6, 6, 1]])
pytestmark = pytest.mark.filterwarnings("ignore")


def randn(*shape, dtype=torch.float32):
    return (
        torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))
        .to(dtype)
        .requires_grad_()
    )


def reference_loss(logits, target, ignore_index=-100, reduction="mean"):
    losses = F.cross_entropy(
        logits.flatten(0, -2), target.flatten().long(), ignore_index=ignore_index, reduction=reduction
    )
    return losses.reshape(target.shape) if reduction == "none" else losses


def reference_head(x, w, target, bias=None, *options):
    return reference_loss(F.linear(x, w, bias), target, *options)


def cases(dtype=torch.float32):
    def r(*shape):
        return randn(*shape, dtype=dtype)

    return [
        (
            "scale",
            (r(2, 3, 4), r(3), r(1, 3).detach()[0].requires_grad_()),
            lambda x, s, b: x * s[:, None] + b[:, None],
        ),
        ("scale", (r(2, 3, 4), r(3, 4), None, -2, 2), lambda x, s, *_: x * s),
        ("scale", (r(2, 3), r(1, 1), None, 1, 0), lambda x, s, *_: x * s),
        ("scale", (r(4, 3).detach().T.requires_grad_(), r(4).detach()), lambda x, s: x * s),
        ("cross_entropy", (r(2, 3, 7), TARGET), reference_loss),
        ("cross_entropy", (r(2, 3, 7), TARGET.abs().int(), 100, "none"), reference_loss),
        ("linear_cross_entropy", (r(2, 3, 5), r(7, 5), TARGET), reference_head),
        ("linear_cross_entropy", (r(2, 3, 5).detach(), r(7, 5), TARGET, r(7), -100, "sum"), reference_head),
        ("linear_cross_entropy", (r(2, 3, 5), r(7, 5).detach(), TARGET, None, -100, "none"), reference_head),
    ]


def assert_matches(function, arguments, reference, tolerance=1e-5):
    wide = [
        each.double() if torch.is_tensor(each) and each.is_floating_point() else each for each in arguments
    ]
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    results = []
    for y in function(*arguments), reference(*wide):
        results.append([y.double(), *torch.autograd.grad((y * randn(*y.shape).detach()).sum(), leaves)])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_values_and_gradients(dtype, tolerance):
    for name, arguments, reference in cases(dtype):
        assert_matches(getattr(opfuse.torch, name), arguments, reference, tolerance)


def test_one_pass_over_several_blocks_and_a_second_backward():
    x, w, bias = randn(401, 70), (randn(2400, 70).detach() / 8).requires_grad_(), randn(2400)
    target = torch.arange(401) * 6 - 1
    arguments = x, w, target, bias, -1
    assert_matches(opfuse.torch.linear_cross_entropy, arguments, reference_head)
    assert_matches(torch.ops.opfuse.linear_cross_entropy, arguments, reference_head)
    loss = opfuse.torch.linear_cross_entropy(*arguments)
    first, second = (torch.autograd.grad(loss * factor, w, retain_graph=True)[0] for factor in (1, 2))
    torch.testing.assert_close(second, 2 * first)
    nothing = opfuse.torch.linear_cross_entropy(x, w, torch.full((401,), -100))
    assert not torch.autograd.grad(nothing, w)[0].any()


def test_a_second_derivative_is_refused_and_not_dropped():
    x = randn(2, 3, 5)
    loss = opfuse.torch.linear_cross_entropy(x, w := randn(7, 5), TARGET)
    [first] = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(first, torch.autograd.grad(reference_head(x, w, TARGET), x)[0])
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (loss + first.square().sum()).backward()


def test_without_the_kernel_library(monkeypatch):
    monkeypatch.setattr(library, "find", lambda _: None)
    for name, arguments, reference in cases():
        assert_matches(getattr(opfuse.torch, name), arguments, reference)


@pytest.mark.parametrize(("name", "arguments"), [each[:2] for each in cases()])
def test_opcheck(name, arguments):
    assert set(torch.library.opcheck(getattr(torch.ops.opfuse, name), arguments).values()) == {"SUCCESS"}


def test_opcheck_of_the_primitives():
    target = torch.tensor([1, 0, 2])
    for name, arguments in {
        "_scale": (randn(2, 3), randn(3), None, 1, 1, True),
        "_row_losses": (randn(3, 4), target),
        "_head_losses": (randn(3, 4), randn(5, 4), target, randn(5)),
    }.items():
        assert set(torch.library.opcheck(getattr(torch.ops.opfuse, name), arguments).values()) == {"SUCCESS"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = torch.nn.Parameter(randn(5)), torch.nn.Parameter(randn(1, 5)[0])
        self.head = torch.nn.Linear(5, 7)

    def forward(self, x, target):
        hidden = opfuse.torch.scale(x, self.gain, self.shift, axis=-1)
        fused = opfuse.torch.linear_cross_entropy(hidden, self.head.weight, target, self.head.bias)
        return fused + opfuse.torch.cross_entropy(self.head(x), target)

    def plain(self, x, target):
        return reference_loss(self.head(x * self.gain + self.shift), target) + reference_loss(
            self.head(x), target
        )


def test_compile_without_a_graph_break():
    module = Model()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for x, target in (randn(2, 3, 5), TARGET), (randn(4, 3, 5), TARGET.repeat(2, 1)):
        assert_matches(compiled, (x, target), lambda x, t: module.plain(x.float(), t))


@pytest.mark.parametrize("dynamo", [True, False])
def test_export(tmp_path, dynamo):
    module, axes = Model().eval(), {"x": {0: "batch"}, "target": {0: "batch"}}
    torch.onnx.export(
        module,
        (randn(2, 3, 5).detach(), TARGET),
        path := tmp_path / "m.onnx",
        input_names=list(axes),
        output_names=["loss"],
        dynamo=dynamo,
        **{"dynamic_shapes" if dynamo else "dynamic_axes": axes},
    )
    assert {node.op_type for node in fused_nodes(onnx.load(path))} == {
        *("Scale", "OnlineMaxSum", "FusedLinearOnlineMaxSum", "FusedCrossEntropyLossWithMaxSum")
    }
    x, target = randn(4, 3, 5), TARGET.repeat(2, 1)
    loss, feed = module.plain(x, target), {"x": x.detach().numpy(), "target": target.numpy()}
    assert_close(opfuse.InferenceSession(path).run(None, feed)[0], loss.detach().numpy())
    assert_close(run_stock(opfuse.optimize(path).model, feed)[0], loss.detach().numpy())
    with_gradient = opfuse.grad(path, "loss", "x").model
    assert "ArgMax" not in operators(with_gradient)
    assert_close(run_stock(with_gradient, feed)[1], torch.autograd.grad(loss, x)[0].numpy())


def test_tensors_are_used_in_place(monkeypatch):
    seen, run_into = [], direct.run_into

    def spy(operator, inputs, outputs, *rest):
        seen.extend(each.ctypes.data for each in (*inputs, *outputs) if each is not None)
        run_into(operator, inputs, outputs, *rest)

    monkeypatch.setattr(direct, "run_into", spy)
    x, factor = randn(512, 1024, dtype=torch.bfloat16), randn(1024, dtype=torch.bfloat16)
    y = opfuse.torch.scale(x, factor)
    assert seen == [each.data_ptr() for each in (x, factor, y)]
    tracemalloc.start()
    opfuse.torch.scale(x, factor)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_no_rows_one_row_and_autocast():
    w = randn(7, 5)
    assert_matches(
        opfuse.torch.linear_cross_entropy, (randn(0, 5), w, TARGET[0, :0], None, -100, "sum"), reference_head
    )
    assert_matches(opfuse.torch.cross_entropy, (randn(7), TARGET[0, 0]), F.cross_entropy)
    with torch.autocast("cpu"):
        assert_matches(
            opfuse.torch.linear_cross_entropy,
            (randn(2, 3, 5, dtype=torch.bfloat16), w, TARGET),
            reference_head,
            5e-2,
        )
    assert np.isnan(opfuse.torch.cross_entropy(randn(1, 7), torch.tensor([-100])).item())


@pytest.fixture
def every_case(monkeypatch):
    """The cases as functions, and the heads once more in a mock group of one rank."""
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda _: 1)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda _: 0)
    monkeypatch.setattr(torch.distributed, "all_gather", lambda parts, own, _: parts[0].copy_(own))
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: None)
    split = functools.partial(opfuse.torch.linear_cross_entropy, process_group=object())
    return [
        *((getattr(opfuse.torch, name), *rest) for name, *rest in cases()),
        *((split, *rest) for name, *rest in cases() if name == "linear_cross_entropy"),
    ]


def leaves_of(arguments):
    return [each for each in arguments if torch.is_tensor(each) and each.requires_grad]


def test_every_storage_stays_resizable(every_case):
    for function, arguments, _ in every_case:
        y = function(*arguments)
        seed = torch.ones_like(y)
        gradients = torch.autograd.grad(y, leaves_of(arguments), seed)
        for each in filter(torch.is_tensor, (*arguments, y, seed, *gradients)):
            assert each.untyped_storage().resizable()


def test_a_freed_weight_is_an_error_until_it_is_filled_again():
    x, w = randn(2, 3, 5), randn(7, 5)
    loss = opfuse.torch.linear_cross_entropy(x, w, TARGET, reduction="none").sum()
    w.untyped_storage().resize_(0)
    with pytest.raises(opfuse.OpfuseError, match="has been freed"):
        torch.autograd.grad(loss, x, retain_graph=True)
    w.untyped_storage().resize_(w.nbytes)
    w.data.copy_(randn(7, 5))
    expected = torch.autograd.grad(reference_head(x, w, TARGET, None, -100, "sum"), x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


def test_a_batched_backward_pass(every_case):
    for function, arguments, reference in every_case:
        y, leaves = function(*arguments), leaves_of(arguments)
        seeds = randn(4, *y.shape).detach()
        expected = torch.autograd.grad(reference(*arguments), leaves, seeds, is_grads_batched=True)
        backward = functools.partial(torch.autograd.grad, y, leaves, retain_graph=True)
        torch.testing.assert_close(backward(seeds, is_grads_batched=True), expected)
        torch.testing.assert_close(backward(seeds, is_grads_batched=True, create_graph=True), expected)
        torch.testing.assert_close(torch.vmap(backward)(seeds), expected)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_autocast_gives_what_the_plain_spelling_gives(every_case, narrow):
    no_axes = opfuse.torch.scale, (randn(2, 3), randn(), randn(), 1, 0), lambda x, s, b, *_: x * s + b
    for function, arguments, reference in [*every_case, no_axes]:
        choices = [
            (each, each.to(narrow)) if torch.is_tensor(each) and each.is_floating_point() else (each,)
            for each in arguments
        ]
        for mixed in itertools.product(*choices):
            with torch.autocast("cpu", narrow):
                ys = function(*mixed), reference(*mixed)
            results = [(y, *torch.autograd.grad(y.sum(), leaves_of(mixed))) for y in ys]
            torch.testing.assert_close(*results, rtol=0.05, atol=0.05)


def test_autocast_does_not_narrow_float64():
    with torch.autocast("cpu"), pytest.raises(opfuse.OpfuseError, match="float64"):
        opfuse.torch.linear_cross_entropy(randn(2, 3, 5).double(), randn(7, 5).double(), TARGET)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.scale(randn(2, 3), randn(4)), "Scale: scale has shape"),
        (lambda t: t.scale(randn(2, 3).double(), randn(3)), "not float64"),
        (lambda t: t.scale(randn(2, 3), randn(3).to("meta")), "on the CPU"),
        (
            lambda t: torch.func.jvp(lambda x: t.scale(x, torch.ones(3)), (randn(2, 3),), (randn(2, 3),)),
            "forward-mode",
        ),
        (lambda t: t.cross_entropy(randn(2, 7, 3), TARGET), "does not fit"),
        (lambda t: t.cross_entropy(randn(2, 3, 7), TARGET, 0), "-100 is out of range"),
        (lambda t: t.cross_entropy(randn(2, 3, 7), TARGET.float()), "class indices"),
        (lambda t: t.cross_entropy(randn(2, 3, 7), TARGET, reduction="avg"), "reduction must"),
        (lambda t: t.linear_cross_entropy(randn(2, 3, 5), randn(6, 5), TARGET), "6 is out of range"),
        (lambda t: t.linear_cross_entropy(randn(2, 3, 5), randn(7, 4), TARGET), "weight .classes, hidden."),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        call(opfuse.torch)
