"""What `opfuse atc` writes for elementwise chains. test_kernels_run.py compiles and runs it."""

import json
import os
import runpy
import subprocess

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.ascend.kernels import naming
from opfuse.core.graph.facts import facts_of
from opfuse.plugins import Attribute, Operand, Operator, Var, op, register, rule
from support import assert_close, model, normal, operators, run_stock

SNAKE = "a = Mul(x, g) s = Sin(a) p = Mul(s, s) q = Div(p, g) y = Add(x, q)"
# Stands in for msopgen: it records its arguments, and writes empty files where an older version would.
MSOPGEN = """#!/bin/sh
echo "$@" >> "$RECORD"
for project; do :; done
mkdir -p "$project/op_kernel" "$project/op_host"
for stem in $STEMS; do
  [ -f "$project/op_kernel/$stem.cpp" ] && continue
  : > "$project/op_kernel/$stem.cpp"; : > "$project/op_host/${stem}_tiling.h"; break
done
"""


def chain(nodes=SNAKE, x="float[B, 64, T]", g="float[64, 1]", y=None, **more):
    return model(f"({x} x, {g} g) => ({y or x} y) {{ {nodes} }}", **more)


def export(source, folder, soc="Ascend910B3", **options):
    return opfuse.export_atc(source, folder, soc, **options)


def listed(folder):
    return json.loads((folder / "kernels/operators.json").read_text())["operators"]


def whole(folder, name):
    return operators(onnx.load(folder / f"whole_model/{name}.onnx"))


def test_a_chain_is_one_operator_in_every_file(tmp_path):
    twice = f"{SNAKE} t = Softmax(y) b = Mul(t, g) c = Sin(b) d = Mul(c, c) e = Div(d, g) z = Add(t, e)"
    original = model(f"(float[B, 64, T] x, float[64, 1] g) => (float[B, 64, T] z) {{ {twice} }}")
    result = export(original, tmp_path)
    [kernel], [entry] = listed(tmp_path), result.entries
    name = kernel["type"]
    assert (entry["op"], entry["attr"], kernel["calls"]) == (name, [], [[["n0", 64, "n1"], [64, 1]]])
    assert not opfuse.check_atc(tmp_path / "ops.json", "Ascend910B3").findings
    assert whole(tmp_path, "fused") == {name: 2, "Softmax": 1}
    assert whole(tmp_path, "expanded") == whole(tmp_path, "built_in") == operators(original)
    assert result.manifest["whole_models"]["fused"]["verification"]["status"] == "passed"
    assert not any(node.attribute for node in onnx.load(tmp_path / "whole_model/fused.onnx").graph.node[::2])
    source = (tmp_path / result.manifest["nodes"][0]["kernel"]).read_text()
    assert "y0 = x0 + sine * sine / x1" in source
    for path in f"msopgen/{name}.json", f"mindspore/{name}.json", "README.md":
        assert name in (tmp_path / path).read_text() or kernel["stem"] in (tmp_path / path).read_text()
    assert f'"ai.onnx::17::{name}"' in next(tmp_path.glob("kernels/framework/onnx_plugin/*")).read_text()
    feed = {"x": normal(2, 64, 3), "g": normal(64, 1)}
    expect = runpy.run_path(tmp_path / f"msopst/expect_{name}.py")["expect"]
    assert_close(expect(x0={"value": feed["x"]}, x1={"value": feed["g"]})[0], run_stock(chain(), feed)[0])


def test_a_model_that_was_fused_for_a_cpu_exports_alike(tmp_path):
    fused = opfuse.optimize(chain()).model
    assert operators(fused) == {"Elementwise": 1}
    assert export(fused, tmp_path / "fused").entries == export(chain(), tmp_path / "plain").entries
    assert whole(tmp_path / "fused", "expanded") == operators(chain())


def test_float16_comes_before_the_grouping(tmp_path):
    nodes = "a = MatMul(x, g) t = Tanh(a) s = Mul(t, a) y = MatMul(s, g)"
    [entry] = export(chain(nodes, "float[32, 64]", "float[64, 64]"), tmp_path, precision="fp16").entries
    assert [each["type"] for each in entry["input_desc"] + entry["output_desc"]] == ["float16"] * 2


