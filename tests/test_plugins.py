import json
import os
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.core.graph.facts import FLOAT16, FLOAT32
from opfuse.core.operators.operator import OPERATORS
from opfuse.plugins import Attribute, Operand, Operator, Var, op, register, rule
from opfuse.testing import check_op
from support import BACKENDS, assert_close, declined, model, normal, operators, python, run_stock

TUTORIAL = Path(__file__).parents[1] / "docs/examples/cus_square.py"
SQUARE = model("(float[N] x) => (float[N] y) { y = Mul(x, x) }")
X = {"x": np.float32([1, 4, 9])}


def own(**fields):
    return Operator(
        **{
            "name": "Own",
            "summary": "",
            "inputs": (Operand("x"),),
            "outputs": (Operand("y"),),
            "compute": lambda x: x * x,
            **fields,
        }
    )


def fused_into(operator, original=SQUARE, verify=False, **attributes):
    register(operator)
    register(
        rule("own", op.Mul(Var("x"), Var("x")))(
            lambda match, b: {match.root.outputs[0]: b.fused(operator, match["x"], **attributes)[0]}
        )
    )
    return opfuse.optimize(original, verify=verify).model


def test_the_tutorial_from_the_command_line(cli):
    onnx.save(SQUARE, "m.onnx")
    np.savez("in.npz", **X)
    done = cli("optimize", "m.onnx", "-o", "f.onnx", "--plugin", TUTORIAL, "--report", "r.html")
    assert "CusSquare (cus-square)" in done.out
    assert "Verified" in done.out
    assert "CusSquare" in Path("r.html").read_text()
    assert cli("--plugin", TUTORIAL, "grad", "f.onnx", "-o", "g.onnx", "--of", "y", "--wrt", "x").status == 0
    assert operators(onnx.load("g.onnx"))["CusSquareGrad"] == 1
    run = "-m", "opfuse", "run", "g.onnx", "--inputs", "in.npz", "-o", "out.npz"
    assert "load its file with --plugin" in python(*run).stderr
    assert python(*run, "--plugin", TUTORIAL).returncode == 0
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {
        "y": [1, 16, 81],
        "x_grad": [2, 8, 18],
    }
    assert cli("verify", "m.onnx", "f.onnx").status == 0
    assert cli("bench", "m.onnx", "f.onnx", "--seconds", 0).status == 0
    assert "has no body" in cli("expand", "f.onnx", "-o", "e.onnx").err
    assert "cus-square" in cli("info").out


def test_the_tutorial_passes_check_op_and_declines_other_dtypes():
    tutorial = opfuse.load_plugin(TUTORIAL)
    assert opfuse.load_plugin(TUTORIAL) is tutorial
    check_op(tutorial.CusSquare)
    check_op("CusSquareGrad")
    assert "CusSquare: x must be float32" in declined(model("(int64[N] x) => (int64[N] y) { y = Mul(x, x) }"))


def test_the_tutorial_exports(tmp_path):
    opfuse.load_plugin(TUTORIAL)
    export = opfuse.export_atc(
        opfuse.grad(opfuse.optimize(SQUARE).model, "y", "x").model, tmp_path, "Ascend910B3", {"N": 3}
    )
    assert [entry["op"] for entry in export.entries] == ["CusSquare", "CusSquareGrad"]
    assert not opfuse.check_atc(tmp_path / "ops.json").errors
    info = json.loads((tmp_path / "mindspore/CusSquare.json").read_text())
    assert (info["op_name"], info["fusion_type"], info["imply_type"]) == ("CusSquare", "ELEMWISE", "AKG")
    assert [["float16", "DefaultFormat"]] * 2 in info["dtype_format"]
    assert {each.name for each in (tmp_path / "whole_model").glob("*.onnx")} == {"fused.onnx"}
    code = "import runpy, sys, numpy as n; print(*runpy.run_path(sys.argv[1])['expect'](x={'value': n.r_[1, 4, 9]}))"
    for name, printed in ("CusSquare", "[ 1 16 81]"), ("CusSquareGrad", "[ 2  8 18]"):
        assert python("-c", code, tmp_path / f"msopst/expect_{name}.py").stdout.strip() == printed


