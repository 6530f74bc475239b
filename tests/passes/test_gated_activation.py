import re

import numpy as np
import onnx
import pytest

import opfuse
from support import (
    assert_close,
    attributes,
    declined,
    fuse,
    fused_nodes,
    model,
    normal,
    operators,
    run_stock,
    torch_gradients,
)

NUMBERS = {
    **{"one": 1, "half": 0.5, "two": 2, "three": 3, "root": 2**0.5, "inverse_root": 0.5**0.5, "quick": 1.702},
    **{"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "twice_slope": (8 / np.pi) ** 0.5, "wrong": 0.045},
}
INDICES = {"zero": 0, "last": -1, "i1": 1, "i2": 2, "i4": 4, "minus4": -4, "i8": 8, "end": 2**63 - 1}
SILU = "s = Sigmoid(a) g = Mul(a, s) y = Mul(g, b)"
ERF = "d = Div(a, root) e = Erf(d) p = Add(e, one)"
TANH = "k = Mul(c, cubic) q = Add(a, k) u = Mul(slope, q) t = Tanh(u) p = Add(one, t)"
HALF_FIRST = "h = Mul(a, half) g = Mul(h, p) y = Mul(b, g)"
GELU = f"{ERF} {HALF_FIRST}"
TWO = {"a": 3 * normal(5, 4), "b": normal(5, 4, seed=1)}
ONE = {"x": 3 * normal(5, 8)}


def graph(
    nodes, inputs="float[N, 4] a, float[N, 4] b", outputs="float[N, 4] y", opset=17, dtype="f4", **more
):
    constants = {name: np.array(number, dtype) for name, number in NUMBERS.items()}
    constants |= {name: np.array([index]) for name, index in INDICES.items()}
    used = {name: array for name, array in constants.items() if re.search(rf"\b{name}\b", nodes)}
    return model(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **used, **more)


def only_node(result):
    [node] = result.model.graph.node
    return node


@pytest.mark.parametrize(
    ("nodes", "opset", "approximate"),
    [
        (SILU, 11, None),
        ("s = Sigmoid(a) g = Mul(a, s) z = Shape(b) r = Expand(g, z) y = Mul(r, b)", 17, None),
        ("s = Sigmoid(a) m = Mul(b, a) y = Mul(s, m)", 17, None),
        ("n = Neg(a) e = Exp(n) p = Add(one, e) g = Div(a, p) y = Mul(b, g)", 17, None),
        ("n = Neg(a) e = Exp(n) p = Add(e, one) m = Mul(a, b) y = Div(m, p)", 17, None),
        ("n = Neg(a) e = Exp(n) p = Add(e, one) s = Reciprocal(p) g = Mul(s, a) y = Mul(g, b)", 17, None),
        ("g = Swish(a) y = Mul(g, b)", 24, None),
        ("g = Gelu(a) i = Identity(g) y = Mul(i, b)", 20, 0),
        ('g = Gelu<approximate = "tanh">(a) y = Mul(b, g)', 20, 1),
        (GELU, 11, 0),
        (f"{ERF} m = Mul(a, p) g = Mul(m, b) y = Div(g, two)", 17, 0),
        (
            "d = Mul(inverse_root, a) e = Erf(d) h = Mul(e, half) p = Add(h, half) g = Mul(p, a) y = Mul(g, b)",
            17,
            0,
        ),
        (f"c = Pow(a, three) {TANH} {HALF_FIRST}", 11, 1),
        (f"z = Mul(a, a) c = Mul(a, z) {TANH} m = Mul(p, half) g = Mul(a, m) y = Mul(g, b)", 17, 1),
        (
            "k = Mul(a, cubic) z = Mul(k, a) q = Add(z, one) v = Mul(a, twice_slope) u = Mul(v, q) "
            "s = Sigmoid(u) g = Mul(a, s) y = Mul(g, b)",
            17,
            1,
        ),
    ],
)
def test_spellings(nodes, opset, approximate):
    node = only_node(fuse(graph(nodes, opset=opset), TWO, passes="default,scale-no-bias"))
    assert node.op_type == ("SwiGlu" if approximate is None else "GeGluV2")
    assert attributes(node).get("approximate") == approximate
    assert list(node.output) == ["y"]


COMPUTED = (
    "shape = Shape(x) size = Gather(shape, last) up = Add(size, i1) middle = Div(up, i2) "
    "a = Slice(x, zero, middle, last) b = Slice(x, middle, size, last)"
)


@pytest.mark.parametrize(
    ("halves", "activation", "is_read_whole"),
    [
        ("a, b = Split<axis = -1>(x)", SILU, True),
        ("a, b = Split<axis = 1>(x)", GELU, True),
        ("b, a = Split<axis = 1>(x)", GELU, True),
        (COMPUTED, SILU, True),
        ("b = Slice(x, zero, minus4, i1) a = Slice(x, minus4, end, i1)", GELU, True),
        ("b, a = Split<axis = 1>(x)", SILU, False),
        ("a = Slice(x, zero, end, i1, i2) b = Slice(x, i1, end, i1, i2)", SILU, False),
        ("a = Slice(x, zero, i4, i1) b = Slice(x, zero, i4, i1)", GELU, False),
        ("a = Slice(x, zero, i4, i1) other = Neg(x) b = Slice(other, i4, i8, i1)", SILU, False),
    ],
)
def test_halves_of_one_tensor(halves, activation, is_read_whole):
    result = fuse(graph(f"{halves} {activation}", "float[N, 8] x"), ONE, {"x": normal(0, 8)})
    [node] = fused_nodes(result.model)
    assert (list(node.input) == ["x"]) == is_read_whole
    assert (len(result.model.graph.node) == 1) == is_read_whole


def test_halves_that_pass_through_a_sequence():
    nodes = f"both = SplitToSequence<axis = 1>(x, n) a = SequenceAt(both, i) b = SequenceAt(both, j) {SILU}"
    original = graph(nodes, "float[N, 8] x", n=np.int64(4), i=np.int64(0), j=np.int64(1))
    original.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 4]) for name in "ab"
    )
    assert list(only_node(fuse(original, ONE)).input) == ["x"]