def test_gelu_is_a_kernel_in_a_model_of_opset_17(tmp_path):
    nodes = 'a = Gelu(x) b = Gelu<approximate = "tanh">(a) c = Mish(b) y = Sub(c, g)'
    fused = export(chain(nodes, opset=20), tmp_path).manifest["whole_models"]["fused"]
    assert (fused["opset"], fused["node_count"], fused["verification"]["status"]) == (17, 1, "passed")


def test_a_case_has_shapes_that_broadcast_and_finite_results(tmp_path):
    export(chain("a = Log(x) y = Sub(a, g)", "float[N, M]", "float[300]", "float[N, 300]"), tmp_path)
    [case] = json.loads(next(tmp_path.glob("msopst/*_case.json")).read_text())
    assert [each["shape"] for each in case["input_desc"]] == [[16, 300], [300]]
    assert np.fromfile(tmp_path / "msopst" / case["input_desc"][0]["value"], np.float32).min() > 0


@pytest.mark.parametrize(
    ("soc", "original", "reason"),
    [
        ("Ascend310B4", chain("s = Sin(x) y = Sub(s, g)"), "has no Sin"),
        ("Ascend310P3", chain("a = Cast<to=16>(x) b = Cast<to=1>(a) y = Sub(b, g)"), "has no bfloat16"),
        ("Ascend310P3", chain(x="float[N, 3]", g="float[3]"), "rows of 3 elements"),
        ("Ascend910B3", chain("a = Cast<to=1>(g) y = Sub(x, a)", g="int64[B, 64, T]"), "int64"),
        ("Ascend910B3", chain(x="float[2, 2, 2, 2, 2, 2, 2, 64, 8]"), "more than 8 axes"),
        ("Ascend950PR_9579", chain(), "generates no Elementwise kernels for Ascend950PR_9579"),
        ("Ascend910A", chain(), "generates no Elementwise kernels for Ascend910A"),
    ],
)
def test_what_a_chip_lacks_stays_standard_nodes(tmp_path, soc, original, reason):
    result = export(original, tmp_path, soc, whole_model=False)
    assert reason in " ".join(node["reason"] for node in result.manifest["nodes"])
    assert (result.entries, (tmp_path / "kernels").exists()) == ([], False)


def test_a_lost_rank_is_named_once(tmp_path):
    nodes = (
        "u = Reshape(x, s) p = Mul(u, g) q = Add(p, g) r = Sin(q) v = Exp(r) y = ReduceSum<keepdims = 0>(v)"
    )
    original = model(f"(float[N] x, int64[R] s) => (float y) {{ {nodes} }}", g=normal(64))
    notes = export(original, tmp_path, whole_model=False).notes
    assert sum("loses the rank" in note for note in notes) == 1


def test_no_name_of_the_model_reaches_the_kernels(tmp_path):
    original = chain()
    original.graph.input[0].name = original.graph.node[0].input[0] = original.graph.node[4].input[0] = (
        "*/ evil"
    )
    original.graph.node[4].name = "evil\n#error"
    export(original, tmp_path)
    files = [path for path in (tmp_path / "kernels").rglob("*") if path.is_file()]
    assert len(files) == 10
    assert not any("evil" in path.name + path.read_text() for path in files)


def test_file_names_follow_msopgens_rule():
    assert list(map(naming.stem, ("Conv2DCustom", "GRUCell", "FooBar"))) == [
        "conv2_d_custom",
        "gru_cell",
        "foo_bar",
    ]


def squared(name, folder, x="float[N]", attributes=(), **fields):
    fields = {"body": lambda b, x, **_: b.Mul(x, x), "compute": lambda x, **_: x * x, **fields}
    own = register(Operator(name, "x * x", (Operand("value"),), (Operand("result"),), attributes, **fields))
    register(
        rule("own", op.Mul(Var("x"), Var("x")))(lambda m, b: {m.root.outputs[0]: b.fused(own, m["x"])[0]})
    )
    return export(model(f"({x} x) => ({x} y) {{ y = Mul(x, x) }}"), folder)