def test_attributes_and_formats_of_every_kind(tmp_path):
    operator = own(
        attributes=(
            Attribute("mode", 'a"b'),
            Attribute("axes", ()),
            Attribute("gains", (1.0,)),
            Attribute("on", False),
        ),
        compute=lambda x, mode, axes, gains, on: x * x * (mode == "fast" and on) * gains[axes[0]],
        types={"T": (FLOAT32, FLOAT16)},
        formats=("ND", ("NCHW", "NHWC")),
    )
    fused = fused_into(operator, verify=True, mode="fast", axes=[1], gains=[5, 1], on=True)
    [entry] = opfuse.export_atc(fused, tmp_path, "Ascend310P3").entries
    assert [each["type"] for each in entry["attr"]] == ["string", "list_int", "list_float", "bool"]
    assert not opfuse.check_atc(tmp_path / "ops.json").errors
    [output] = json.loads((tmp_path / "msopgen/Own.json").read_text())[0]["output_desc"]
    assert (output["format"], output["type"]) == (["ND", "ND", "NHWC", "NHWC"], ["float", "float16"] * 2)
    assert r'"a\042b"' in (tmp_path / "whole_model/own_plugin.cc").read_text()
    assert runpy.run_path(tmp_path / "msopst/expect_Own.py")["compute"] is operator.compute


def test_with_a_body_it_runs_anywhere_and_is_differentiated():
    fused = fused_into(own(body=lambda b, x: b.Mul(x, x)), verify=True)
    with_gradient = opfuse.grad(fused, "y", "x").model
    assert run_stock(with_gradient, X)[1].tolist() == [2, 8, 18]
    for backend in BACKENDS:
        assert opfuse.InferenceSession(fused, backend=backend).run(None, X)[0].tolist() == [1, 16, 81]
    del OPERATORS["Own"]
    assert opfuse.InferenceSession(fused).run(None, X)[0].tolist() == [1, 16, 81]


def test_beside_a_native_kernel():
    original = model(
        "(float[N, 3] x) => (float[N, 3] y) { q = Mul(x, x) p = Mul(q, s) y = Add(p, s) }", s=normal(3)
    )
    fused, feed = fused_into(own(), original), {"x": normal(2, 3)}
    assert operators(fused) == {"Own": 1, "Scale": 1}
    assert_close(
        opfuse.InferenceSession(fused.SerializeToString()).run(None, feed)[0], run_stock(original, feed)[0]
    )
    with pytest.raises(opfuse.OpfuseError, match=r"Own .* has no body"):
        opfuse.InferenceSession(fused, backend="portable")
    with pytest.raises(opfuse.OpfuseError, match=r"Own .*neither a bprop nor a body"):
        opfuse.grad(fused, "y", "x")


@pytest.mark.parametrize("body", [None, lambda b, x: b.Mul(x, x)])
def test_verification_catches_a_wrong_numpy_function(body):
    with pytest.raises(opfuse.CheckFailedError, match="is off by"):
        fused_into(own(compute=lambda x: x + x, body=body), verify=True)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda x: x[1:], r"Own: its compute gave float32\[2\] for y, which must be float32\[3\]"),
        (lambda x: x.astype(float), "Own: its compute gave float64"),
        (lambda x: [x, x], "Own: its compute gave 2 results"),
        (lambda x: None, "Own: its compute gave a NoneType"),
        (lambda x: 1 / 0, "Own: its compute raised ZeroDivisionError"),
        (lambda x: x.fill(0), "Own: its compute raised ValueError.*read-only"),
    ],
)
def test_a_faulty_numpy_function_is_named(compute, message):
    session = opfuse.InferenceSession(fused_into(own(compute=compute)))
    with pytest.raises(Exception, match=message):
        session.run(None, X)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "Scale"}, "Scale is already registered"),
        ({"name": "../x"}, "letters, digits"),
        ({"inputs": Operand("x")}, "Own: inputs must be a tuple"),
        ({"outputs": (Operand("y", "U"),)}, "Own: the dtype of y"),
        ({"attributes": (Attribute("a", [1]),)}, "Own: a must be"),
        ({"fusion_type": "elementwise"}, "Own: fusion_type"),
        ({"formats": (("ND",),)}, "Own: each of formats"),
        ({"infer": lambda x: x.nonsense}, "Own: its infer raised AttributeError"),
        ({"infer": lambda x: "big"}, "Own: its infer must give"),
        ({"infer": lambda x: (*x.shape, 2)}, r"the pass own, at Mul 'y', would replace float32\[N\] with"),
        ({"body": lambda b, x: b.Shape(x)}, "Own: its body gave int64"),
    ],
)
def test_a_faulty_record_is_named(fields, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        fused_into(own(**fields))


@pytest.mark.parametrize(
    ("rewrite", "message"), [(lambda *_: 1 / 0, "raised ZeroDivisionError"), (lambda *_: None, "must return")]
)
def test_a_faulty_rule_is_named(rewrite, message):
    register(rule("mine", op.Mul())(rewrite))
    with pytest.raises(opfuse.OpfuseError, match=f"the pass mine, at Mul 'y', {message}"):
        opfuse.optimize(SQUARE)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"body": lambda b, x: b.Add(x, x)}, "its body's y is off by"),
        ({"bprop": lambda b, x, out, dout: b.Mul(x, dout)}, "finite differences give"),
        ({"bprop": lambda b, x, out, dout: b.Add(x, x)}, "finite differences give"),
        ({"bprop": lambda b, x, out, dout: [None]}, "is 0, but finite differences"),
        ({"bprop": lambda b, x, out, dout: b.Transpose(dout)}, "its bprop gave float32.5, 3."),
        ({"bprop": lambda b, x: x}, "its bprop raised TypeError"),
        ({"compute": lambda x: x * np.nan, "bprop": lambda b, x, out, dout: dout}, "not finite"),
    ],
)
def test_check_op_finds_each_fault(fields, message):
    with pytest.raises(opfuse.OpfuseError, match=f"Own: .*{message}"):
        check_op(own(**fields))


