"""`opfuse twin` on a folder, as a user who edits a kernel meets it."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest

import opfuse
from opfuse import cli

SOURCES = Path(__file__).with_name("twin_kernels") / "scale_rows"
KERNEL, HOST, LIST = "op_kernel/scale_rows.cpp", "op_host/scale_rows.cpp", "operators.json"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my 'export' é"
    shutil.copytree(SOURCES, folder / "kernels")
    return folder


@pytest.fixture
def twin(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opfuse", "twin", *map(str, arguments)])
        monkeypatch.setattr("warnings.showwarning", None)  # so that the command's own is undone
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capsys.readouterr()

    return run


def edit(folder, name, old, new):
    path = folder / "kernels" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def contents(folder):
    return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*")}


def test_a_right_kernel_passes_and_the_folder_is_untouched(folder, twin):
    # As editors on Windows save them.
    for name, encoding in ((LIST, "utf-16"), (KERNEL, "utf-8-sig")):
        path = folder / "kernels" / name
        path.write_text(path.read_text(), encoding, newline="\r\n")
    before = contents(folder)
    status, out, err = twin(folder)
    assert (status, err) == (0, "")
    assert "1 operator matched NumPy on a CPU stand-in for Ascend910B3" in out
    assert contents(folder) == before


def test_a_wrong_value_names_its_element(folder, twin):
    edit(folder, KERNEL, "0.25f", "0.2501f")
    status, out, err = twin(folder)
    assert status == 1
    assert "failed: value" in out
    assert "ScaleRows: kernels/op_kernel/scale_rows.cpp: [value]: y[0, 0] is " in err
    assert all(each in err for each in (", expected ", " for x = ", "(x [1, 1], gain [1, 1])"))


@pytest.mark.parametrize(
    ("name", "old", "new", "rule", "line", "words"),
    [
        (KERNEL, "GetValue(row)", "GetValue(0)", "value", 0, "y[1, 0]"),
        (KERNEL, "row * columns + done", "row * columns", "order", 44, "PIPE_MTE3"),
        (KERNEL, "row < t.rows", "row < t.rows && row < GetBlockNum()", "cores", 0, "no core writes"),
        (KERNEL, "Sub(y, y, wide", "Subs(y, y, wide", "compile", 41, "Subs"),
        (KERNEL, "Sub(y, y, wide", "Sub(y, x, wide", "compile", 41, "Sub"),
        (KERNEL, 'extern "C" ', "", "compile", ANY, "linkage"),
        (KERNEL, "GM_ADDR workspace, ", "", "definition", 0, "the entry takes 4 arguments"),
        (HOST, "(bytes - 256)", "(bytes + 4096)", "capacity", 16, "InitBuffer"),
    ],
)
def test_a_wrong_edit(folder, name, old, new, rule, line, words):
    edit(folder, name, old, new)
    with pytest.raises(opfuse.CheckFailedError) as caught:
        opfuse.twin(folder)
    (fault,) = caught.value.report.operators[0].faults
    assert (fault.rule, fault.file, fault.line) == (rule, f"kernels/{KERNEL}", line)
    assert words in str(fault)


def assert_refused(result, words):
    status, out, err = result
    assert (status, out) == (2, "")
    assert words in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"operators": [', '"operators": [,', "is damaged: Expecting value: line 4"),
        ('"format_version": 1', '"format_version": 2', "has format 2"),
        ("Ascend910B3", "Ascend910A", "the twin knows only"),
        ('"scale_rows"', '"../scale_rows"', "is not a name"),
        ('"scale_rows"', '"other"', "other.cpp is missing"),
        ("Tanh a", "Tanh q", "the expression is damaged"),
        ('["y"]', "[]", "'outputs' must have 1 name"),
        ('["y"]', '"y"', "'outputs' must be a list"),
        (', ["batch", 1]', "", "one shape for each input"),
        ("96", "-96", "-96 is not a size"),
        ('"batch", 1]', '"batch", 5]', "do not broadcast"),
    ],
)
def test_a_damaged_list_of_operators(folder, twin, old, new, words):
    edit(folder, LIST, old, new)
    assert_refused(twin(folder), words)


def test_folders_without_an_operator(folder, twin):
    assert_refused(twin(folder / "nowhere"), "there is no folder")
    assert_refused(twin(folder / "kernels" / LIST), "is not a folder")
    assert_refused(twin(folder, "--time-limit", "0"), "the time limit")
    (folder / "kernels" / LIST).write_text(
        json.dumps({"format_version": 1, "soc": "Ascend910B3", "operators": []})
    )
    assert_refused(twin(folder), "has no generated operator")
    (folder / "kernels" / LIST).unlink()
    assert_refused(twin(folder), "cannot read")
    shutil.rmtree(folder / "kernels")
    assert_refused(twin(folder), "has no kernels/")
    (folder / "manifest.json").write_text("{}")
    assert_refused(twin(folder), "has no generated operator")


@pytest.mark.parametrize(
    ("compiler", "words"),
    [
        ("/no/such/c++", "needs a C++ compiler"),
        ("false", "cannot build the twin"),
        ("true", "cannot build the twin"),
    ],
)
def test_without_a_working_compiler(folder, twin, monkeypatch, compiler, words):
    monkeypatch.setenv("CXX", compiler)
    assert_refused(twin(folder), words)
