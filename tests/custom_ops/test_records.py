"""An operator that opfuse has never heard of gets everything from its record."""

import dataclasses
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.plugins import (
    FLOAT32,
    INT64,
    Attribute,
    Case,
    Indices,
    Operand,
    Operator,
    Plan,
    Var,
    op,
    register,
    require,
    row_tiles,
    rule,
    share_out,
)
from opfuse.verification.integers import integer_use
from support import model, operators, python

SQUARE = model("(float[96] x) => (float[96] y) { y = Mul(x, x) }")
SOC = "Ascend910B3"


def plan(chip, x, **_):
    shares = share_out(x[0], chip.vector_cores)
    return Plan(
        True,
        x,
        chip.vector_cores,
        len(shares),
        "rows",
        shares,
        8,
        0,
        (32,),
        {},
        lambda: row_tiles(shares, 8),
        None,
    )


def compute(x, *, gain):
    return gain * x * x


BASE = Operator(
    name="GainSquare",
    summary="gain * x * x",
    inputs=(Operand("x"),),
    outputs=(Operand("y"),),
    attributes=(Attribute("gain", 1.0),),
    compute=compute,
    body=lambda b, x, *, gain: b.Mul(b.Mul(x, x), gain),
)


def declare(**fields):
    operator = register(dataclasses.replace(BASE, **fields))

    @rule("gain-square", op.Mul(Var("x"), Var("x")))
    def fuse(match, b):
        return {match.root.outputs[0]: b.fused(operator, match["x"])[0]}

    register(fuse)


def test_the_eager_call_follows_from_the_record():
    assert not hasattr(opfuse.ops, "gain_square")
    declare()
    result = opfuse.ops.gain_square([1, 2], gain=3)
    np.testing.assert_array_equal(result, np.float32([3, 12]), strict=True)


def test_tiling_and_the_aclnn_order(tmp_path):
    declare(tiling=plan, aclnn_order=("gain", "x", "y"))
    [node] = opfuse.export_atc(SQUARE, tmp_path, SOC).manifest["nodes"]
    assert node["tiling"]["rows_per_core"] == {"most": 3, "fewest": 2}
    assert "(1.0, x, y, " in node["aclnn"]["calls"][0]


def test_chip_limits():
    declare(chip_limits=lambda x, **_: require(x.shape[0] % 64 == 0, "x must fill whole blocks"))
    [miss] = opfuse.optimize(SQUARE, SOC).report.declined
    assert "x must fill whole blocks" in miss.reason


@pytest.mark.parametrize("in_cann", [False, True])
def test_an_operator_that_huawei_ships(tmp_path, in_cann):
    declare(in_cann=in_cann)
    opfuse.export_atc(SQUARE, tmp_path, SOC)
    assert ("Do not install" in (tmp_path / "msopgen/GainSquare.json").read_text()) == in_cann


@pytest.mark.parametrize(("plain_nodes", "made"), [(None, "Mul"), (lambda b, x, gain: b.Pow(x, 2), "Pow")])
def test_the_cpu_policy(plain_nodes, made):
    declare(cpu_objection=lambda fused: "it is too small", plain_nodes=plain_nodes)
    fused = opfuse.optimize(SQUARE, verify=False).model
    assert set(operators(fused)) == {"GainSquare"}
    result = opfuse.optimize(fused, "cpu", verify=False)
    assert set(operators(result.model)) == {made}
    assert "it is too small" in result.report.declined[0].reason


def test_verification_learns_the_range_of_an_index():
    register(
        Operator(
            name="Pick",
            summary="",
            inputs=(Operand("ids", INT64), Operand("table", FLOAT32)),
            outputs=(Operand("y", FLOAT32),),
            types={},
            compute=lambda ids, table: table[ids],
            indices=lambda ids, table: [Indices(table_size=table.shape[0]), None],
        )
    )
    proto = model("(int64[4] ids, float[7] table) => (float[4] y) { y = ai.opfuse.Pick(ids, table) }")
    loaded = io.load(proto)
    infer(loaded)
    assert integer_use([loaded.graph.inputs[0]]).count == 7


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tiling": 3}, "tiling is no function"),
        ({"tiling": lambda *_, **__: {}}, "must return a Plan"),
        ({"aclnn_order": ("x", "z")}, "aclnn_order has 'z'"),
        ({"eager_order": ("y",)}, "eager_order has 'y'"),
        ({"cases": Case([(2,)])}, "tuple of Case"),
        ({"body": None, "cpu_objection": str}, "needs a body or plain_nodes"),
        ({"chip_limits": lambda *_, **__: 1 / 0}, "its chip_limits raised ZeroDivisionError"),
    ],
)
def test_a_faulty_part_is_named(tmp_path, fields, message):
    def use():
        declare(**fields)
        opfuse.export_atc(SQUARE, tmp_path, SOC)

    with pytest.raises(opfuse.OpfuseError, match=f"GainSquare.*{message}"):
        use()


FOLDER = """
from opfuse.core.operators.operator import Case, Operand, Operator, register

def compute(x):
    return x * x

SQUARE_UP = register(Operator(
    "SquareUp", "x * x", (Operand("x"),), (Operand("y"),), compute=compute, body=lambda b, x: b.Mul(x, x),
    built_in=True, has_kernel=False, handles_bfloat16=False, cases=(Case([(4,)]),),
))
"""
RULE = """
from opfuse.core.patterns import Var, op
from opfuse.core.rules import rule
from opfuse.custom_ops.square_up import SQUARE_UP

@rule("square-up", op.Mul(Var("x"), Var("x")))
def fuse_square(match, b):
    return {match.root.outputs[0]: b.fused(SQUARE_UP, match["x"])[0]}
"""
USES = """
import opfuse
from opfuse.cli.info import show_info

fused = opfuse.optimize("m.onnx").model
assert [node.op_type for node in fused.graph.node] == ["SquareUp"]
assert opfuse.ops.square_up([3]) == 9
opfuse.testing.check_op("SquareUp")
opfuse.export_atc(fused, "atc", "Ascend910B3")
show_info()
"""


def test_a_built_in_operator_is_one_folder_and_one_rule(tmp_path):
    package = tmp_path / "opfuse"
    shutil.copytree(Path(opfuse.__file__).parent, package)
    (package / "custom_ops/square_up").mkdir()
    (package / "custom_ops/square_up/__init__.py").write_text(FOLDER)
    (package / "passes/square_up.py").write_text(RULE)
    onnx.save(SQUARE, tmp_path / "m.onnx")
    shutil.copytree(Path(opfuse.library_path()).parent, package / "lib", dirs_exist_ok=True)
    # Without `site`, an editable install cannot lead the import back to the checkout.
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    done = python("-S", "-c", USES, cwd=tmp_path, env={**os.environ, "PYTHONPATH": paths})
    assert done.returncode == 0, done.stderr
    assert "SquareUp" in done.stdout
    assert (tmp_path / "atc/msopst/SquareUp_case.json").exists()
