import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from opfuse import OpfuseError
from opfuse.cli import bench
from opfuse.cli.options import parse_dims
from opfuse.core.io import arrays
from opfuse.runtime import memory
from support import BACKENDS, affine_model, assert_close, model, normal, operators, python, run_stock

X = {"x": normal(2, 3, 4)}


@pytest.fixture(autouse=True)
def files(cli):
    onnx.save(affine_model(), "model.onnx")
    np.savez("in.npz", **X)


def test_help_does_not_import_onnx():
    for command in [], ["optimize"]:
        done = python("-X", "importtime", "-m", "opfuse", *command, "--help")
        assert done.returncode == 0
        assert "Usage" in done.stdout
        assert "onnx" not in done.stderr


def test_demo(cli):
    done = cli("demo", "-o", "shown")
    assert (done.status, done.err) == (0, "")
    assert "Verified" in done.out
    assert json.loads(Path("shown/atc/ops.json").read_text())[0]["op"] == "Scale"


@pytest.mark.parametrize("backend", BACKENDS)
def test_optimize_run_expand(cli, backend):
    done = cli("optimize", "model.onnx", "-o", "fused.onnx", "--inputs", "in.npz", "--report", "report.json")
    assert done.status == 0
    assert ["ai.opfuse::Scale", "0", "1", "+1"] in [line.split() for line in done.out.splitlines()]
    assert json.loads(Path("report.json").read_text())["verification"]["status"] == "passed"

    assert cli("run", "fused.onnx", "--inputs", "in.npz", "-o", "out.npz", "--backend", backend).status == 0
    assert_close(np.load("out.npz")["y"], run_stock(affine_model(), X)[0])

    assert cli("expand", "fused.onnx", "-o", "plain.onnx").status == 0
    assert "Scale" not in operators(onnx.load("plain.onnx"))


def test_nothing_to_fuse_is_no_failure(cli):
    done = cli("optimize", "model.onnx", "-o", "out.onnx", "--skip", "scale,elementwise")
    assert (done.status, "Nothing was fused" in done.out, Path("out.onnx").exists()) == (0, True, True)


def test_atc(cli):
    assert cli("atc", "model.onnx", "-o", "atc", "--soc", "ascend910b1", "--dim", "N=1:8").status == 0
    assert json.loads(Path("atc/ops.json").read_text())[0]["input_desc"][0]["shape_range"] == [[1, 8]]


def test_atc_check(cli):
    cli("atc", "model.onnx", "-o", "atc", "--soc", "Ascend910B1")
    assert cli("atc-check", "atc/ops.json").out == "0_Scale.om\n"
    Path("bad.json").write_text(Path("atc/ops.json").read_text().replace('"float"', '"fp16"'))
    done = cli("atc-check", "bad.json")
    assert (done.status, "entry 0 (0_Scale), input_desc[0].type" in done.err) == (1, True)


def test_inspect_writes_nothing(cli):
    before = set(Path().iterdir())
    assert "Replaced Mul, Add; removed 96 bytes" in cli("inspect", "model.onnx", "--dim", "N=2").out
    assert json.loads(cli("inspect", "model.onnx", "--json").out)["fused"][0]["rule"] == "scale"
    assert set(Path().iterdir()) == before


def test_an_html_report_and_a_quiet_pipe(cli):
    done = cli("optimize", "model.onnx", "-o", "out.onnx", "--report", "r.html")
    assert (done.err, "y: worst error 0" in done.out, "<svg" in Path("r.html").read_text()) == (
        "",
        True,
        True,
    )


def test_verify(cli):
    cli("optimize", "model.onnx", "-o", "out.onnx")
    onnx.save(affine_model(b=np.ones((3, 1), np.float32)), "other.onnx")
    assert cli("verify", "model.onnx", "out.onnx", "--dim", "N=3").status == 0
    done = cli("verify", "other.onnx", "out.onnx", "--inputs", "in.npz")
    assert (done.status, "the site Add 'y' is off" in done.err) == (1, True)


def test_verify_takes_tolerances(cli):
    for name, bias in ("a.onnx", 1), ("b.onnx", 1.01):
        onnx.save(affine_model(b=np.full((3, 1), bias, np.float32)), name)
    statuses = [
        cli("verify", "a.onnx", "b.onnx", "--rtol", 0, "--atol", atol).status for atol in (0.02, 0.005)
    ]
    assert statuses == [0, 1]


def test_bench(cli):
    done = cli("bench", "model.onnx", "--dim", "N=7", "--threads", "1", "--seconds", "0")
    assert (done.status, "x [7, 3, 4]" in done.out, "of the memory" in done.out) == (0, True, True)


def test_bench_measures_a_text_model_as_it_does_a_binary_one(cli, monkeypatch):
    measured = set()
    monkeypatch.setattr(
        bench, "peak_bytes", lambda path, _, __, stock: measured.add((path.suffix, stock)) or 0
    )
    onnx.save(onnx.load("model.onnx"), "model.onnxtxt")
    assert cli("bench", "model.onnxtxt", "model.onnx", "--seconds", "0").status == 0
    assert measured == {(".onnx", True)}


@pytest.mark.parametrize(
    "text",
    [
        "(float[N] x) => (bfloat16[N] y) { y = Cast<to = 16>(x) }",
        "(bfloat16[N] x) => (float[N] y) { y = Cast<to = 1>(x) }",
    ],
)
def test_bench_does_not_ask_stock_onnx_runtime_to_exchange_bfloat16(cli, monkeypatch, text):
    stocks = set()
    monkeypatch.setattr(bench, "peak_bytes", lambda *arguments: stocks.add(arguments[-1]) or 0)
    onnx.save(model(text), "half.onnx")
    assert (cli("bench", "half.onnx", "half.onnx", "--seconds", "0").status, stocks) == (0, {False})


