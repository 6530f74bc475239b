import numpy as np
import onnx
import pytest

import opfuse
from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.core.patterns import Var, op
from opfuse.core.rules import Rule
from opfuse.core.rules.driver import Driver
from opfuse.core.rules.inlining import Inlining
from opfuse.errors import CheckFailedError
from opfuse.verification.comparison import Tolerance
from opfuse.verification.inputs import Inputs, Trial
from opfuse.verification.pair import Pair
from support import (
    assert_close,
    assert_same,
    fused_nodes,
    labels,
    model,
    normal,
    operators,
    run_stock,
    torch_gradients,
)

X = {"x": normal(2, 3, 4)}
AFFINE = "Affine (x, s, b) => (y) { p = Mul(x, s) y = Add(p, b) }"
CURVE = "Curve (x) => (y) { t = Tanh(x) y = Neg(t) }"


def with_functions(graph, *functions, opset=18, own_opset=18, domain="lib", **weights):
    proto = model(graph, opset, **{"s": normal(3, 1), "b": normal(3, 1, seed=1), **weights})
    proto.ir_version = 10
    proto.opset_import.add(domain=domain, version=1)
    header = f'<domain: "{domain}", opset_import: ["": {own_opset}, "{domain}": 1]>'
    proto.functions.extend(onnx.parser.parse_function(f"{header} {each}") for each in functions)
    return proto


def calling(body, *functions, **options):
    return with_functions(f"(float[N, 3, 4] x) => (float[N, 3, 4] y) {{ {body} }}", *functions, **options)


def local_functions(proto):
    return {each.name: each for each in proto.functions if each.domain != "ai.opfuse"}


# The functions that are meant to stay are elementwise.
PATTERNS_ONLY = {"skip": ["elementwise"]}


def fuse(original, *feeds):
    """Optimise, and check what must hold of every result."""
    result = opfuse.optimize(original, **PATTERNS_ONLY)
    assert result.report.verification.detail.endswith("and so does each site alone")
    assert_same(original, result.model, *feeds)
    for source in original, result.model:
        assert opfuse.optimize(source, verify=False, **PATTERNS_ONLY).model == result.model
    for name, function in local_functions(result.model).items():
        assert canonical(function) == canonical(local_functions(original)[name])
    return result


def canonical(function):
    """An empty name or domain is the same as none."""
    return onnx.printer.to_text(function)


def test_each_call_is_judged_by_its_own_facts():
    original = calling("[good] h = lib.Affine(x, s, b) [bad] y = lib.Affine(h, s, c)", AFFINE, c=normal(4))
    result = fuse(original, X)
    assert operators(result.model) == {"Scale": 1, "Affine": 1}
    assert [each.node for each in result.report.fused] == ["good/y"]
    [miss] = result.report.declined
    assert (miss.node, miss.reason) == ("bad/y", "scale and bias span different axes")


def test_a_model_with_nothing_to_fuse_is_unchanged():
    outer = "Outer (x, spare) => (y, same, again) { y = lib.Curve(x) same = Identity(x) again = Abs(y) }"
    original = calling("[first] h, , k = lib.Outer(x, s) y = lib.Curve(k)", outer, CURVE)
    original.functions[0].opset_import.add(domain="other", version=1)
    assert opfuse.optimize(original, **PATTERNS_ONLY).model == io.serialize(io.load(original)).to_proto()


def test_a_chain_may_span_calls():
    original = calling("h = lib.Curve(x) y = lib.Curve(h)", CURVE)
    fused = opfuse.optimize(original).model
    assert operators(fused) == {"Elementwise": 1}
    assert_same(original, fused, X)


def test_only_the_calls_around_a_site_are_opened():
    outer = "Outer (x, s, b) => (y) { h = lib.Curve(x) k = lib.Affine(h, s, b) y = lib.Curve(k) }"
    fused = fuse(calling("h = lib.Outer(x, s, b) y = lib.Curve(h)", outer, AFFINE, CURVE), X).model
    assert [node.op_type for node in fused.graph.node] == ["Curve", "Scale", "Curve", "Curve"]
    assert list(local_functions(fused)) == ["Curve"]


def test_a_function_that_was_unused_stays_with_those_that_it_calls():
    spare = "Spare (x) => (y) { y = lib.Affine(x, x, x) }"
    fused = fuse(calling("y = lib.Affine(x, s, b)", AFFINE, spare), X).model
    assert operators(fused) == {"Scale": 1}
    assert list(local_functions(fused)) == ["Affine", "Spare"]


def test_attributes_and_their_defaults_reach_nested_calls():
    inner = """Inner <gain: floats = [1.0, 2.0, 3.0, 4.0]> (x, b) => (y) {
        s = Constant<value_floats: floats = @gain>() p = Mul(x, s) y = Add(p, b) }"""
    outer = "Outer <by> (x, b) => (y) { y = lib.Inner<gain: floats = @by>(x, b) }"
    body = "h = lib.Inner(x, b) y = lib.Outer<by = [5.0, -6.0, 7.0, 8.0]>(h, b)"
    assert operators(fuse(calling(body, inner, outer, b=normal(4)), X).model)["Scale"] == 2


