"""Which rule gets a site, and when the rules stop."""

import cProfile

import pytest

import opfuse
from opfuse import passes, plugins
from opfuse.core.patterns import Var, op
from opfuse.core.rules import rule
from support import fuse, model, normal, operators

x = Var("x")
FEED = {"x": normal(2, 3)}


def graph(body):
    return model(f"(float[N, 3] x) => (float[N, 3] y) {{ {body} }}", s=normal(3), b=normal(3, seed=1))


def add_rule(name, pattern, build, **options):
    plugins.register(rule(name, pattern, **options)(lambda match, b: {match.result: build(b, match)}))


@pytest.mark.parametrize(("order", "winner"), [(None, "mine"), (5, "mine"), (15, "scale"), (100, "scale")])
def test_a_larger_pattern_goes_first_unless_it_has_an_order(order, winner):
    def build(b, match):
        return b.Max(b.Sum(b.Mul(match["x"], match["s"]), match["b"], b.like(0, match["x"])), 0.0)

    add_rule("mine", op.Relu(x * Var("s") + Var("b")), build, order=order)
    result = fuse(graph("p = Mul(x, s) a = Add(p, b) y = Relu(a)"), FEED, skip=["elementwise"])
    assert [each.rule for each in result.report.fused] == [winner]


def test_an_order_keeps_its_place_among_the_built_in_rules():
    add_rule("mine", op.Relu(x), None, order=45)
    names = [each.name for each in passes.select()]
    assert {"scale", "normalize", "softmax-cross-entropy"} <= set(names[: names.index("mine")])
    assert {"log-likelihood", "loss-tail", "lm-head"} <= set(names[names.index("mine") :])


def test_an_earlier_rule_takes_what_a_later_one_uncovers():
    add_rule("cancel", op.Neg(op.Neg(x)), lambda b, match: match["x"], order=200)
    fused = fuse(graph("p = Mul(x, s) m = Neg(p) q = Neg(m) y = Add(q, b)"), FEED).model
    assert operators(fused) == {"Scale": 1}


def test_rules_that_undo_each_other_stop():
    add_rule("there", op.Relu(x), lambda b, match: b.Max(match["x"], 0.0))
    add_rule("back", op.Max(x, 0), lambda b, match: b.Relu(match["x"]))
    add_rule("swap", op.Add(x, Var("z")), lambda b, match: b.Add(match["z"], match["x"]))
    result = fuse(graph("r = Relu(x) y = Add(r, x)"), FEED, skip=["elementwise"])
    assert sorted(each.rule for each in result.report.fused) == ["back", "swap", "there"]


def test_a_cascade_against_the_order_of_the_graph_takes_linear_work():
    add_rule("absorb", op.Abs(op.Neg(x)), lambda b, match: b.Abs(match["x"]))

    def calls(count):
        negations = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(count))
        original, profile = graph(f"v0 = Tanh(x) {negations} y = Abs(v{count})"), cProfile.Profile()
        assert operators(
            profile.runcall(opfuse.optimize, original, verify=False, skip=["elementwise"]).model
        ) == {
            "Tanh": 1,
            "Abs": 1,
        }
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(200) < 6 * calls(40)