def test_bench_finds_a_size_that_the_model_takes(cli, monkeypatch):
    monkeypatch.setattr(bench, "peak_bytes", lambda *_: 0)
    text = "(float[B, S] x) => (float[B, S] y) { n = Shape<start = 1>(x) p = Slice(table, zero, n) y = Add(x, p) }"
    onnx.save(model(text, table=normal(32), zero=[0]), "positions.onnx")
    assert "x [2, 32]" in cli("bench", "positions.onnx", "--seconds", "0").out


def test_bench_measures_a_model_against_itself_in_the_same_kind_of_process(cli, monkeypatch):
    peaks = {True: itertools.cycle([100, 101, 102, 101]), False: itertools.repeat(150)}
    monkeypatch.setattr(bench, "peak_bytes", lambda model, feed, threads, stock: next(peaks[stock]) << 20)
    assert "the same within the noise" in cli("bench", "model.onnx", "model.onnx", "--seconds", "0").out


def test_info(cli):
    out = cli("info").out
    assert all(word in out for word in ("native", "scale-no-bias", "OnlineMaxSum", "Ascend910B3"))


def test_names_are_printed_as_text(cli):
    original = affine_model(s=np.float32(2))
    original.graph.node[1].name = "[bold]\x1b[2J[/x]"
    onnx.save(original, "odd.onnx")
    assert "[bold]\\x1b[2J[/x]" in cli("optimize", "odd.onnx", "-o", "out.onnx").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimize missing.onnx -o out", "missing.onnx: cannot be read"),
        ("optimize in.npz -o out", "in.npz: "),
        ("optimize model.onnx -o out --target gpu", "no target 'gpu'"),
        ("optimize model.onnx -o out --passes nope", "no pass 'nope'"),
        ("optimize model.onnx -o model.onnx/out", "cannot write model.onnx/out"),
        ("optimize model.onnx -o r.json --report r.json", "would overwrite the model"),
        ("optimize model.onnx -o out --report model.onnx/r.json", "cannot write"),
        ("optimize model.onnx -o out --dim n=2", "did you mean N"),
        ("optimize model.onnx -o out --inputs in.npz --dim N=99", "in.npz: the input 'x' must have shape"),
        ("optimize model.onnx -o out --no-verify --rtol 0", "--rtol is for verifying"),
        ("run model.onnx --inputs in.npz -o model.onnx", "would overwrite the model"),
        ("run model.onnx --inputs model.onnx -o out", "not an .npz"),
        ("run model.onnx --inputs in.npz -o out --backend gpu", "no back end 'gpu'"),
        ("atc model.onnx -o out --soc Ascend910B3 --dim N", "write NAME=N"),
        ("atc model.onnx -o out --soc Ascend910B3 --dim N=8:2", "must not exceed"),
    ],
)
def test_bad_input_is_one_message_and_status_2(cli, line, message):
    done = cli(*line.split())
    assert (done.status, done.err.count("\n"), Path("out").exists()) == (2, 1, False)
    assert message in done.err
    assert "Traceback" in cli(*line.split(), "--debug").err


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx --inputs in.npz -o in.npz",
        "run model.onnx --inputs link -o in.npz",
        "optimize model.onnx --inputs in.npz -o link",
        "expand model.onnx --plugin plugin.py -o plugin.py",
        "demo -o .",
    ],
)
def test_no_command_writes_over_what_it_read_or_never_wrote(cli, line):
    Path("link").symlink_to("in.npz")
    Path("plugin.py").write_text("")
    Path("original.onnx").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cli(*line.split()).status == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_refusal_after_loading_names_the_model(cli):
    assert cli("shard", "model.onnx", "-o", "s", "--ranks", 2).err.startswith(
        "error: model.onnx: the model has no"
    )


def test_run_writes_strings_and_sequences(cli):
    text = """(float[2, 3] x) => (seq(float[3]) rows, string[1] word) {
        rows = SplitToSequence<keepdims = 0>(x) word = Constant<value_strings = ["größe"]>() }"""
    onnx.save(model(text), "model.onnx")
    np.savez("in.npz", x=normal(2, 3))
    assert "rows/1: float32[3]" in cli("run", "model.onnx", "--inputs", "in.npz", "-o", "out.npz").out
    rows = normal(2, 3).tolist()
    written = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert written == {"rows/0": rows[0], "rows/1": rows[1], "word": ["größe"]}


def test_an_output_is_not_lost_to_a_sequence_item_of_its_name():
    with pytest.raises(OpfuseError, match="'a/0' names both"):
        arrays.flattened({"a": [normal(1)], "a/0": normal(1)})


def test_a_range_may_start_at_zero():
    assert parse_dims(["past=0:64", "more=0:"]) == {"past": (0, 64), "more": (0, -1)}


def test_bench_where_memory_cannot_be_measured(cli, monkeypatch):
    elsewhere = "import onnxruntime; sys.platform, sys.modules['resource'] = 'win32', None\n"
    program = memory._PROGRAM.replace("if sys.platform ==", elsewhere + "if sys.platform ==", 1)
    monkeypatch.setattr(memory, "_PROGRAM", program)
    done = cli("bench", "model.onnx", "--seconds", "0")
    assert (done.status, done.out.count("unknown"), "x the speed" in done.out) == (0, 2, True)