def test_a_tensor_that_an_opened_and_a_kept_call_share_is_unchanged():
    function = """Fixed (x, b) => (y) {
        s = Constant<value = float[3, 1] table {1, 2, 3}>() p = Mul(x, s) y = Add(p, b) }"""
    fused = fuse(calling("h = lib.Fixed(x, b) y = lib.Fixed(h, c)", function, c=normal(4)), X).model
    assert operators(fused)["Fixed"] == 1
    assert local_functions(fused)["Fixed"].node[0].attribute[0].t.name == "table"


def test_absent_inputs_and_outputs():
    function = """Limited (x, s, b, low, high) => (inner, y) {
        inner = Clip(x, low, high) p = Mul(inner, s) y = Add(p, b) }"""
    original = calling('"", y = lib.Limited(x, s, b, "", top)', function, top=np.float32(0.5))
    assert operators(fuse(original, X).model) == {"Clip": 1, "Scale": 1}


def test_a_site_after_a_kept_call_with_an_absent_input_can_be_expanded():
    limit = "Limit (x, low, high) => (y) { y = Clip(x, low, high) }"
    outer = "Outer (x, low) => (y) { y = lib.Limit(x, low) }"
    original = calling("h = lib.Outer(x, low) p = Mul(h, s) y = Add(p, b)", limit, outer, low=np.float32(0))
    fused = fuse(original, X).model
    assert operators(fused) == {"Outer": 1, "Scale": 1}
    assert_same(original, opfuse.expand(fused).model, X)


def test_a_function_may_return_its_input():
    original = calling("h, k = lib.Affine(x, s, b) y = Max(h, k)", AFFINE.replace("=> (y)", "=> (y, x)"))
    fused = opfuse.optimize(original, verify=False).model
    assert operators(fused)["Scale"] == 1
    assert_close(run_stock(fused, X)[0], np.maximum(X["x"] * normal(3, 1) + normal(3, 1, seed=1), X["x"]))


def test_a_call_that_ignores_a_rewritten_argument_stays():
    first = "First (x, spare) => (y) { y = Tanh(x) }"
    original = calling("p = Mul(x, s) h = Add(p, b) k = lib.First(x, h) y = Max(h, k)", first)
    fused = fuse(original, X).model
    assert operators(fused) == {"Scale": 1, "First": 1, "Max": 1}
    assert next(node.input for node in fused.graph.node if node.op_type == "First") == ["x", "h"]


def test_overloads_are_told_apart():
    original = calling(
        "h = lib.Affine(x, s, b) y = lib.Affine(h, s, b)", AFFINE, AFFINE.replace("Add", "Max")
    )
    original.functions[1].overload = original.graph.node[1].overload = "max"
    fused = fuse(original, X).model
    assert operators(fused) == {"Scale": 1, "Affine": 1}
    assert local_functions(fused)["Affine"].overload == "max"


def test_calls_in_subgraphs_and_subgraphs_in_calls():
    choose = """Choose (c, x, s, b) => (y) { y = If(c) <
        then_branch = yes () => (float[N, 3, 4] u) { u = lib.Affine(x, s, b) },
        else_branch = no () => (float[N, 3, 4] v) <float[1] k = {2}> { w = lib.Curve(x) v = Div(w, k) }> }"""
    original = with_functions(
        """(bool c, float[M, 3, 4] x) => (float[M, 3, 4] y) {
            h = lib.Choose(c, x, s, b) y = lib.Choose(c, h, s, other) }""",
        *(choose, AFFINE, CURVE),
        other=normal(4),
    )
    fused = fuse(original, *({**X, "c": np.array(c)} for c in (True, False))).model
    opened, kept = fused.graph.node
    assert (opened.op_type, kept.op_type) == ("If", "Choose")
    branches = [[node.op_type for node in branch.g.node] for branch in opened.attribute]
    assert branches == [["Scale"], ["Curve", "Div"]]


def test_a_declaration_in_a_function_proves_nothing():
    function = "Odd (x, s, b) => (y) { h = lib.Unknown(x) p = Mul(h, s) y = Add(p, b) }"
    original = calling("y = lib.Odd(x, s, b)", function)
    original.functions[0].value_info.append(onnx.helper.make_tensor_value_info("h", 1, [2, 3, 4]))
    result = opfuse.optimize(original)
    assert (len(result.report.fused), len(result.report.declined)) == (0, 1)


