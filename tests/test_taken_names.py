"""A plugin may have used a name before opfuse did. Here its Attention has operands that opfuse's kernel would take."""

import dataclasses
import runpy

import onnx
import pytest

import opfuse
from opfuse.core.operators.operator import OPERATORS
from opfuse.core.operators.ownership import RESERVED
from opfuse.passes import RULES
from opfuse.plugins import Var, op, register, rule
from support import BACKENDS, assert_close, model, normal, operators

PLUGIN = """
from opfuse.plugins import Operand, Operator, Var, op, rule

Attention = Operator(
    "Attention", "q * k + v", (Operand("q"), Operand("k"), Operand("v")), (Operand("y"),),
    compute=lambda q, k, v: q * k + v, body=lambda b, q, k, v: b.Add(b.Mul(q, k), v),
)

@rule("attention", op.Sum(op.Mul(Var("q"), Var("k")), Var("v")))
def attention(match, b):
    return {match.root.outputs[0]: b.fused(Attention, match["q"], match["k"], match["v"])[0]}
"""
SIGNATURE = "(float[1, 2, 3, 4] q, float[1, 2, 3, 4] k, float[1, 2, 3, 4] v) => (float[1, 2, 3, 4] y)"
ORIGINAL = model(f"{SIGNATURE} {{ p = Mul(q, k) y = Sum(p, v) }}")
FEED = {name: normal(1, 2, 3, 4, seed=ord(name)) for name in "qkv"}
THEIRS = FEED["q"] * FEED["k"] + FEED["v"]
# As the first release stored it.
STORED = f"""<ir_version: 8, opset_import: ["" : 18, "ai.opfuse" : 1], metadata_props: ["opfuse.ready_for_cpu" : "1"]>
main {SIGNATURE} {{ y = ai.opfuse.Attention(q, k, v) }}
<domain: "ai.opfuse", opset_import: ["" : 18]>
Attention (q, k, v) => (y) {{ p = Mul(q, k) y = Add(p, v) }}"""


@pytest.fixture(autouse=True)
def give_names_back():
    before = [(registry, dict(registry)) for registry in (OPERATORS, RULES)]
    yield
    for registry, contents in before:
        registry.clear()
        registry.update(contents)


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "mine.py").write_text(PLUGIN)
    return path


def assert_every_session_gives(proto, expected):
    unmarked = onnx.ModelProto.FromString(proto.SerializeToString())
    unmarked.ClearField("metadata_props")
    for source in proto.SerializeToString(), unmarked.SerializeToString():
        for backend in BACKENDS:
            assert_close(opfuse.InferenceSession(source, backend=backend).run(None, FEED)[0], expected)


def test_a_stored_model_keeps_its_meaning_with_and_without_its_plugin(plugin, tmp_path):
    stored = onnx.parser.parse_model(STORED)
    assert_every_session_gives(stored, THEIRS)
    for tool in opfuse.optimize, opfuse.expand, lambda source: opfuse.grad(source, "y", ["q"]):
        with pytest.raises(opfuse.OpfuseError, match=r"Attention is a plugin's.*--plugin"):
            tool(stored)
    opfuse.load_plugin(plugin)
    assert_every_session_gives(stored, THEIRS)
    assert operators(opfuse.expand(stored).model) == {"Mul": 1, "Add": 1}
    assert opfuse.verify(ORIGINAL, stored).status == "passed"


def test_a_plugin_takes_the_names_and_opfuses_models_keep_their_meaning(plugin):
    ours = opfuse.optimize(model(f"{SIGNATURE} {{ y = ai.opfuse.Attention(q, k, v) }}"), verify=False).model
    [expected] = OPERATORS["Attention"](*FEED.values())
    opened_before = opfuse.InferenceSession(ours, backend="python")
    opfuse.load_plugin(plugin)
    fused = opfuse.optimize(ORIGINAL).model
    assert operators(fused) == {"Attention": 1}
    assert_every_session_gives(fused, THEIRS)
    assert_close(opfuse.ops.attention(*FEED.values()), THEIRS)

    assert_every_session_gives(ours, expected)
    assert_close(opened_before.run(None, FEED)[0], expected)
    with pytest.raises(opfuse.OpfuseError, match="a plugin has taken that name"):
        opfuse.optimize(ours)


def test_a_rule_that_would_write_the_displaced_operator_declines(plugin):
    ours = OPERATORS["Attention"]
    register(
        rule("any", op.Sum(Var("p"), Var("v")))(lambda m, b: {m.result: b.fused(ours, *[m["v"]] * 3)[0]})
    )
    opfuse.load_plugin(plugin)
    [miss] = opfuse.optimize(ORIGINAL, passes=["any"]).report.declined
    assert "a plugin has taken the name Attention" in miss.reason


def test_a_built_in_rule_is_not_asked_about_the_plugins_node(plugin):
    def rewrite(match, b):
        return {match.result: match["v"]}

    rewrite.__module__ = "opfuse.passes.later"
    register(rule("later", op.fused("Attention", Var("q"), Var("k"), Var("v")))(rewrite))
    ours = model(f"{SIGNATURE} {{ y = ai.opfuse.Attention(q, k, v) }}")
    assert opfuse.optimize(ours, passes=["later"], verify=False).report.fused
    opfuse.load_plugin(plugin)
    assert not opfuse.optimize(onnx.parser.parse_model(STORED), passes=["later"]).report.fused


def test_every_later_name_can_be_taken_once_and_no_reserved_one():
    released = {"scale", "normalize", "scale-no-bias", "softmax-cross-entropy", "log-likelihood", "loss-tail"}
    released |= {"row-statistics", "shared-statistics", "lm-head", *RESERVED}
    operator = dataclasses.replace(OPERATORS["Scale"], built_in=False)
    own_rule = rule("own", op.Neg(Var("x")))(lambda match, b: {})
    for registry, own in (OPERATORS, operator), (RULES, own_rule):
        for name in list(registry):
            if name not in released:
                assert register(dataclasses.replace(own, name=name)) is registry[name]
            with pytest.raises(opfuse.OpfuseError, match="already registered"):
                register(dataclasses.replace(own, name=name))


def test_a_name_that_is_only_spelled_alike_gets_the_eager_call(plugin):
    plugin.write_text(PLUGIN.replace('"Attention"', '"ATTENTION"'))
    opfuse.load_plugin(plugin)
    assert_close(opfuse.ops.attention(*FEED.values()), THEIRS)


def test_a_plugin_that_fails_gives_the_name_back(plugin):
    plugin.write_text(f"{PLUGIN}\nimport opfuse\nopfuse.plugins.register(Attention)\n1 / 0")
    with pytest.raises(opfuse.OpfuseError, match="ZeroDivisionError"):
        opfuse.load_plugin(plugin)
    assert OPERATORS["Attention"].built_in


def test_the_expect_function_loads_the_plugin_where_opfuse_has_the_name(plugin, tmp_path):
    ours = dict(OPERATORS), dict(RULES)
    opfuse.load_plugin(plugin)
    opfuse.export_atc(ORIGINAL, tmp_path / "atc", "Ascend910B3", whole_model=False)
    OPERATORS.update(ours[0])
    RULES.clear()
    RULES.update(ours[1])
    expect = runpy.run_path(tmp_path / "atc/msopst/expect_Attention.py")["expect"]
    assert_close(expect(**{name: {"value": array} for name, array in FEED.items()})[0], THEIRS)
