import numpy as np
import onnx
import pytest

import opfuse
from opfuse.models import tiny_lm
from support import affine_model, assert_same, fuse, model, normal, operators

WEIGHTS = {"s": normal(3), "b": normal(3, seed=1)}
X = normal(2, 3)


def test_inside_if_branches():
    original = model(
        """(float[2, 3] x, bool c) => (float[2, 3] y) { y = If(c) <
            then_branch = a() => (float[2, 3] r) { p = Mul(x, s) r = Add(p, b) },
            else_branch = e() => (float[2, 3] r) { p = Mul(x, b) r = Sub(p, s) }> }""",
        **WEIGHTS,
    )
    fused = fuse(original, {"x": X, "c": np.array(True)}, {"x": X, "c": np.array(False)}).model
    assert operators(fused) == {"If": 1, "Scale": 2}


def test_inside_a_loop_whose_input_hides_an_outer_name():
    original = model(
        """(float[2, 3] x) => (float[2, 3] y) { row = Unsqueeze(s, first)
            y = Loop(count, , x) <body = step(int64 i, bool go, float[2, 3] s) => (bool on, float[2, 3] next) {
                on = Identity(go) p = Mul(s, row) next = Add(p, b) }> }""",
        count=3,
        first=[0],
        **WEIGHTS,
    )
    assert operators(fuse(original, {"x": X}).model) == {"Loop": 1, "Identity": 1, "Scale": 1}


def test_inside_a_scan():
    original = model(
        """(float[T, 2, 3] x) => (float[T, 2, 3] y) { y = Scan(x) <num_scan_inputs = 1,
            body = step(float[] row) => (float[] out) { p = Mul(row, s) out = Add(p, b) }> }""",
        **WEIGHTS,
    )
    assert operators(fuse(original, {"x": normal(4, 2, 3)}).model)["Scale"] == 1


def test_a_reader_inside_a_subgraph_counts():
    original = model(
        """(float[2, 3] x, bool c) => (float[2, 3] y, float[2, 3] z) { p = Mul(x, s) y = Add(p, b)
            z = If(c) <then_branch = a() => (float[2, 3] r) { r = Neg(p) },
                       else_branch = e() => (float[2, 3] r) { r = Abs(y) }> }""",
        **WEIGHTS,
    )
    assert not fuse(original, {"x": X, "c": np.array(True)}, passes=["scale"]).report.fused


def test_only_what_the_rewrite_made_dead_is_removed():
    original = model(
        "(float[2, 3] x) => (float[2, 3] y) { idle = Neg(x) r = Unsqueeze(s, first) p = Mul(x, r) y = Add(p, b) }",
        first=[0],
        spare=normal(2),
        **WEIGHTS,
    )
    fused = fuse(original, {"x": X}).model
    assert operators(fused) == {"Neg": 1, "Scale": 1}
    assert {tensor.name for tensor in fused.graph.initializer} == {"s", "b", "spare"}


def test_nodes_stored_in_any_order():
    original = affine_model()
    original.graph.node.reverse()
    assert fuse(original, {"x": normal(2, 3, 4)}).report.fused


def test_a_cycle_is_named():
    with pytest.raises(opfuse.OpfuseError, match=r"cycle.*Neg 'a' -> Abs 'y'"):
        opfuse.optimize(model("(float[2] x) => (float[2] y) { a = Neg(y) y = Abs(a) }"))


def test_new_names_collide_with_none():
    original = affine_model(**{"s/window": normal(1), "y/Scale": normal(1)})
    assert fuse(original, {"x": normal(2, 3, 4)}).report.fused


def test_the_source_is_not_changed():
    original = affine_model()
    before = original.SerializeToString()
    opfuse.optimize(original)
    assert original.SerializeToString() == before


def test_optimising_twice_changes_nothing_and_expand_undoes_it():
    original = tiny_lm.build()
    once = opfuse.optimize(original).model
    assert opfuse.optimize(once).model.SerializeToString() == once.SerializeToString()
    expanded = opfuse.expand(once).model
    assert not expanded.functions
    assert [entry.domain for entry in expanded.opset_import] == [""]
    assert_same(original, expanded, tiny_lm.sample_inputs(2, 3))


@pytest.mark.parametrize(
    ("opset", "note"), [(6, "other rules"), (onnx.defs.onnx_opset_version() + 1, "newer")]
)
def test_opsets_whose_meaning_we_do_not_know_are_left(opset, note):
    original = affine_model()
    original.opset_import[0].version = opset
    report = opfuse.optimize(original).report
    assert not report.fused
    assert note in str(report)