def test_another_opset_is_harmless_where_the_operators_are_the_same():
    assert operators(fuse(calling("y = lib.Affine(x, s, b)", AFFINE, own_opset=14), X).model) == {"Scale": 1}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"own_opset": 13}, "its Mul of opset 13 may mean something else in the model's opset 18"),
        ({"domain": "com.microsoft"}, "a runtime may have its own kernel for it"),
    ],
)
def test_a_function_that_cannot_be_inlined_is_named(options, reason):
    original = calling(f"y = {options.get('domain', 'lib')}.Affine(x, s, b)", AFFINE, **options)
    result = opfuse.optimize(original)
    assert operators(result.model) == {"Affine": 1}
    [note] = result.report.notes
    assert f"'Affine': {reason}" in note


def test_a_call_is_not_closed_into_a_cycle():
    both = "Both (u, v) => (a, b) { a = Neg(u) b = Abs(v) }"
    original = calling("m = Mul(x, minus) a, k = lib.Both(x, m) y = Add(a, k)", both, minus=np.float32(-1))
    loaded = io.load(original)
    inlining = Inlining(loaded)
    infer(loaded)
    negated = next(node.outputs[0] for node in loaded.graph if node.op_type == "Neg")
    reuse = Rule("reuse", "", op.Mul(Var("x"), Var("c")), lambda match, b: {match.root.outputs[0]: negated})
    Driver(loaded).run([reuse])
    inlining.close(is_edited=True)
    result = io.serialize(loaded).to_proto()
    assert operators(result) == {"Neg": 1, "Identity": 1, "Abs": 1, "Add": 1}
    assert_same(original, result, X)


def test_verification_blames_the_site_inside_the_call():
    original = calling(
        "[a] h = lib.Affine(x, s, b) k = lib.Curve(h) [z] y = lib.Affine(k, s, b)", AFFINE, CURVE
    )
    fused = fuse(original, X).model
    assert opfuse.verify(original, fused).status == "passed"
    second = fused_nodes(fused)[1]
    second.input[2] = second.input[1]
    with pytest.raises(CheckFailedError, match="the site Add 'z/y'"):
        opfuse.verify(original, fused)


HEAD = "Head (h, w) => (z) { t = Transpose(w) z = MatMul(h, t) }"
LOSS = "Loss (z, t) => (loss) { loss = SoftmaxCrossEntropyLoss(z, t) }"
BATCH = {"h": normal(6, 8), "t": labels(80, 6)}


def head_and_loss():
    graph = """(float[6, 8] h, int64[6] t) => (float loss) {
        k = lib.Curve(h) z = lib.Head(k, w) loss = lib.Loss(z, t) }"""
    return with_functions(graph, CURVE, HEAD, LOSS, w=normal(80, 8))


def test_a_site_may_span_functions():
    fused = fuse(head_and_loss(), BATCH).model
    assert any(node.op_type == "FusedLinearOnlineMaxSum" for node in fused_nodes(fused))
    assert list(local_functions(fused)) == ["Curve"]


def test_generated_labels_span_their_range_through_a_call():
    original = head_and_loss()
    inputs = Pair(original, io.load(original), Tolerance()).original.graph.inputs
    assert Inputs(inputs).generate(Trial(2, spanning=True))["t"].max() > 1


def test_the_other_commands_take_the_result(tmp_path):
    import torch

    original = head_and_loss()
    fused = opfuse.optimize(original, verify=False).model
    assert_same(original, opfuse.expand(fused).model, BATCH)

    def loss(h, w):
        return torch.nn.functional.cross_entropy(-torch.tanh(h) @ w.T, torch.from_numpy(BATCH["t"]))

    _, *gradients = run_stock(opfuse.grad(fused, "loss", ["h", "w"]).model, BATCH)
    for got, want in zip(gradients, torch_gradients(loss, BATCH["h"], normal(80, 8)), strict=True):
        assert_close(got, want)

    opfuse.shard(original, tmp_path / "shards", 2)
    assert_close(
        opfuse.ShardedSession(tmp_path / "shards").run(None, BATCH)[0], run_stock(original, BATCH)[0]
    )
    opfuse.export_atc(fused, tmp_path / "atc", "Ascend910B1")
    [expanded] = (tmp_path / "atc").rglob("expanded.onnx")
    assert_close(run_stock(expanded, BATCH)[0], run_stock(original, BATCH)[0])


def test_a_function_of_another_opset_has_a_gradient_and_exports(tmp_path):
    original = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "lib" : 1]>
        main (float[3] x) => (float[3] y) { y = lib.Square(x) }
        <domain: "lib", opset_import: ["" : 17]> Square (a) => (r) { r = Mul(a, a) }""")
    feed = {"x": np.float32([1, 2, 3])}
    assert opfuse.InferenceSession(opfuse.grad(original, "y", ["x"]).model).run(None, feed)[1].tolist() == [
        2,
        4,
        6,
    ]
    opfuse.export_atc(original, tmp_path, "Ascend910B3")
    assert [node.op_type for node in onnx.load(tmp_path / "whole_model" / "expanded.onnx").graph.node] == [
        "Mul"
    ]