def test_a_plugins_operator_keeps_a_safe_name(tmp_path):
    [entry] = squared("CusSquare", tmp_path).entries
    [kernel] = listed(tmp_path)
    assert (entry["op"], kernel["type"], kernel["inputs"]) == ("CusSquare", "CusSquare", ["value"])
    assert 'Input("value")' in (tmp_path / "kernels/op_host/cus_square.cpp").read_text()
    assert whole(tmp_path, "fused") == {"CusSquare": 1}


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("Square", {}, "Huawei has an operator of that name"),
        ("my_square", {}, "a type must be"),
        ("Double", {}, "called double, which C++ has taken"),
        (
            "Swish",
            {"attributes": (Attribute("k", 1.25),), "body": lambda b, x, k: b.Mul(b.Mul(x, k), b.Div(x, k))},
            "Huawei has an operator of that name",
        ),
    ],
)
def test_any_other_gets_a_generated_type(tmp_path, name, fields, reason):
    result = squared(name, tmp_path, **fields)
    [entry], [kernel] = result.entries, listed(tmp_path)
    assert (entry["op"], entry["attr"]) == (kernel["type"], [])
    assert whole(tmp_path, "fused") == {kernel["type"]: 1}
    assert kernel["type"].startswith("Opfuse")
    assert ("1.25" in kernel["expression"]) == bool(fields)
    assert any(f"{name} is {kernel['type']} on the chip" in note and reason in note for note in result.notes)
    assert (tmp_path / f"msopgen/{name}.json").exists()


def gates(folder, name):
    """Two calls that differ in dtype, in attributes and in an optional input."""

    def body(b, x, bias, w, k, **_):
        product = b.Mul(b.Mul(x, k), w)
        return product if bias is None else b.Add(product, bias)

    def compute(x, bias, w, k, **_):
        return (x.astype(float) * k * w + (0 if bias is None else bias)).astype(x.dtype)

    inputs = Operand("x"), Operand("bias", optional=True), Operand("w")
    defaults = {"k": 0.1, "n": 3, "on": True, "mode": 'é"\\', "axes": (), "ends": (-0.5, 2.0)}
    attributes = tuple(Attribute(*each) for each in defaults.items())
    register(Operator(name, "k x w + bias", inputs, (Operand("y"),), attributes, compute=compute, body=body))
    nodes = f'y = ai.opfuse.{name}(x, "", x) z = ai.opfuse.{name}<k = 2.5, axes = [1, 2]>(h, h, h)'
    result = export(model(f"(float[8] x, float16[8] h) => (float[8] y, float16[8] z) {{ {nodes} }}"), folder)
    return result, onnx.load(folder / "whole_model/fused.onnx").graph.node


def test_a_plugin_keeps_its_name_and_attributes_however_its_calls_differ(tmp_path):
    result, nodes = gates(tmp_path, "Gate")
    assert [(each["name"], each["attr"][0]["value"]) for each in result.entries] == [
        ("0_Gate", pytest.approx(0.1)),
        ("1_Gate", 2.5),
    ]
    assert [each["type"] for each in result.entries[0]["input_desc"]] == ["float", "UNDEFINED", "float"]
    assert [(node.op_type, node.input) for node in nodes] == [("Gate", ["x", "", "x"]), ("Gate", ["h"] * 3)]
    assert onnx.helper.get_node_attr_value(nodes[1], "k") == 2.5
    assert json.loads((tmp_path / "msopst/Gate_case.json").read_text())[0]["attr"][0]["value"] == 2.5
    assert 'SetAttr("k"' in (tmp_path / "kernels/framework/onnx_plugin/gate_plugin.cc").read_text()
    # The twin runs both variants, and then finds that the second is refused for another value.
    listing = json.loads((path := tmp_path / "kernels/operators.json").read_text())
    listing["operators"].append(json.loads(json.dumps(listing["operators"][1]).replace("[1, 2]", "[1, 3]")))
    path.write_text(json.dumps(listing))
    with pytest.raises(opfuse.CheckFailedError) as caught:
        opfuse.twin(tmp_path)
    [checked] = caught.value.report.operators
    assert [(fault.rule, "variant 3" in str(fault)) for fault in checked.faults] == [("inference", True)]


