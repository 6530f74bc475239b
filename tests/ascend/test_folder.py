import configparser
import json
import os
import runpy
import subprocess

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.ascend import plugin
from opfuse.core.expressions import parse
from opfuse.core.graph.facts import BFLOAT16, FLOAT16
from opfuse.core.operators.operator import OPERATORS, Attribute, Operand, Operator
from opfuse.models import sites, tiny_lm
from support import BF16, affine_model, assert_close, model, normal, operators, run_stock

# Stands in for atc. It records its arguments and compiles nothing: the files that it touches are empty.
DOUBLE = """#!/bin/sh
printf '%s\\n' "$@" > "$RECORD"
for name in $TOUCH; do : > "op_models/$name"; done
exit "${STATUS:-0}"
"""
HEAD = sites.head_and_loss(8, 40, FLOAT16)


def export(source, folder, soc="Ascend910B3", **dims):
    return opfuse.export_atc(source, folder, soc, dims)


@pytest.fixture
def atc(tmp_path, monkeypatch):
    (path := tmp_path / "bin" / "atc").parent.mkdir()
    path.write_text(DOUBLE)
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("RECORD", str(tmp_path / "record"))
    return lambda: (tmp_path / "record").read_text().splitlines()


def test_compile_calls_atc_and_checks_every_file(tmp_path, monkeypatch, atc, capfd):
    result = export(tiny_lm.build(), tmp_path / "a folder; 中文")
    names = opfuse.check_atc(result.folder / "ops.json").om_names
    assert names == [node["om"] for node in result.manifest["nodes"] if "om" in node]
    monkeypatch.setenv("TOUCH", " ".join(names))
    result.compile()
    assert atc() == [
        *("--singleop=ops.json", "--output=op_models"),
        *("--soc_version=Ascend910B3", "--precision_mode_v2=origin"),
    ]
    monkeypatch.setenv("TOUCH", names[1])
    with pytest.raises(opfuse.CheckFailedError):
        result.compile()
    assert f"did not write op_models/{names[0]}" in capfd.readouterr().err
    monkeypatch.setenv("TOUCH", " ".join(names))
    monkeypatch.setenv("STATUS", "7")
    with pytest.raises(opfuse.CheckFailedError, match="status 7"):
        result.compile()


def test_without_atc_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(opfuse.OpfuseError, match="install the CANN toolkit"):
        export(affine_model(), tmp_path).compile()


def test_a_models_names_stay_text_in_the_shell(tmp_path, atc):
    original = affine_model()
    original.graph.input[0].name = original.graph.node[0].input[0] = name = "$(touch x)'`y`\""
    export(original, tmp_path, N=(1, 8))
    subprocess.run([tmp_path / "whole_model" / "compile.sh", "fused"], check=True)
    assert {f"--input_shape={name}:1~8,3,4", "--model=fused.onnx", "--framework=5"} < set(atc())


