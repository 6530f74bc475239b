import numpy as np
import onnx
import pytest

import opfuse
from support import BF16, assert_close, attributes, declined, fuse, fused_nodes, model, normal, operators

X = {"x": normal(2, 3, 4, 5)}


def affine(body="p = Mul(x, s) y = Add(p, b)", scale=(3, 1, 1), bias=None, x="N, 3, 4, 5", opset=18, **more):
    weights = {"s": normal(*scale, seed=1), "b": normal(*(scale if bias is None else bias), seed=2), **more}
    return model(f"(float[{x}] x) => (float[?, ?, ?, ?] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize("product", ["Mul(x, s)", "Mul(s, x)"])
@pytest.mark.parametrize("total", ["Add(p, b)", "Add(b, p)", "Sub(p, b)", "Sub(b, p)"])
def test_every_operand_order_is_exact(product, total):
    result = fuse(affine(f"p = {product} y = {total}"), X, tolerance=0)
    assert operators(result.model) == {"Scale": 1}
    assert len(result.model.graph.initializer) == 2


@pytest.mark.parametrize(
    ("scale", "bias", "axis", "num_axes"),
    [
        ((5,), (1, 1, 5), 3, 1),
        ((1, 3, 1, 1), (3, 1, 1), 1, 1),
        ((3, 4, 1), None, 1, 2),
        ((3, 4, 5), None, 1, 3),
    ],
)
def test_window(scale, bias, axis, num_axes):
    [node] = fused_nodes(fuse(affine(scale=scale, bias=bias), X).model)
    assert attributes(node) == {"axis": axis, "num_axes": num_axes, "scale_from_blob": 1}


@pytest.mark.parametrize("opset", [7, 9, 11, 12, 13, 17, 18, 21, 24])
def test_the_opset_is_kept(opset):
    original = affine(opset=opset)
    fused = fuse(original, X).model
    assert {entry.domain: entry.version for entry in fused.opset_import} == {"": opset, "ai.opfuse": 1}
    assert fused.ir_version == max(8, original.ir_version)


@pytest.mark.parametrize("total", ["Add(p, b)", "Sub(b, p)", "Sub(p, b)"])
def test_film_with_run_time_operands(total):
    original = model(
        f"""(float[N, 3, H, W] x, float[N, 3, 1, 1] s, float[N, 3] shift) => (float[N, 3, H, W] y) {{
            b = Unsqueeze(shift, axes) p = Mul(s, x) y = {total} }}""",
        axes=[2, 3],
    )
    feeds = [{"x": normal(n, 3, 4, 5), "s": normal(n, 3, 1, 1), "shift": normal(n, 3)} for n in (2, 1, 0)]
    fused = fuse(original, *feeds).model
    assert attributes(fused_nodes(fused)[0])["num_axes"] == 2
    assert "Unsqueeze" not in operators(fused)


def test_operands_derived_from_constants():
    body = "v = Abs(s) r = Sqrt(v) m = Mul(r, b) o = Sub(s, m) p = Mul(x, r) y = Add(p, o)"
    assert operators(fuse(affine(body), X).model)["Scale"] == 1


def test_looks_through_nodes_that_change_nothing():
    body = "p = Mul(x, s) q = Mul(p, one) r = Cast<to = 1>(q) t = Identity(r) y = Add(t, b)"
    assert operators(fuse(affine(body, one=np.float32([1])), X).model) == {"Scale": 1}


def test_a_shape_reader_of_the_product_does_not_keep_it():
    body = "p = Mul(x, s) size = Shape(p) a = Add(p, b) y = Reshape(a, size)"
    assert "Mul" not in operators(fuse(affine(body), X).model)


def test_sites_of_different_kinds_get_their_own_functions():
    body = "p = Mul(x, s) a = Add(p, b) q = Mul(a, w) c = Add(q, w) r = Mul(c, s) y = Add(r, b)"
    fused = fuse(affine(body, w=normal(5)), X).model
    assert (operators(fused), fused.ir_version) == ({"Scale": 3}, 10)
    assert [function.overload for function in fused.functions] == ["", "v2", "guard"]


def test_float16():
    half = {"s": normal(3, dtype=np.float16), "b": normal(3, dtype=np.float16, seed=1)}
    original = model("(float16[N, 3] x) => (float16[N, 3] y) { p = Mul(x, s) y = Add(p, b) }", **half)
    assert fuse(original, {"x": normal(2, 3, dtype=np.float16)}, tolerance=2e-3).report.fused


def test_bfloat16_which_stock_onnx_runtime_cannot_multiply():
    x, s, b = normal(2, 3, dtype=BF16), normal(3, dtype=BF16), normal(3, dtype=BF16, seed=1)
    original = model("(bfloat16[N, 3] x) => (bfloat16[N, 3] y) { p = Mul(x, s) y = Sub(p, b) }", s=s, b=b)
    [y] = opfuse.InferenceSession(opfuse.optimize(original).model).run(None, {"x": x})
    assert_close(y, (x.astype(float) * s.astype(float) - b.astype(float)).astype(BF16), 0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scale": ()}, "scale is a scalar"),
        ({"bias": (1,)}, "bias is a scalar"),
        ({"scale": (3, 1, 5)}, "skips axis 2"),
        ({"bias": (5,)}, "different axes"),
        ({"x": "N, 1, 4, 5"}, "widens x"),
        ({"x": "N, C, 4, 5"}, "size C on axis 1"),
        ({"x": "N, 5", "scale": (1, 1, 1, 5)}, "raises the result's rank"),
        ({"body": "p = Mul(x, s) y = Add(p, x)"}, "residual"),
        ({"body": "p = Mul(x, x) y = Add(p, b)"}, "nothing is broadcast"),
        ({"body": "p = Mul(x, s) a = Add(p, b) y = Max(a, p)"}, "also read by Max"),
        ({"body": "h = vendor.Thing(x) p = Mul(h, s) y = Add(p, b)"}, "dtype of x is unknown"),
    ],
)
def test_declines_with_a_reason(options, reason):
    assert reason in declined(affine(**options))


