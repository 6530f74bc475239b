"""Each rule against PyTorch's autograd in float64."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import opfuse
from support import assert_close, labels, model, normal, run_stock, torch_gradients

X, Y, ROW = normal(2, 3, 4), normal(2, 3, 4, seed=1), normal(3, 1)
POSITIVE = abs(X) + 0.5


def ints(*values):
    return np.array(values, np.int64)


def check(nodes, function, opset=20, constants=None, **arrays):
    """No dimension is fixed or named, and the result is weighted so that no two elements count alike."""
    want = function(*(torch.from_numpy(each).double() for each in arrays.values()))
    weights = normal(*want.shape, seed=7)
    inputs = ", ".join(
        f"float[{','.join('?' * each.ndim)}] {name}".replace("[]", "") for name, each in arrays.items()
    )
    output = f"float[{','.join('?' * want.ndim)}] z".replace("[]", "")
    original = model(
        f"({inputs}) => ({output}) {{ {nodes} z = Mul(y, weights) }}",
        opset,
        weights=weights,
        **constants or {},
    )
    result = opfuse.grad(original, "z", list(arrays)).model
    onnx.checker.check_model(result)
    expected = torch_gradients(
        lambda *tensors: function(*tensors) * torch.from_numpy(weights), *arrays.values()
    )
    for got, gradient in zip(run_stock(result, arrays)[1:], expected, strict=True):
        assert_close(got, gradient, 2e-5)


UNARY = {
    **{
        name: getattr(torch, name.lower())
        for name in ["Abs", "Atan", "Cos", "Cosh", "Erf", "Exp", "Neg", "Relu"]
    },
    **{
        name: getattr(torch, name.lower())
        for name in ["Sigmoid", "Sin", "Sinh", "Tanh", "Floor", "Ceil", "Sign"]
    },
    **{
        name: getattr(F, name.lower())
        for name in ["Celu", "Elu", "Gelu", "HardSwish", "Mish", "Selu", "Softplus"]
    },
    "Softsign": F.softsign,
    "LeakyRelu": F.leaky_relu,
    "Elu<alpha = 0.3>": lambda x: F.elu(x, 0.3),
    "Celu<alpha = 2.0>": lambda x: F.celu(x, 2.0),
    "HardSigmoid<alpha = 0.25>": lambda x: (x / 4 + 0.5).clamp(0, 1),
    'Gelu<approximate = "tanh">': lambda x: F.gelu(x, approximate="tanh"),
    "Identity": lambda x: x,
    "Dropout": lambda x: x,
    "Softmax<axis = 1>": lambda x: x.softmax(1),
    "LogSoftmax": lambda x: x.log_softmax(-1),
    "Transpose<perm = [1, 2, 0]>": lambda x: x.permute(1, 2, 0),
    "Flatten": lambda x: x.flatten(1),
    "Trilu<upper = 0>": torch.tril,
}


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    check(f"y = {name}(x)", UNARY[name], x=X * 2)


@pytest.mark.parametrize("name", ["Log", "Sqrt", "Reciprocal", "Tan"])
def test_unary_of_positives(name):
    check(f"y = {name}(x)", getattr(torch, name.lower()), x=POSITIVE / 3)


def test_swish_and_rms_normalisation():
    check("y = Swish<alpha = 2.0>(x)", lambda x: x * (2 * x).sigmoid(), 24, x=X)
    check("y = RMSNormalization(x, s)", lambda x, s: F.rms_norm(x, [4], s, 1e-5), 23, x=X, s=normal(4))


BINARY = {
    **{name: getattr(torch, name.lower()) for name in ["Add", "Sub", "Mul", "Div", "Pow"]},
    **{"Max": torch.maximum, "Min": torch.minimum, "Sum": torch.add, "Mean": lambda a, b: (a + b) / 2},
}


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize(
    "shapes", [((2, 3, 4), (3, 1)), ((1, 3, 1), (2, 1, 4)), ((), (2, 3)), ((0, 3), (1, 3))]
)
@pytest.mark.parametrize("name", BINARY)
def test_broadcasts_that_only_a_run_reveals(name, shapes, opset):
    a, b = (np.asarray(abs(normal(*shape, seed=seed)) + np.float32(0.5)) for seed, shape in enumerate(shapes))
    check(f"y = {name}(a, b)", BINARY[name], opset, a=a, b=b)


def test_kinks():
    x = np.array([0, 1, 1, -1], np.float32)
    check("y = Relu(x)", torch.relu, x=x)
    check("y = Max(x, w)", torch.maximum, x=x, w=np.ones(1, np.float32))
    check("y = ReduceMax<keepdims = 0>(x)", torch.amax, x=x)
    check("y = ReduceProd<keepdims = 0>(x)", torch.prod, x=x)
    check("y = Pow(x, p)", lambda x: x ** torch.tensor([0, 2, 3, 2]), constants={"p": ints(0, 2, 3, 2)}, x=x)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((4,), (2, 4, 5)),
        ((2, 3, 4), (4,)),
        ((4,), (4,)),
    ],
)
def test_matmul(shapes):
    check("y = MatMul(a, b)", torch.matmul, a=normal(*shapes[0]), b=normal(*shapes[1], seed=1))


@pytest.mark.parametrize("flip_a", [0, 1])
@pytest.mark.parametrize("flip_b", [0, 1])
def test_gemm(flip_a, flip_b):
    check(
        f"y = Gemm<transA = {flip_a}, transB = {flip_b}, alpha = 0.5, beta = 2.0>(a, b, c)",
        lambda a, b, c: (a.T if flip_a else a) @ (b.T if flip_b else b) / 2 + 2 * c,
        a=normal(4, 3) if flip_a else normal(3, 4),
        b=normal(5, 4) if flip_b else normal(4, 5),
        c=normal(5),
    )


REDUCTIONS = {
    **{
        "Sum": torch.sum,
        "Mean": torch.mean,
        "Max": torch.amax,
        "Min": torch.amin,
        "LogSumExp": torch.logsumexp,
    },
    "LogSum": lambda x, *rest: x.sum(*rest).log(),
    "SumSquare": lambda x, *rest: (x * x).sum(*rest),
    "L1": lambda x, *rest: x.abs().sum(*rest),
    "L2": lambda x, *rest: (x * x).sum(*rest).sqrt(),
    "Prod": lambda x, *rest: x.log().sum(*rest).exp(),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name):
    function = REDUCTIONS[name]
    check(
        f"y = Reduce{name}<keepdims = 0>(x, axes)",
        lambda x: function(x, (0, 2), False),
        18,
        {"axes": ints(0, -1)},
        x=POSITIVE,
    )
    check(f"y = Reduce{name}<axes = [1]>(x)", lambda x: function(x, 1, True), 11, x=POSITIVE)
    check(f"y = Reduce{name}<keepdims = 0>(x)", lambda x: function(x, (0, 1, 2), False), x=POSITIVE)


PICKS = np.array([[2, -1], [0, 2]])
MOVES = [
    ("y = Reshape(x, c)", lambda x: x.reshape(4, 6), ints(4, -1)),
    ("u = Unsqueeze(x, c) y = Squeeze(u, c)", lambda x: x, ints(1)),
    ("y = Expand(x, c)", lambda x: x.expand(5, 2, 3, 4), ints(5, 1, 1, 1)),
    ("y = Tile(x, c)", lambda x: x.repeat(2, 1, 3), ints(2, 1, 3)),
    ("y = Gather<axis = 1>(x, c)", lambda x: x[:, PICKS], PICKS),
    ("y = Gather(x, c)", lambda x: x[[1, 1, 0]], np.array([1, 1, 0], np.int32)),
    ("y = Gather<axis = -1>(x, c)", lambda x: x[..., 2], np.int64(2)),
    ("y = GatherND(x, c)", lambda x: x[[1, 0, 1], [2, 0, 2]], np.array([[1, 2], [0, 0], [1, -1]])),
    ("y = GatherElements<axis = 2>(x, c)", lambda x: x[..., 3:], np.full((2, 3, 1), -1)),
    ("y = Pad(x, c)", lambda x: F.pad(x, (-1, 2, 1, 0)), ints(0, 1, -1, 0, 0, 2)),
    ('y = Pad<mode = "reflect">(x, c)', lambda x: F.pad(x, (2, 1), "reflect"), ints(0, 0, 2, 0, 0, 1)),
    (
        "p, q = Split<axis = 2>(x, c) y = Concat<axis = -1>(q, x, q)",
        lambda x: torch.cat([x[..., 1:], x, x[..., 1:]], 2),
        ints(1, 3),
    ),
    ("y = CumSum<exclusive = 1>(x, c)", lambda x: x.cumsum(1) - x, np.int64(1)),
    ("y = Where(c, x, x) ", lambda x: x, ROW > 0),
]


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize(("nodes", "function", "constant"), MOVES, ids=[each[0] for each in MOVES])
def test_moves(nodes, function, constant, opset):
    check(nodes, function, opset, {"c": constant}, x=X)


def test_slices_and_repeated_elements():
    cuts = {"a": ints(-1, 1), "b": ints(-100, 100), "axes": ints(-1, 1), "steps": ints(-2, 1)}
    check("y = Slice(x, a, b, axes, steps)", lambda x: x.flip(2)[:, 1:, ::2], 11, cuts, x=X)
    check("y = Slice(x, a, b)", lambda x: x[1:, 2:], 20, {"a": ints(1, 2), "b": ints(9, 9)}, x=X)
    picks = labels(2, 2, 3, 5)
    check(
        "y = GatherElements<axis = 2>(x, c)",
        lambda x: x.gather(2, torch.from_numpy(picks)),
        16,
        {"c": picks},
        x=X,
    )


def test_selections_and_casts():
    check(
        "y = Where(c, a, b)",
        lambda a, b: torch.where(torch.from_numpy(Y > 0), a, b),
        20,
        {"c": Y > 0},
        a=X,
        b=ROW,
    )
    check("y = PRelu(x, s)", lambda x, s: F.prelu(x, s[:, 0]), x=X, s=ROW)
    check("y = Clip(x, a, b)", torch.clamp, x=X, a=np.array(-0.5, np.float32), b=np.array(0.7, np.float32))
    check("y = Clip<max = 0.5>(x)", lambda x: x.clamp(max=0.5), 9, x=X)
    check("d = Cast<to = 11>(x) e = Exp(d) y = CastLike(e, x)", torch.exp, x=X)
    check("y = Softmax<axis = 1>(x)", lambda x: x.flatten(1).softmax(1).reshape(x.shape), 11, x=X)


def test_normalisations():
    check(
        "y = LayerNormalization<axis = 1>(x, s, b)",
        lambda x, s, b: F.layer_norm(x, [3, 4], s, b),
        x=X,
        s=Y[0],
        b=Y[1],
    )
    check(
        "y = BatchNormalization(x, s, b, m, v)",
        lambda x, s, b, m, v: (x - m[:, None]) / (v[:, None] + 1e-5).sqrt() * s[:, None] + b[:, None],
        x=X, s=normal(3), b=normal(3, seed=1), m=normal(3, seed=2), v=POSITIVE[0, :, 0].copy(),
    )  # fmt: skip


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("op_type", "function"),
    [("SoftmaxCrossEntropyLoss", F.cross_entropy), ("NegativeLogLikelihoodLoss", F.nll_loss)],
)
def test_losses(op_type, function, reduction):
    target, weight = np.array([[0, -100, 2, 1], [2, 2, -100, 0]]), POSITIVE[0, :, 0].copy()
    check(
        f'y = {op_type}<ignore_index = -100, reduction = "{reduction}">(x, t, w)',
        lambda x: function(
            x, torch.from_numpy(target), torch.from_numpy(weight).double(), reduction=reduction
        ),
        13,
        {"t": target, "w": weight},
        x=X,
    )


def test_the_log_probabilities_of_a_loss():
    nodes = "loss, logs = SoftmaxCrossEntropyLoss(x, t) y = Add(logs, loss)"
    check(
        nodes,
        lambda x: x.log_softmax(1) + F.cross_entropy(x, torch.tensor([1, 0])),
        13,
        {"t": ints(1, 0)},
        x=normal(2, 3),
    )