def test_each_call_of_a_renamed_plugin_gets_a_type_without_the_absent_input(tmp_path):
    result, nodes = gates(tmp_path, "Axpy")
    first, second = (each["op"] for each in result.entries)
    assert first != second
    assert [(node.op_type, node.input) for node in nodes] == [(first, ["x", "x"]), (second, ["h"] * 3)]
    assert not any(node.attribute for node in nodes)


@pytest.mark.parametrize(
    ("body", "reason"),
    [(None, "it has no body"), (lambda b, x: b.Mul(b.Transpose(x), x), "its body is not elementwise")],
)
def test_a_note_says_why_a_plugin_gets_no_kernel(tmp_path, body, reason):
    result = squared("CusSquare", tmp_path, body=body)
    assert f"No kernel is generated for CusSquare: {reason}." in result.notes
    assert ([each["op"] for each in result.entries], (tmp_path / "kernels").exists()) == (
        ["CusSquare"],
        False,
    )


@pytest.mark.parametrize(
    ("reason", "second"),
    [("a call leaves out an output", 'z, ""'), ("its body differs between ranks", "z, w")],
)
def test_calls_that_no_variant_can_serve_keep_their_entries(tmp_path, reason, second):
    def body(b, x):
        return [b.Neg(x), b.Abs(x) if facts_of(x).rank == 1 or "ranks" not in reason else b.Max(x, b.Neg(x))]

    outputs = Operand("y"), Operand("size", optional=True)
    functions = {"infer": lambda x: [x.shape] * 2, "compute": lambda x: (-x, abs(x)), "body": body}
    register(Operator("Both", "-x, |x|", (Operand("x"),), outputs, **functions))
    nodes = f"y, v = ai.opfuse.Both(x) {second} = ai.opfuse.Both(m)"
    result = export(
        model(f"(float[8] x, float[2, 8] m) => (float[8] y, float[2, 8] z) {{ {nodes} }}"), tmp_path
    )
    assert f"No kernel is generated for Both: {reason}." in result.notes
    assert [each["name"] for each in result.entries] == ["0_Both", "1_Both"]


def test_an_edit_outlives_every_later_export(tmp_path):
    source = tmp_path / export(chain(), tmp_path, whole_model=False).manifest["kernels"][0]["source"]
    source.write_text(tuned := source.read_text() + "// tuned\n")
    for soc in "Ascend910B3", "Ascend910B1":
        assert "are kept" in " ".join(export(chain(), tmp_path, soc, whole_model=False).notes)
        assert source.read_text() == tuned
    assert "generated anew" in " ".join(export(chain(), tmp_path, "Ascend310P3", whole_model=False).notes)
    source.write_text("// tuned again\n")
    notes = export(chain("y = Softmax(x)"), tmp_path, whole_model=False).notes
    assert f"is now kernels/edited/2/op_kernel/{source.name}" in " ".join(notes)
    export(chain("y = Softmax(x)"), tmp_path, whole_model=False)
    left = sorted(path for path in (tmp_path / "kernels").rglob("*") if path.is_file())
    assert [path.read_text() for path in left] == [tuned, "// tuned again\n"]


def test_the_script_fills_a_project(tmp_path):
    export(
        chain(f"{SNAKE.replace('y =', 'u =')} v = Softmax(u) w = Exp(v) y = Sub(w, g)"),
        folder := tmp_path / "a b",
    )
    (tmp_path / "msopgen").write_text(MSOPGEN)
    (tmp_path / "msopgen").chmod(0o755)
    stems = [each["stem"] for each in listed(folder)]
    settings = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "RECORD": "calls",
        "STEMS": " ".join(stems),
    }
    for _ in range(2):
        subprocess.run(
            [folder / "kernels/make_project.sh", "my project"], cwd=tmp_path, env=settings, check=True
        )
    calls = (tmp_path / "calls").read_text().splitlines()
    assert [f"-c ai_core-ascend910b1 -lan cpp -m {mode} " in call for mode, call in enumerate(calls)] == [
        True
    ] * 2
    copies, originals = (
        {path.relative_to(top): path.read_text() for path in top.glob("*/**/*") if path.is_file()}
        for top in (tmp_path / "my project", folder / "kernels")
    )
    assert copies == originals