@pytest.mark.parametrize(
    ("name", "dtype", "reason"), [("int64", np.int64, "integer"), ("double", float, "float64")]
)
def test_other_dtypes_are_left(name, dtype, reason):
    graph = f"({name}[N, 2] x) => ({name}[N, 2] y) {{ p = Mul(x, s) y = Add(p, s) }}"
    assert reason in declined(model(graph, s=np.array([2, 3], dtype)))


@pytest.mark.parametrize("name", ["", "?", "None"])
def test_placeholder_dimension_names_prove_nothing(name):
    original = model("(float[2, C] x, float[C] s) => (float[2, C] y) { p = Mul(x, s) y = Add(p, s) }")
    assert opfuse.optimize(original).report.fused
    for value in original.graph.input:
        value.type.tensor_type.shape.dim[-1].dim_param = name
    assert "could be broadcast" in declined(original)


def test_a_lone_mul_is_fused_only_on_request():
    original = affine("y = Mul(s, x)")
    declined(original)
    [node] = fused_nodes(fuse(original, X, passes=["default", "scale-no-bias"]).model)
    assert len(node.input) == 2


def test_passes_can_be_skipped_and_must_exist():
    declined(affine(), skip=["scale"])
    with pytest.raises(opfuse.OpfuseError, match="did you mean scale"):
        opfuse.optimize(affine(), passes=["scal"])


def test_overridable_operands_stay_overridable():
    original = affine()
    original.graph.input.append(onnx.helper.make_tensor_value_info("s", 1, [3, 1, 1]))
    assert fuse(original, X, {**X, "s": normal(3, 1, 1, seed=9)}).report.fused