def compile_whole(folder, *arguments):
    return subprocess.run([folder / "whole_model" / "compile.sh", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("first", "name"), [([], "expanded"), (["expanded"], "expanded"), (["fused"], "fused")]
)
def test_the_whole_model_script_hands_flags_to_atc(tmp_path, atc, first, name):
    export(affine_model(), tmp_path)
    flags = ["--log=info", "--input_fp16_nodes=a b;c"]
    assert compile_whole(tmp_path, *first, *flags).returncode == 0
    assert atc()[-4:] == [f"--model={name}.onnx", f"--output={name}", *flags]


@pytest.mark.parametrize(
    ("shape", "soc", "dims", "cause"),
    [
        ("[N]", "Ascend310B4", {"N": (2, 6)}, "takes no range"),
        ("[N]", "Ascend310B4", {}, "give the dimension 'N' one size"),
        ("[]", "Ascend910B3", {}, "input 'x' for a scalar"),
    ],
)
def test_shapes_that_atc_cannot_be_told_are_left_to_the_user(tmp_path, atc, shape, soc, dims, cause):
    result = export(model(f"(float{shape} x) => (float{shape} y) {{ y = Abs(x) }}"), tmp_path, soc, **dims)
    assert cause in " ".join(result.notes)
    stopped = compile_whole(tmp_path)
    assert (stopped.returncode, cause in stopped.stderr, (tmp_path / "record").exists()) == (2, True, False)
    assert compile_whole(tmp_path, "--input_shape=x:4").returncode == 0
    assert [each for each in atc() if "input_shape" in each] == ["--input_shape=x:4"]


@pytest.mark.parametrize(
    ("soc", "size", "spelled"),
    [("Ascend310B4", 5, "5"), ("Ascend310B4", (5, 5), "5"), ("Ascend910B3", (0, 9), "0~9")],
)
def test_shapes_that_atc_is_told(tmp_path, atc, soc, size, spelled):
    export(affine_model(), tmp_path, soc, N=size)
    compile_whole(tmp_path)
    assert f"--input_shape=x:{spelled},3,4" in atc()


def test_without_entries_compile_takes_the_whole_model_or_fails(tmp_path, monkeypatch, atc):
    plain = model("(float[2] x) => (float[2] y) { y = Abs(x) }")
    export(plain, tmp_path / "out").compile()
    assert "--model=expanded.onnx" in atc()
    monkeypatch.setenv("STATUS", "3")
    with pytest.raises(opfuse.CheckFailedError, match="status 3"):
        export(plain, tmp_path / "out").compile()
    with pytest.raises(opfuse.OpfuseError, match="nothing to compile"):
        opfuse.export_atc(plain, tmp_path / "out", "Ascend910B3", whole_model=False).compile()
    assert subprocess.run([tmp_path / "out" / "compile.sh"], capture_output=True).returncode == 2
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(opfuse.OpfuseError, match="install the CANN toolkit"):
        export(plain, tmp_path / "out").compile()


def test_the_manifest(tmp_path):
    export(tiny_lm.build(), tmp_path, batch=8, seq=(1, 128))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    scale, loss, *refused = (node for node in manifest["nodes"] if "kernel" not in node)
    assert (manifest["format_version"], scale["status"], loss["status"]) == (1, "documented", "experimental")
    assert "aclnn only" in loss["reason"]
    assert "aclnn only" in (tmp_path / "compile.sh").read_text()
    assert scale["aclnn"]["calls"] == [
        "aclnnScaleGetWorkspaceSize(x, scale, bias, 2, 1, true, y, &workspaceSize, &executor)",
        "aclnnScale(workspace, workspaceSize, executor, stream)",
    ]
    assert "predictedLogits, 0.0, nullptr, nullptr, nullptr, loss, nullptr, &" in loss["aclnn"]["calls"][0]
    assert (loss["tiling"]["shape"], loss["tiling"]["block_dim"]) == ([1024], 1)
    assert {(node["op"], node["status"]) for node in refused} == {
        ("FusedLinearOnlineMaxSum", "not deployable"),
        ("OnlineMaxSum", "not deployable"),
    }


def test_a_tensor_that_is_too_large_is_not_deployable(tmp_path):
    result = export(affine_model(), tmp_path, N=(1, 2**30))
    assert (result.entries, result.manifest["nodes"][0]["status"]) == ([], "not deployable")


def test_the_first_generation_910b_points_to_a2(tmp_path):
    assert "Ascend910B1" in " ".join(export(affine_model(), tmp_path, "Ascend910B").notes)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_output_is_deterministic_and_leaves_nothing_stale(tmp_path):
    export(HEAD, tmp_path / "a")
    for name in "ab":
        export(tiny_lm.build(), tmp_path / name)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_somebody_elses_manifest_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"files": ["mine.txt"]}')
    (tmp_path / "mine.txt").touch()
    with pytest.raises(opfuse.OpfuseError, match="not from an earlier export"):
        export(affine_model(), tmp_path)
    assert len(contents(tmp_path)) == 2


