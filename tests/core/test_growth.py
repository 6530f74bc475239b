"""Work and file size grow in step with the graph. Work is counted in calls, never timed."""

import cProfile
import functools
import gc

import numpy as np
import pytest

import opfuse
from support import fuse, fused_nodes, labels, model, normal, run_stock, torch_gradients

ROWS, LABELLED = "float[N, 4]", "float[N, 4] x, int64[N] t"
AFFINE = {"s": normal(4), "b": normal(4, seed=1)}


def repeated(count, text, separator=" "):
    """`#` stands for each index, and `@` for the next one."""
    return separator.join(text.replace("#", str(i)).replace("@", str(i + 1)) for i in range(count))


def heads(count, weight_of, product="MatMul(x, w#)"):
    body = repeated(count, f"z# = {product} l# = SoftmaxCrossEntropyLoss(z#, t)")
    return model(
        f"({LABELLED}) => (float y) {{ {body} y = Sum({repeated(count, 'l#', ', ')}) }}",
        **{f"w{i}": weight_of(i) for i in range(count)},
    )


def differing_at_the_end(index):
    weight = np.zeros((4, 300), np.float32)
    weight[-1, -1] = index
    return weight


def with_outputs(count, start, each, output=ROWS, also=""):
    outputs = repeated(count, f"{output} y#", ", ") + (also and f", float[N, ?] {also}")
    text = f"({LABELLED}) => ({outputs}) {{ {start} {repeated(count, each)} }}"
    return model(text, w=normal(4, 5), axes=[1], **AFFINE)


def identities(count):
    body = f"v0 = Mul(x, s) {repeated(count, 'v@ = Identity(v#)')} y = Add(v{count}, b)"
    return model(f"({ROWS} x) => ({ROWS} y) {{ {body} }}", **AFFINE)


def calls(original):
    """How often each function is called, and each generator resumed."""
    profile = cProfile.Profile()
    gc.disable()  # or other tests' garbage would run its callbacks here
    try:
        profile.runcall(opfuse.optimize, original, verify=False)
    finally:
        gc.enable()
    return {entry.code: entry.callcount for entry in profile.getstats()}


GRAPHS = {
    "distinct heads": (6, lambda n: heads(n, lambda i: normal(4, 5, seed=i))),
    "equal heads": (6, lambda n: heads(n, lambda _: normal(4, 5))),
    "nearly equal heads": (6, lambda n: heads(n, differing_at_the_end)),
    # The search for an equal product grows with the sites until it reaches its bound of 16 readers.
    "heads on one weight": (16, lambda n: heads(n, lambda _: normal(4, 5), "MatMul(x, w0)")),
    "losses on one head": (
        12,
        lambda n: with_outputs(n, "z = MatMul(x, w)", "y# = SoftmaxCrossEntropyLoss(z, t)", "float"),
    ),
    "picks from one softmax": (
        6,
        lambda n: with_outputs(
            n,
            "p = LogSoftmax(x) u = Unsqueeze(t, axes)",
            "y# = GatherElements<axis = 1>(p, u)",
            "float[N, 1]",
        ),
    ),
    "declined picks": (
        6,
        lambda n: with_outputs(n, "p = LogSoftmax(x)", "y# = NegativeLogLikelihoodLoss(p, t)", "float", "p"),
    ),
    "declined chunks": (
        16,
        lambda n: with_outputs(
            n,
            "z = MatMul(x, w)",
            "a# = Constant<value_ints = [#]>() e# = Constant<value_ints = [@]>() c# = Slice(z, a#, e#) "
            "y# = SoftmaxCrossEntropyLoss(c#, t)",
            "float",
            "z",
        ),
    ),
    "outputs": (10, lambda n: with_outputs(n, "", "p# = Mul(x, s) y# = Add(p#, b)")),
    "identities": (50, identities),
    "readers along identities": (
        70,
        lambda n: with_outputs(n, "v0 = Mul(x, s)", "v@ = Identity(v#) y# = Add(v@, b)"),
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_no_function_is_called_for_each_pair_of_sites(name):
    count, build = GRAPHS[name]
    small, large = calls(build(count)), calls(build(5 * count))
    # Five times the sites make 25 times the pairs. What is called only a few times a site cannot be that.
    assert [code for code in large if large[code] > 9 * max(small.get(code, 0), 2 * count)] == []


@pytest.mark.parametrize(
    ("product", "flip"), [("MatMul(x, w#)", np.asarray), ("Gemm<transB = 1>(x, w#)", np.transpose)]
)
def test_among_many_heads_only_equal_weights_are_shared(product, flip):
    original = heads(18, lambda i: flip(differing_at_the_end(i % 6)).copy(), product)
    fused = fuse(original, {"x": normal(3, 4), "t": labels(300, 3)}).model
    assert len({node.input[1] for node in fused_nodes(fused) if "Linear" in node.op_type}) in range(6, 13)


def sites(count, site, **weights):
    body = repeated(count, f"{site} h@ = Tanh(q#)")
    return model(
        f"(float[2, 200, 3] h0) => (float y) {{ {body} y = ReduceSum<keepdims = 0>(h{count}) }}", **weights
    )


@pytest.mark.parametrize("site", ["p# = Mul(h#, s) q# = Sub(p#, b)", "p# = Sub(h#, b) q# = Div(p#, s)"])
def test_sites_that_share_a_weight_share_what_is_made_of_it(site):
    original = sites(5, site, s=2 + normal(200, 1) / 9, b=normal(200, 1, seed=1))
    fused = fuse(original, {"h0": normal(2, 200, 3)}, tolerance=1e-4).model
    assert (len(fused_nodes(fused)), len(fused.graph.initializer)) == (5, 2)


def test_equal_weights_keep_their_own_gradients():
    def plain(x, s, *biases):
        return functools.reduce(lambda h, bias: (h * s - bias).tanh(), biases, x)

    x, s, bias = normal(2, 200, 3), normal(200, 1), normal(200, 1, seed=1)
    original = sites(2, "p# = Mul(h#, s) q# = Sub(p#, b#)", s=s, b0=bias, b1=bias)
    fused = opfuse.optimize(original, verify=False).model
    gradients = run_stock(opfuse.grad(fused, "y", ["s", "b0", "b1"]).model, {"h0": x})[1:]
    np.testing.assert_allclose(gradients, torch_gradients(plain, x, s, bias, bias)[1:], rtol=1e-4, atol=1e-5)
