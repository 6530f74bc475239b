import numpy as np
import pytest

from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.core.patterns import ANY, ROW, Const, Var, chain, column, equality, op, rows, through, views
from support import model, normal

x, z = Var("x"), Var("z")
CONSTANTS = {
    **{name: np.float32(number) for name, number in {"one": 1, "two": 2, "half": 0.5, "minus": -1}.items()},
    **{"root": np.float32(-0.5), "eps": np.float32(1e-5), "deep": np.full((1, 1, 1, 1), 2, np.float32)},
    **{"last": [-1], "third": [2], "first": [0], "flat": [-1, 4], "w": normal(4)},
}


def values(body, opset=18):
    graph = f"(float[B, 3, 4] a, float[B, 3, 4] c, int64[4] n) => (float[] y) {{ {body} }}"
    loaded = io.load(model(graph, opset, **CONSTANTS))
    infer(loaded)
    return {value.name: value for node in loaded.graph for value in node.outputs}


def first(pattern, body, opset=18):
    return pattern.first(values(body, opset)["y"])


SPELLINGS = {
    "square": (x**2, ["y = Pow(a, two)", "y = Mul(a, a)", "i = Identity(a) y = Mul(i, a)"]),
    "difference": (x - z, ["y = Sub(a, c)", "m = Neg(c) y = Add(m, a)", "m = Mul(minus, c) y = Sum(a, m)"]),
    "quotient": (
        x / z,
        ["y = Div(a, c)", "r = Reciprocal(c) y = Mul(r, a)", "r = Div(one, c) y = Mul(a, r)"],
    ),
    "half": (x / 2, ["y = Div(a, two)", "y = Mul(half, a)"]),
    "from one": (1 - x, ["y = Sub(one, a)", "m = Neg(a) y = Add(m, one)"]),
    "less one": (x - 1, ["y = Sub(a, one)", "y = Add(a, minus)"]),
    "epsilon": (x + 1e-5, ["y = Add(eps, a)"]),
    "over a root": (x / z**0.5, ["r = Pow(c, root) y = Mul(a, r)", "s = Sqrt(c) y = Div(a, s)"]),
    "inverse root": (
        x * z**-0.5,
        [
            "s = Sqrt(c) y = Div(a, s)",
            "s = Sqrt(c) r = Reciprocal(s) y = Mul(a, r)",
            "s = Pow(c, half) r = Div(one, s) y = Mul(r, a)",
            "r = Pow(c, root) y = Mul(a, r)",
        ],
    ),
}


@pytest.mark.parametrize(("pattern", "bodies"), SPELLINGS.values(), ids=SPELLINGS)
def test_arithmetic_stands_for_every_spelling(pattern, bodies):
    for body in bodies:
        match = first(pattern, body)
        assert match["x"].name in ("a", "i"), body
        assert "z" not in match or match["z"].name == "c"


@pytest.mark.parametrize(
    ("pattern", "body"),
    [
        (x**2, "y = Mul(a, c)"),
        (x**2, "y = Pow(a, half)"),
        (x**2, "y = Pow(a, deep)"),
        (op.Mul(x, x), "y = Pow(a, two)"),
        (x - z, "y = Sum(a, c, a)"),
        (x * 0.5, "k = Constant<value_int = 2>() y = Div(n, k)"),
        (x * Const("k"), "y = Mul(a, c)"),
        (op.Split(x)[1], "y, other = Split<num_outputs = 2>(n)"),
        (op.Softmax(x, axis=1), "y = Softmax(a)"),
        (op.ReduceMean(x, axes=-1), "y = ReduceMean(a, first)"),
        (op.ReduceMean(x, axes=-1, keepdims=1), "y = ReduceMean<keepdims = 0>(a, last)"),
        (op.ReduceMean(x, axes=ROW), "y = ReduceMean(a)"),
        (op.Scale(x), "y = ai.opfuse.Scale<axis = 2>(a, w)"),
    ],
)
def test_another_meaning_does_not_match(pattern, body):
    assert first(pattern, body) is None


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = ReduceMean(a, last)", 18),
        ("y = ReduceMean(a, third)", 18),
        ("y = ReduceMean<axes = [2]>(a)", 13),
    ],
)
def test_axes_may_be_an_attribute_or_an_input_of_either_sign(body, opset):
    assert first(op.ReduceMean(x, axes=-1, keepdims=1), body, opset)