@pytest.mark.parametrize("name", ["compile.sh", "ops.json", "msopst/msopst.ini", "whole_model/fused.onnx"])
def test_a_users_file_stops_the_export_before_anything_lands(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(opfuse.OpfuseError, match=f"{name}: it is not from an earlier"):
        export(affine_model(), tmp_path)
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_an_export_that_fails_late_leaves_the_earlier_one_whole(tmp_path):
    export(HEAD, tmp_path)
    (tmp_path / "whole_model" / "scale_plugin.cc").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(opfuse.OpfuseError, match=r"scale_plugin\.cc"):
        export(affine_model(), tmp_path, "Ascend310P3")
    assert contents(tmp_path) == before


def test_data_files_leave_with_their_models_even_if_unlisted(tmp_path):
    onnx.save(sites.affine((2, 512), (512,), FLOAT16), tmp_path / "model.onnx", save_as_external_data=True)
    result = export(tmp_path / "model.onnx", tmp_path / "out")
    listed = [name for name in result.manifest["files"] if not name.endswith(".data")]
    assert len(listed) == len(result.manifest["files"]) - 3
    (result.folder / "manifest.json").write_text(json.dumps({**result.manifest, "files": listed}))
    for name in "out", "fresh":
        export(HEAD, tmp_path / name)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_the_input_is_never_overwritten(tmp_path):
    export(affine_model(), tmp_path)
    with pytest.raises(opfuse.OpfuseError, match="it is the input model"):
        export(tmp_path / "whole_model" / "expanded.onnx", tmp_path)


def reference(op, tensors, folder):
    if op.startswith("Opfuse"):
        listed = json.loads((folder.parent / "kernels/operators.json").read_text())["operators"]
        [text] = [each["expression"] for each in listed if each["type"] == op]
        return parse(text).evaluate([tensor["value"] for tensor in tensors.values()])
    x = {name: tensor["value"].astype(float) for name, tensor in tensors.items()}
    if op == "Scale":
        return [x["x"] * x["scale"] + x["bias"]]
    if op == "FusedCrossEntropyLossWithMaxSum":
        softmax = np.exp(x["vocab_parallel_logits"]) / np.exp(x["vocab_parallel_logits"]).sum(
            1, keepdims=True
        )
        return [np.log(x["sum_exp_logits"]) - x["predicted_logits"], softmax]
    return [(x["input"] @ x["weight"].T).max(1)]


@pytest.mark.parametrize(
    ("original", "tolerance"),
    [(tiny_lm.build(), 2**-10), (HEAD, 2**-9), (sites.affine((4000, 4000), (4000,), BFLOAT16), 2**-6)],
)
def test_msopst_cases_run_as_msopst_would_run_them(tmp_path, original, tolerance):
    folder = export(original, tmp_path).folder / "msopst"
    cases = [case for path in folder.glob("*_case.json") for case in json.loads(path.read_text())]
    assert max(case["error_threshold"] for case in cases) == [tolerance, 0.01]
    for case in cases:
        tensors = {}
        given = ["value" in each for each in case["input_desc"]]
        assert given == sorted(given, reverse=True)
        for each in (each for each in case["input_desc"] if "value" in each):
            dtype = BF16 if each["type"] == ["bfloat16"] else each["type"][0]
            tensors[each["name"]] = {
                "value": np.fromfile(folder / each["value"], dtype).reshape(each["shape"])
            }
        attributes = {each["name"]: each["value"] for each in case["attr"]}
        file, function = case["calc_expect_func_file"].split(":")
        assert "opfuse" not in (folder / file).read_text()
        results = runpy.run_path(folder / file)[function](**tensors, **attributes)
        described = [(each["type"][0], each["shape"]) for each in case["output_desc"]]
        assert [(each.dtype.name, list(each.shape)) for each in results] == described
        for got, want in zip(results, reference(case["op"], tensors, folder), strict=False):
            np.testing.assert_allclose(got.astype(float), want, rtol=tolerance, atol=1e-5)


def test_msopst_gets_a_scalar_inline_and_settings_that_keep_dtypes(tmp_path):
    text = "(float[4] x, float s) => (float[4] y) { y = ai.opfuse.Scale<axis = 0, num_axes = 0>(x, s) }"
    folder = export(model(text), tmp_path).folder / "msopst"
    [case] = json.loads((folder / "Scale_case.json").read_text())
    [number] = case["input_desc"][1]["value"]
    tensors = {"x": {"value": normal(4), "shape": [4]}, "scale": {"value": np.float32([number]), "shape": []}}
    [y] = runpy.run_path(folder / "expect_Scale.py")["expect"](**tensors, axis=0, num_axes=0)
    assert_close(y, normal(4) * np.float32(number))
    settings = configparser.ConfigParser()
    settings.read_string("[RUN]\n" + (folder / "msopst.ini").read_text())
    assert settings["RUN"]["atc_singleop_advance_option"] == '"--precision_mode=must_keep_origin_dtype"'


def test_a_gradient_from_a_softmax_has_a_case_without_a_gap(tmp_path):
    original = model(
        """(float[8] g, float16[8, 4] x, float16[128, 4] w, bool[8] m, int64[8] t, float[8, 128] p)
        => (float16[8, 4] dx, float16[128, 4] dw) {
            dx, dw = ai.opfuse.FusedLinearCrossEntropyLossGrad(g, x, w, m, t, "", "", p)
        }"""
    )
    [path] = export(original, tmp_path).folder.glob("msopst/*_case.json")
    [case] = json.loads(path.read_text())
    assert ["value" in each for each in case["input_desc"]] == [True] * 8


def test_a_gap_that_cannot_be_filled_gives_a_note_and_no_case(tmp_path, monkeypatch):
    inputs = Operand("x"), Operand("gain", optional=True), Operand("shift", optional=True)
    operator = Operator("Gappy", "", inputs, (Operand("y"),), compute=lambda x, gain, shift: x + shift)
    monkeypatch.setitem(OPERATORS, "Gappy", operator)
    result = export(model('(float[2] x) => (float[2] y) { y = ai.opfuse.Gappy(x, "", x) }'), tmp_path)
    assert "0_Gappy has no msopst case: msopst cannot leave out gain" in " ".join(result.notes)
    assert json.loads((tmp_path / "msopst" / "Gappy_case.json").read_text()) == []
    assert "warning" not in json.loads((tmp_path / "msopgen" / "Gappy.json").read_text())[0]


def test_no_file_invites_a_kernel_over_huaweis_own(tmp_path):
    export(affine_model(), tmp_path)
    [definition] = json.loads((tmp_path / "msopgen" / "Scale.json").read_text())
    assert "Do not install" in definition["warning"]
    source = (tmp_path / "whole_model" / "scale_plugin.cc").read_text()
    assert "do not install an msopgen project" in source
    assert "libcust_onnx_parsers.so parsers/framework/onnx/" in source


def test_msopgen_lists_what_the_chip_has(tmp_path):
    export(HEAD, tmp_path)
    [head] = json.loads((tmp_path / "msopgen" / "FusedLinearOnlineMaxSum.json").read_text())
    assert [each["name"] for each in head["input_desc"]] == ["input", "weight", "target"]
    assert set(zip(head["input_desc"][0]["type"], head["input_desc"][2]["type"], strict=True)) == {
        (dtype, label) for dtype in ("float16", "bfloat16") for label in ("int32", "int64")
    }
    assert [each["param_type"] for each in head["attr"]] == ["required", "required", "optional"]
    assert not opfuse.check_atc(tmp_path / "ops.json", "Ascend910B3").errors


def test_whole_models(tmp_path):
    assert not any("opset" in note for note in export(tiny_lm.build(), tmp_path).notes)
    fused, expanded = (onnx.load(tmp_path / "whole_model" / f"{name}.onnx") for name in ("fused", "expanded"))
    for each in fused, expanded:
        assert (len(each.opset_import), len(each.functions), {node.domain for node in each.graph.node}) == (
            1,
            0,
            {""},
        )
    assert (operators(fused)["Scale"], operators(expanded)["Scale"]) == (1, 0)
    feed = tiny_lm.sample_inputs(2, 3)
    assert_close(run_stock(expanded, feed)[0], run_stock(tiny_lm.build(), feed)[0])


def test_local_functions_are_inlined_and_a_new_opset_is_lowered(tmp_path):
    original = model("(float[2] x) => (float[2] y) { y = lib.Twice(x) }", 20)
    text = '<domain: "lib", opset_import: ["" : 20]> Twice (a) => (r) { r = Add(a, a) }'
    original.functions.append(onnx.parser.parse_function(text))
    export(original, tmp_path)
    expanded = onnx.load(tmp_path / "whole_model" / "expanded.onnx")
    assert [each.version for each in expanded.opset_import] == [17]
    assert_close(run_stock(expanded, {"x": normal(2)})[0], 2 * normal(2))


STAND_IN = """
#include <iostream>
#include <string>
#include <vector>
std::ostream& operator<<(std::ostream& out, const std::vector<float>& items) {
  for (float item : items) out << item << ',';
  return out;
}
namespace ge {
enum { GRAPH_SUCCESS };
struct AscendString {
  AscendString(const char* text = "") : text(text) {}
  const char* GetString() const { return text; }
  const char* text;
};
struct Operator {
  const char* json;
  int GetAttr(const char*, AscendString& out) const { return json ? (out = json, 0) : 1; }
  template <class T>
  void SetAttr(const char* name, T value) { std::cout << name << '=' << std::boolalpha << value << ' '; }
};
}
namespace domi {
enum Status { SUCCESS, FAILED };
enum { ONNX };
enum class ImplyType { TVM };
Status (*parse)(const ge::Operator&, ge::Operator&);
struct Registration {
  Registration FrameworkType(int) { return {}; }
  Registration OriginOpType(std::vector<ge::AscendString>) { return {}; }
  Registration ParseParamsByOperatorFn(decltype(parse) function) { parse = function; return {}; }
  Registration ImplyType(domi::ImplyType) { return {}; }
};
}
#define REGISTER_CUSTOM_OP(name) auto registered = Registration()
int main(int, char** arguments) {
  ge::Operator target{};
  return domi::parse({arguments[1]}, target);
}
"""


@pytest.mark.skipif(
    not os.path.exists("/usr/include/nlohmann/json.hpp"), reason="needs nlohmann's JSON header"
)
def test_the_plugin_reads_values_as_atc_writes_them(tmp_path):
    defaults = {"axis": 1, "flag": True, "gain": 2.0, "taps": (1.0,)}
    attributes = tuple(Attribute(*each) for each in defaults.items())
    source = tmp_path / "plugin.cc"
    source.write_text(plugin.source(Operator("Own", "", (Operand("x"),), (Operand("y"),), attributes), [17]))
    (tmp_path / "register").mkdir()
    (tmp_path / "register" / "register.h").write_text(STAND_IN)
    subprocess.run(["c++", "-std=c++11", f"-I{tmp_path}", source, "-o", tmp_path / "plugin"], check=True)

    def parsed(*arguments):
        printed = subprocess.run(
            [tmp_path / "plugin", *arguments], check=True, capture_output=True, text=True
        ).stdout
        return dict(word.split("=") for word in printed.split())

    def read(name, **fields):
        return parsed(json.dumps({"attribute": [{"name": name, **fields}]}))[name]

    assert parsed() == {"axis": "1", "flag": "true", "gain": "2", "taps": "1,"}
    assert [read(name) for name in defaults] == ["0", "false", "0", ""]
    assert read("axis", i=-2) == "-2"
    assert [read("gain", f=each) for each in ("0.25", -1.52588e-05, "-inf")] == [
        "0.25",
        "-1.52588e-05",
        "-inf",
    ]
    assert float(read("gain", f="1e-40")) == pytest.approx(1e-40, rel=1e-4, abs=0)
    assert read("taps", floats=[0.5, "0.25", 3]) == "0.5,0.25,3,"
    with pytest.raises(subprocess.CalledProcessError, match="exit status 1"):
        read("taps", floats=[None])