def test_halves_of_the_channels():
    original = graph(f"a, b = Split<axis = 1>(x) {SILU}", "float[N, 4, T] x", "float[N, 2, T] y")
    assert attributes(only_node(fuse(original, {"x": normal(2, 4, 5)}))) == {"dim": -2}


@pytest.mark.parametrize("nodes", [SILU, GELU])
def test_a_chip_gets_one_tensor_even_from_a_model_that_was_fused_for_a_cpu(nodes):
    original = graph(nodes)
    for source in original, fuse(original, TWO).model:
        result = opfuse.optimize(source, "Ascend910B3", verify=False).model
        [concat, node] = result.graph.node
        assert (concat.op_type, node.domain, node.input) == ("Concat", "ai.opfuse", concat.output)
        assert_close(run_stock(result, TWO)[0], run_stock(original, TWO)[0])


def test_shape_readers_keep_nothing_alive():
    nodes = f"a, b = Split<axis = 1>(x) {SILU} p = Shape(g) q = Shape(b)"
    result = fuse(graph(nodes, "float[N, 8] x", "float[N, 4] y, int64[2] p, int64[2] q"), ONE)
    assert not {"Split", "Sigmoid", "Mul"} & set(operators(result.model))


@pytest.mark.parametrize(
    "nodes",
    [
        f"c = Pow(a, three) {TANH} {HALF_FIRST}",
        "w = Cast<to = 1>(a) s = Sigmoid(w) g = Mul(w, s) n = Cast<to = 10>(g) y = Mul(n, b)",
    ],
)
def test_float16(nodes):
    original = graph(nodes, "float16[N, 4] a, float16[N, 4] b", "float16[N, 4] y", dtype="f2")
    feed = {name: array.astype(np.float16) for name, array in TWO.items()}
    assert only_node(fuse(original, feed, tolerance=3e-3)).domain == "ai.opfuse"


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (graph("k = Mul(a, quick) s = Sigmoid(k) g = Mul(a, s) y = Mul(g, b)"), "sigmoid(1.702 x)"),
        (graph("g = Swish<alpha = 2.0>(a) y = Mul(g, b)", opset=24), "alpha 2"),
        (graph(GELU.replace("Div", "Mul")), "erf(1.414214 x)"),
        (graph(f"c = Pow(a, three) {TANH} {HALF_FIRST}".replace("cubic", "wrong")), "neither SiLU nor GELU"),
        (graph(f"c = Pow(a, two) {TANH} {HALF_FIRST}"), "x^2"),
        (graph(f"{ERF} g = Mul(a, p) y = Mul(g, b)"), "multiplied by 2"),
        (graph(SILU, "float[N, 4] a, float[M, 4] b", "float[K, 4] y"), "could be broadcast"),
        (graph(SILU, outputs="float[N, 4] y, float[N, 4] g"), "also a graph output"),
        (graph(SILU, "double[N, 4] a, double[N, 4] b", "double[N, 4] y"), "float64"),
    ],
)
def test_near_misses(original, reason):
    assert reason in declined(original, passes="gated-activation")


@pytest.mark.parametrize(
    "original",
    [
        graph("s = Sigmoid(a) y = Mul(a, s)"),
        graph(f"{ERF} m = Mul(a, p) y = Mul(m, half)"),
        graph("m = Mul(a, b) s = Sigmoid(m) y = Mul(m, s)"),
        graph("s = Sigmoid(b) g = Mul(a, s) y = Mul(g, a)"),
        graph("u = Add(a, two) v = Sub(u, two) s = Sigmoid(v) g = Mul(a, s) y = Mul(g, b)"),
        graph(SILU, "float[N, 4] a, float[N, 1] b"),
        graph(SILU, "float[N, 4] a", b=normal(4)),
    ],
)
def test_what_is_no_gate_gets_no_finding(original):
    assert declined(original, passes="gated-activation") == ""


@pytest.mark.parametrize("kind", ["silu", "none", "tanh"])
def test_gradients(kind):
    from torch.nn import functional

    def gated(x):
        a, b = x.chunk(2, -1)
        return b * (functional.silu(a) if kind == "silu" else functional.gelu(a, approximate=kind))

    nodes = {"silu": SILU, "none": GELU, "tanh": f"c = Pow(a, three) {TANH} {HALF_FIRST}"}[kind]
    fused = fuse(graph(f"a, b = Split<axis = 1>(x) {nodes}", "float[N, 8] x"), ONE).model
    gradient = opfuse.InferenceSession(opfuse.grad(fused, of="y", wrt=["x"]).model).run(["x_grad"], ONE)
    assert_close(gradient[0], torch_gradients(gated, ONE["x"])[0])