def test_a_default_is_that_of_the_models_opset():
    assert first(op.Softmax(x, axis=-1), "y = Softmax(a)", 13)
    assert not first(op.Softmax(x, axis=-1), "y = Softmax(a)", 12)
    assert not first(op.Softmax(x, axis=1), "y = Softmax<axis = 2>(a)", 12)


def test_settings_outputs_and_fused_operators():
    assert first(op.LeakyRelu(x, alpha=Var("slope")), "y = LeakyRelu<alpha = 0.25>(a)").found["slope"] == 0.25
    assert first(op.LeakyRelu(x, alpha=0.01), "y = LeakyRelu(a)")
    assert first(op.Split(x)[1], "other, y = Split<num_outputs = 2>(n)")
    assert first(op.Reshape(x, [-1, 4]), "y = Reshape(a, flat)")
    assert first(op.fused("Scale", x, ANY, axis=-1, num_axes=1), "y = ai.opfuse.Scale<axis = 2>(a, w)")


@pytest.mark.parametrize(
    ("body", "equal"),
    [
        ("p = Cast<to = 10>(a) y = Cast<to = 10>(a)", True),
        ("s = Shape(a) p = Gather(s, first) y = Shape<end = 1>(c)", True),
        ("k = Constant<value_float = 2.0>() p = Mul(a, k) y = Mul(a, two)", False),
        ("k = Constant<value_ints = [0]>() p = Squeeze(a, k) y = Squeeze(a, first)", True),
        ("p = Cast<to = 10>(a) y = Cast<to = 16>(a)", False),
        ("p = Exp(a) y = Exp(c)", False),
        ("p = RandomNormalLike(a) y = RandomNormalLike(a)", False),
        ("p, y = Split<num_outputs = 2>(n)", False),
        ("p = vendor.Thing(a) y = vendor.Thing(a)", False),
    ],
)
def test_equal_values(body, equal):
    found = values(body)
    assert equality.same(found["p"], found["y"]) == equal


@pytest.mark.parametrize(
    ("body", "matches"),
    [
        ("m = ReduceMax(c, last) d = Sub(a, m) r = Reshape(d, flat) y = ReduceSum(r, last)", True),
        (
            "m = ReduceMax(c, last) d = Sub(a, m) t = Transpose<perm = [2, 0, 1]>(d) y = ReduceSum(t, first)",
            True,
        ),
        ("m = ReduceMax(c, first) d = Sub(a, m) y = ReduceSum(d, last)", False),
        ("m = ReduceMax(c) k = Neg(m) d = Add(a, k) y = ReduceSum(d, last)", False),
    ],
)
def test_rows_are_followed_through_views(body, matches):
    pattern = op.ReduceSum(rows("shifted", rows("x") - column(z)), axes=ROW)
    assert bool(first(pattern, body)) == matches


def test_the_formula_in_the_docs():
    variance = op.ReduceMean(x**2, axes=-1, keepdims=1)
    norm = x * (variance + Const("epsilon")) ** -0.5 * Var("gamma")
    body = "s = Mul(a, a) v = ReduceMean(s, third) e = Add(eps, v) r = Sqrt(e) d = Div(a, r) y = Mul(w, d)"
    assert [first(norm, body)[name].name for name in ("x", "epsilon", "gamma")] == ["a", "eps", "w"]


def test_a_condition_on_a_variable_looks_through_copies():
    pattern = op.Relu(x.where(lambda match: match["x"].producer().op_type == "Abs"))
    assert first(pattern, "p = Abs(a) i = Identity(p) y = Relu(i)")["x"].name == "p"


def test_one_alternative_may_end_in_anything():
    pattern = op.Relu(x) | through(views.copied, op.Abs(x))
    assert pattern.root_types == {"Relu"}
    assert first(op.Neg(pattern), "p = Abs(a) i = Identity(p) y = Neg(i)")


def test_a_chain_lists_its_steps_in_running_order():
    pattern = chain(op.Exp(x), Var("before") * Const("k"))
    match = first(pattern, "e = Exp(a) p = Mul(e, two) i = Identity(p) y = Mul(half, i)")
    assert [step["k"].name for step in match.found["steps"]] == ["two", "half"]
