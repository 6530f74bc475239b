"""The pass rms-norm, against the unfused graph."""

import numpy as np
import pytest

from support import declined, fuse, fused_nodes, model, normal, operators

X = normal(2, 3, 8)
# In the second, epsilon decides the result.
FEEDS = {"x": X}, {"x": X * 1e-3}
MEAN = "q = Pow(x, two) m = ReduceMean<axes=[-1]>(q)"
ROOT = f"{MEAN} v = Add(m, e) d = Sqrt(v)"
NORM = f"{ROOT} n = Div(x, d) y = Mul(w, n)"


def graph(nodes, inputs="float[B, T, 8] x", outputs="float[B, T, 8] y", opset=17, **weights):
    numbers = {"two": 2, "one": 1, "e": 1e-5, "root": -0.5, "count": 8, "share": 1 / 8}
    constants = {name: np.float32(number) for name, number in numbers.items()}
    constants |= {"w": normal(8), "last": np.array([-1]), **weights}
    return model(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **constants)


def fused_types(result):
    return [node.op_type for node in fused_nodes(result.model)]


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        (NORM, 11),
        (f"{ROOT} r = Reciprocal(d) n = Mul(r, x) y = Mul(n, w)", 13),
        (f"{ROOT} r = Div(one, d) n = Mul(x, w) y = Mul(n, r)", 17),
        (f"{ROOT} r = Div(one, d) n = Mul(r, w) y = Mul(x, n)", 17),
        ("q = Mul(x, x) m = ReduceMean(q, last) v = Add(e, m) r = Pow(v, root) y = Mul(x, r)", 18),
        (NORM.replace(MEAN, "q = Pow(x, two) s = ReduceSum(q, last) m = Div(s, count)"), 17),
        (
            NORM.replace(
                MEAN, "s = ReduceSumSquare<axes=[2], keepdims=0>(x) k = Unsqueeze(s, last) m = Mul(share, k)"
            ),
            17,
        ),
        (f"{MEAN} d = Sqrt(m) y = Div(x, d)", 17),
        ("y = RMSNormalization(x, w)", 23),
    ],
)
def test_spellings(nodes, opset):
    assert operators(fuse(graph(nodes, opset=opset), *FEEDS).model) == {"RmsNorm": 1}


@pytest.mark.parametrize("weight", [(3, 8), (1, 3, 8), (8,), ()])
def test_several_axes_and_a_weight_that_is_broadcast(weight):
    original = graph(
        NORM.replace("[-1]", "[1, 2]"), "float[B, 3, 8] x", "float[B, 3, 8] y", w=normal(*weight)
    )
    result = fuse(original, *FEEDS)
    assert fused_types(result) == ["RmsNorm"]
    assert "Mul" not in operators(result.model)


@pytest.mark.parametrize(
    ("tail", "weight_type", "expected"),
    [
        ("h = Cast<to=10>(n) y = Mul(w, h)", np.float16, {"AddRmsNorm": 1}),
        ("g = Add(w, one) p = Mul(n, g) y = Cast<to=10>(p)", np.float32, {"Add": 2, "RmsNorm": 1}),
    ],
)
def test_casts_inside_a_16_bit_norm_go(tail, weight_type, expected):
    nodes = f"s = Add(a, a) x = Cast<to=1>(s) {ROOT} n = Div(x, d) {tail}"
    original = graph(nodes, "float16[B, T, 8] a", "float16[B, T, 8] y", w=normal(8, dtype=weight_type))
    assert operators(fuse(original, {"a": (X * 300).astype(np.float16)}, tolerance=2e-3).model) == expected


def test_a_residual_keeps_its_other_readers_and_a_shape_keeps_nothing_alive():
    nodes = f"x = Add(a, b) {NORM} size = Shape(n) z = Neg(x)"
    original = graph(
        nodes, "float[B, T, 8] a, float[B, T, 8] b", "float[B, T, 8] y, float[B, T, 8] z, int64[3] size"
    )
    result = fuse(original, {"a": X, "b": normal(2, 3, 8, seed=1)})
    assert operators(result.model) == {"AddRmsNorm": 1, "Neg": 1, "Shape": 1}


def test_an_add_that_may_broadcast_stays():
    original = graph(f"x = Add(a, b) {NORM}", "float[B, T, 8] a, float[C, T, 8] b", "float[?, T, 8] y")
    assert operators(fuse(original, {"a": X, "b": X[:1]}).model) == {"Add": 1, "RmsNorm": 1}


def test_scale_takes_no_piece_and_a_gate_stays():
    biased = graph(f"{ROOT} n = Div(x, d) p = Mul(n, w) y = Add(p, w)")
    assert fused_types(fuse(biased, *FEEDS, passes="default,scale-no-bias")) == ["RmsNorm"]
    gated = graph(f"{ROOT} n = Div(x, d) y = Mul(n, x)")
    assert operators(fuse(gated, *FEEDS, passes="rms-norm").model) == {"RmsNorm": 1, "Mul": 1}


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"{MEAN} r = Sqrt(m) d = Add(r, e) y = Div(x, d)", "after the square root"),
        (NORM.replace("[-1]", "[1]"), "x's last axes"),
        (NORM.replace("[-1]", "[-1], keepdims=0"), "does not line up"),
        (NORM.replace("Add(m, e)", "Add(m, m)"), "not one constant"),
        (NORM.replace(MEAN, "s = ReduceSumSquare<axes=[2]>(x) m = Div(s, two)"), "number of its terms"),
        (NORM.replace("Mul(w, n)", "Mul(tall, n)"), "span just the normalised axes"),
        (NORM.replace("y = Mul(w, n)", "y = Sub(n, q)"), "also read by Sub"),
    ],
)
def test_near_misses(nodes, reason):
    original = graph(nodes, "float[8, 8, 8] x", "float[8, 8, 8] y", tall=normal(8, 1))
    assert reason in declined(original, passes="rms-norm")


def test_a_layer_normalisation_is_no_site():
    nodes = f"mean = ReduceMean<axes=[-1]>(a) x = Sub(a, mean) {NORM}"
    assert declined(graph(nodes, "float[B, T, 8] a"), passes="rms-norm") == ""


def test_each_pass_counts_a_norm_once():
    original = graph(f"x = Add(a, a) {NORM}", "float[B, T, 8] a")
    assert [each.rule for each in fuse(original, {"a": X}).report.fused] == ["rms-norm", "add-rms-norm"]
    assert operators(fuse(original, {"a": X}, skip="add-rms-norm").model) == {"Add": 1, "RmsNorm": 1}
