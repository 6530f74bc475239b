"""What ATC's parser and flags would misread is not in the exported models."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import opfuse
from opfuse.core.io import protos
from support import TYPE_NAMES, affine_model, labels, model, normal, operators, run_stock


def exported(source, folder, soc="Ascend910B3", name="expanded", **dims):
    opfuse.export_atc(source, folder, soc, dims)
    return onnx.load(folder / "whole_model" / f"{name}.onnx")


def truncating(proto):
    """The model as ATC reads it."""
    for node in protos.nodes(proto):
        if node.op_type == "Mod":
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("fmod", 1))
    return proto


def head(dtype=np.float16, logits="Gemm<transB = 1>(hidden, w)"):
    return model(
        f"""({TYPE_NAMES[dtype]}[4, 8] hidden, int64[4] labels) => (float[4] loss) {{
            product = {logits}
            logits = Cast<to = 1>(product)
            loss = SoftmaxCrossEntropyLoss<reduction = "none">(logits, labels)
        }}""",
        w=normal(5, 8, dtype=dtype),
        bias=normal(5, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_mod_keeps_the_divisors_sign_in_graphs_branches_and_functions(tmp_path, dtype):
    original = model(
        f"""({dtype}[8] a, {dtype}[8] b, bool go) => ({dtype}[8] plain, {dtype}[8] inner, {dtype}[8] called) {{
            plain = Mod(a, b)
            inner = If(go) <
                then_branch = yes () => ({dtype}[8] r) {{ r = Mod(a, b) }},
                else_branch = no () => ({dtype}[8] s) {{ s = Mod<fmod = 1>(a, b) }}
            >
            called = lib.Wrap(a, b)
        }}"""
    )
    text = '<domain: "lib", opset_import: ["" : 18]> Wrap (p, q) => (m) { m = Mod(p, q) }'
    original.functions.append(onnx.parser.parse_function(text))
    a, b = np.array([[7, -7, 7, -7, 6, -6, 0, 126], [3, 3, -3, -3, -3, 3, -5, 127]], dtype)
    result = exported(original, tmp_path)
    assert (operators(result)["Mod"], operators(result)["Xor"]) == (3, 2)  # two equal ones are merged
    onnx.checker.check_model(result, full_check=True)
    for read in (lambda proto: proto), truncating:
        for got in run_stock(read(result), {"a": a, "b": b, "go": np.array(True)}):
            np.testing.assert_array_equal(got, a % b, strict=True)


def test_labels_that_count_from_the_end_survive_atcs_mod(tmp_path):
    feed = {"hidden": normal(4, 8, dtype=np.float16), "labels": np.array([-5, -1, 4, 0])}
    [got] = run_stock(truncating(exported(head(), tmp_path)), feed)
    np.testing.assert_allclose(got, run_stock(head(), feed)[0], atol=0.01)


def product_types(proto):
    graph = onnx.shape_inference.infer_shapes(proto, strict_mode=True).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    return [types[node.output[0]] for node in graph.node if node.op_type in ("Gemm", "MatMul")]


@pytest.mark.parametrize("soc", ["Ascend910B3", "Ascend310P3"])
@pytest.mark.parametrize("logits", ["Gemm<transB = 1>(hidden, w)", "Gemm<transB = 1>(hidden, w, bias)"])
def test_a_fused_float16_head_multiplies_in_float16(tmp_path, soc, logits):
    original = head(logits=logits)
    fused = opfuse.optimize(original, verify=False).model
    assert operators(fused)["FusedLinearOnlineMaxSum"] == 1
    result = exported(fused, tmp_path, soc)
    assert product_types(result) == [TensorProto.FLOAT16]
    feed = {"hidden": normal(4, 8, dtype=np.float16), "labels": labels(5, 4)}
    np.testing.assert_allclose(run_stock(result, feed)[0], run_stock(original, feed)[0], atol=0.01)


def test_a_product_that_the_model_widens_stays_wide(tmp_path):
    original = head(
        logits="Cast<to = 1>(hidden) wide = Cast<to = 1>(w) both = Gemm<transB = 1>(product, wide)"
    )
    original.graph.node[3].input[0] = "both"
    assert product_types(exported(original, tmp_path)) == [TensorProto.FLOAT]


def sparse(indices, name="stored"):
    values = numpy_helper.from_array(np.float32([5, 7]), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])


@pytest.mark.parametrize(
    ("form", "value", "expected"),
    [
        ("value_int", -3, np.int64(-3)),
        ("value_ints", [4], np.int64([4])),
        ("value_float", 0.5, np.float32(0.5)),
        ("value_floats", [0.0, 1.5], np.float32([0, 1.5])),
        ("value_string", "é", np.array("é", object)),
        ("value_strings", ["a", ""], np.array(["a", ""], object)),
        ("sparse_value", sparse([1, 2]), np.float32([[0, 5], [7, 0]])),
        ("sparse_value", sparse([[0, 0], [1, 0]]), np.float32([[5, 0], [7, 0]])),
    ],
)
def test_every_constant_is_a_tensor_in_branches_too(tmp_path, form, value, expected):
    def info(name):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(expected.dtype), expected.shape
        )

    def constant(name):
        return helper.make_node("Constant", [], [name], **{form: value})

    branches = {
        key: helper.make_graph([constant(key)], key, [], [info(key)])
        for key in ("then_branch", "else_branch")
    }
    original = affine_model()
    original.graph.input.append(helper.make_tensor_value_info("go", TensorProto.BOOL, []))
    original.graph.node.extend([constant("outer"), helper.make_node("If", ["go"], ["inner"], **branches)])
    original.graph.output.extend([info("outer"), info("inner")])
    for name in "expanded", "fused":
        nodes = protos.nodes(exported(original, tmp_path, name=name))
        found = [each for node in nodes if node.op_type == "Constant" for each in node.attribute]
        assert [each.name for each in found] == ["value"] * 3
        for each in found:
            np.testing.assert_array_equal(numpy_helper.to_array(each.t), expected, strict=True)


def test_a_sparse_initializer_becomes_dense(tmp_path):
    original = model("(float[2, 2] x) => (float[2, 2] y) { y = Add(x, stored) }")
    original.graph.sparse_initializer.append(sparse([0, 3]))
    result = exported(original, tmp_path)
    assert not result.graph.sparse_initializer
    assert run_stock(result, {"x": np.ones((2, 2), np.float32)})[0].tolist() == [[6, 1], [1, 8]]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a;b", "a_b"),
        ("a~b", "a_b"),
        ("in-1", "in_1"),
        (" a ", "_a_"),
        ("a\nexit 9", "a_exit 9"),
        ("a:0,b-c",) * 2,
    ],
)
def test_inputs_get_names_that_the_shape_flag_can_hold(tmp_path, old, new):
    original = model("(float[N] x, float[N] other) => (float[N] y) { y = Sub(x, other) }")
    original.graph.input[0].name = original.graph.node[0].input[0] = old
    result = exported(original, tmp_path, N=2)
    assert run_stock(result, {new: np.float32([3, 4]), "other": np.float32([1, 1])})[0].tolist() == [2, 3]
    script = (tmp_path / "whole_model" / "compile.sh").read_text()
    assert f"--input_shape={new}:2;other:2'" in script
    assert (f"{old!r} is called {new!r}" in script) == (old != new)


def test_a_new_name_takes_no_other_inputs(tmp_path):
    original = model("(float[N] x, float[N] a_b) => (float[N] y) { y = Sub(x, a_b) }")
    original.graph.input[0].name = original.graph.node[0].input[0] = "a;b"
    assert [each.name for each in exported(original, tmp_path).graph.input] == ["a_b_1", "a_b"]