def test_check_op_at_other_scales():
    check_op(
        own(
            name="Total",
            compute=lambda x: (x * x).sum(),
            infer=lambda x: (),
            body=lambda b, x: b.ReduceSumSquare(x, keepdims=0),
        ),
        normal(64, 128),
    )
    check_op(
        own(name="Sine", compute=np.sin, bprop=lambda b, x, out, dout: b.Mul(b.Cos(x), dout)),
        normal(3, 5) * 100,
    )
    check_op(own(name="Kinked", compute=np.abs, body=lambda b, x: b.Abs(x)), np.float32([0, 1, -1e-3]))
    with pytest.raises(opfuse.CheckFailedError, match="finite differences"):
        check_op(
            own(name="Mean", compute=np.mean, infer=lambda x: (), bprop=lambda *_: None), normal(64, 128)
        )
    with pytest.raises(opfuse.CheckFailedError, match="its body's y"):
        check_op(own(body=lambda b, x: b.Neg(b.Mul(x, x))), normal(3, 5) * 1e-4)


def test_a_body_with_numbers_and_another_operator():
    square = register(own(body=lambda b, x: b.Mul(x, x)))
    check_op(
        own(name="Twice", compute=lambda x: x * x + x * x, body=lambda b, x: b.Mul(2, b.fused(square, x)[0]))
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot be read"),
        ("x = 1", "defines no Operator"),
        ("def (", "SyntaxError"),
        ("\nimport no_such_module", "line 2: ModuleNotFoundError"),
        (TUTORIAL.read_text().replace('name="CusSquare",', 'name="Scale",'), "Scale is already registered"),
    ],
)
def test_a_bad_plugin_is_one_error_and_leaves_nothing_behind(cli, source, message):
    if source:
        Path("bad.py").write_text(source)
    done = cli("info", "--plugin", "bad.py")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "bad.py" in done.err
    assert message in done.err
    assert "CusSquareGrad" not in OPERATORS


def test_an_entry_point(tmp_path):
    (tmp_path / "mine.py").write_text(TUTORIAL.read_text())
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opfuse.plugins]\nmine = mine\n")
    onnx.save(SQUARE, tmp_path / "m.onnx")
    done = python(
        "-m", "opfuse", "inspect", tmp_path / "m.onnx", env={**os.environ, "PYTHONPATH": str(tmp_path)}
    )
    assert "into CusSquare" in done.stdout


def test_a_model_alone_imports_nothing(tmp_path):
    (tmp_path / "Own.py").write_text("open('imported', 'w')")
    onnx.save(fused_into(own()), tmp_path / "m.onnx")
    assert python("-m", "opfuse", "inspect", "m.onnx", cwd=tmp_path).returncode == 2
    assert not (tmp_path / "imported").exists()
