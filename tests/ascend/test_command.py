"""`opfuse atc` from an export to a folder: its options, its checks, and what it tells the user."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.ascend import folding, npu
from opfuse.core.graph import graphs
from opfuse.deployment import yardstick
from support import assert_close, model, normal, operators, run_stock

SOC = "--soc", "Ascend910B3"
LAYER = model(
    """(float[1, seq, 32] x, float[1, 1, 1, seq] keep) => (float[1, seq, 32] y) {
        squares = Mul(x, x) mean = ReduceMean(squares, last) padded = Add(mean, epsilon) root = Sqrt(padded)
        unit = Div(x, root) normed = Mul(unit, gamma) projected = MatMul(normed, w)
        rows = Shape<end = 2>(x) target = Concat<axis = 0>(rows, head) heads = Reshape(projected, target)
        q = Transpose<perm = [0, 2, 1, 3]>(heads) k = Transpose<perm = [0, 2, 3, 1]>(heads)
        hidden = Less(keep, zero) bias = Where(hidden, lowest, zero)
        scores = MatMul(q, k) masked = Add(scores, bias) weights = Softmax(masked) mixed = MatMul(weights, q)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed) shape = Shape(x) merged = Reshape(back, shape) y = Gelu(merged)
    }""",
    20,
    **{"last": [-1], "head": [2, 16], "gamma": normal(32) / 2, "w": normal(32, 32) / 8},
    **{"epsilon": np.float32(1e-6), "zero": np.float32(0), "lowest": np.finfo(np.float32).min},
)
FEED = {"x": normal(1, 16, 32), "keep": normal(1, 1, 1, 16)}
# ATC's plugin gives no indices, and has no equivalent form.
REFUSED = model(
    "(float[1, 1, 4, 4] x) => (float[1, 1, 3, 3] y, int64[1, 1, 3, 3] at) { y, at = MaxPool<kernel_shape = [2, 2]>(x) }"
)


def read(name):
    return onnx.load(f"out/whole_model/{name}.onnx")


def test_a_float32_export_becomes_a_float16_model_with_fused_nodes(cli):
    onnx.save(LAYER, "m.onnx")
    np.savez("in.npz", **FEED)
    done = cli(
        "atc",
        "m.onnx",
        "-o",
        "out",
        *SOC,
        "--dim",
        "seq=16",
        "--precision",
        "fp16",
        "--inputs",
        "in.npz",
        "--strict",
    )
    assert done.status == 0, done.err
    assert done.out.splitlines()[-1].endswith("out/whole_model/compile.sh built_in")
    assert "compile.sh built_in" in Path("out/README.md").read_text().split("- ")[0]

    built_in, expanded = read("built_in"), read("expanded")
    counts = operators(built_in)
    assert (counts["NPUPromptFlashAttention"], counts["NPURmsNorm"], counts["Shape"]) == (1, 1, 0)
    assert [[entry.version for entry in each.opset_import] for each in (built_in, expanded)] == [[16], [17]]
    assert_close(run_stock(expanded, FEED)[0], run_stock(LAYER, FEED)[0], 1e-2)

    manifest = json.loads(Path("out/manifest.json").read_text())
    assert manifest["verdicts"] == []
    assert manifest["kept_float32"]
    for record in manifest["whole_models"].values():
        assert 1e-5 < record["verification"]["errors"]["y"] < 1e-2


def test_gears_reach_the_script_and_float32_attention_says_what_to_do(cli):
    onnx.save(LAYER, "m.onnx")
    done = cli("atc", "m.onnx", "-o", "out", *SOC, "--dim", "seq=8,16")
    assert "--precision fp16" in done.out
    assert "'--dynamic_dims=8,8;16,16'" in Path("out/whole_model/compile.sh").read_text()
    assert_close(run_stock(read("expanded"), FEED)[0], run_stock(LAYER, FEED)[0])


def test_a_refused_node_warns_unless_strict_and_inspect_agrees(cli):
    onnx.save(REFUSED, "m.onnx")
    done = cli("atc", "m.onnx", "-o", "out", *SOC)
    [line] = [each for each in done.out.splitlines() if "Refused (1 MaxPool node" in each]
    assert done.status == 0
    assert line in cli("inspect", "m.onnx", "--target", SOC[1]).out
    verdicts = json.loads(cli("inspect", "m.onnx", "--target", SOC[1], "--json").out)["verdicts"]
    assert verdicts == json.loads(Path("out/manifest.json").read_text())["verdicts"]

    assert cli("atc", "m.onnx", "-o", "strict", *SOC, "--strict").status == 1
    assert Path("strict/whole_model/expanded.onnx").exists()
    with pytest.raises(opfuse.CheckFailedError, match="1 node"):
        opfuse.export_atc(REFUSED, "python", SOC[1], strict=True)


@pytest.mark.parametrize("precision", ["origin", "fp16"])
def test_a_wrong_lowering_is_not_written(tmp_path, monkeypatch, precision):
    def spoil(lowered):
        for node in graphs.all_nodes(lowered.graph):
            node.op_type = {"Erf": "Cos"}.get(node.op_type, node.op_type)

    monkeypatch.setattr(folding, "fold", spoil)
    with pytest.raises(opfuse.CheckFailedError, match=r"expanded\.onnx"):
        opfuse.export_atc(LAYER, tmp_path / "out", SOC[1], {"seq": 16}, precision=precision)
    assert not (tmp_path / "out").exists()


def test_built_in_is_run_as_the_plugins_read_it(tmp_path, monkeypatch):
    rename = npu.rename

    def forget_token_counts(proto):
        rename(proto)
        for node in proto.graph.node:
            kept = [
                each
                for each in node.attribute
                if each.name not in ("pre_tokens", "next_tokens", "sparse_mode")
            ]
            del node.attribute[:]
            node.attribute.extend(kept)

    monkeypatch.setattr(npu, "rename", forget_token_counts)
    with pytest.raises(opfuse.CheckFailedError, match=r"built_in\.onnx"):
        opfuse.export_atc(LAYER, tmp_path, SOC[1], {"seq": 16}, precision="fp16")


def test_a_model_that_cannot_run_is_exported_unverified_but_not_converted(tmp_path):
    unknown = model("(float[2] x) => (float[2] y) { y = lib.Mystery(x) }")
    manifest = opfuse.export_atc(unknown, tmp_path, SOC[1]).manifest
    assert manifest["whole_models"]["expanded"]["verification"]["status"] == "not possible"
    assert [each["verdict"] for each in manifest["verdicts"]] == ["not found"]
    with pytest.raises(opfuse.OpfuseError, match="has to run the model"):
        opfuse.export_atc(unknown, tmp_path, SOC[1], precision="fp16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--precision", "half"], "origin or fp16"),
        (["--precision", "fp16", "--no-whole-model"], "need the whole model"),
        (["--strict", "--no-whole-model"], "--strict"),
        (["--dim", "seq=8", "--inputs", "in.npz"], "'x'"),
    ],
)
def test_options_that_do_not_fit(cli, options, message):
    onnx.save(LAYER, "m.onnx")
    np.savez("in.npz", **FEED)
    done = cli("atc", "m.onnx", "-o", "out", *SOC, *options)
    assert (done.status, Path("out").exists()) == (2, False)
    assert message in done.err


def test_the_users_own_readme_stays(cli):
    onnx.save(REFUSED, "m.onnx")
    Path("README.md").write_text("mine")
    for _ in range(2):
        assert "README.opfuse.md has every route" in cli("atc", "m.onnx", "-o", ".", *SOC).out
    assert Path("README.md").read_text() == "mine"
    assert "until the refused nodes are cured" in Path("README.opfuse.md").read_text()


def test_the_last_line_asks_for_shapes_that_the_script_needs(cli):
    onnx.save(model("(float[n] x) => (float[n] y) { y = Relu(x) }"), "m.onnx")
    done = cli("atc", "m.onnx", "-o", "out", "--soc", "Ascend310B1")
    assert done.out.splitlines()[-1].endswith("compile.sh --input_shape=INPUT:SIZES")
    assert done.out.count("Verified") == 1


def test_an_operator_without_a_body_leaves_the_other_nodes_their_verdicts(cli):
    nodes = "s = Mul(x, x) y, at = MaxPool<kernel_shape = [2, 2]>(s)"
    onnx.save(
        model(f"(float[1, 1, 4, 4] x) => (float[1, 1, 3, 3] y, int64[1, 1, 3, 3] at) {{ {nodes} }}"), "m.onnx"
    )
    options = "--plugin", Path(__file__).parents[2] / "docs/examples/cus_square.py"
    exported = cli("atc", "m.onnx", "-o", "out", *SOC, "--strict", *options)
    inspected = cli("inspect", "m.onnx", "--target", SOC[1], *options)
    assert (exported.status, inspected.status) == (1, 0)
    assert "no expanded.onnx" in exported.out
    for done in exported, inspected:
        assert "0 confirmed, 1 refused, 0 not found" in done.out


def test_inspect_reports_on_a_model_that_cannot_be_lowered(cli):
    huge = model("(float[1] x) => (float[1000000000] y) { y = Add(x, w) }")
    values, indices = (
        onnx.numpy_helper.from_array(normal(1), "w"),
        onnx.numpy_helper.from_array(np.int64([0])),
    )
    huge.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [10**9]))
    onnx.save(huge, "m.onnx")
    done = cli("inspect", "m.onnx", "--target", SOC[1])
    assert done.status == 0
    assert "no verdicts" in done.err


@pytest.mark.parametrize(
    ("text", "status", "detail"),
    [
        ("(double[2] x) => (double[2] y) { y = Mish(x) }", "not possible", "Softplus"),
        (
            "(float[2] x) => (float[2] y, float[2] r) { y = Relu(x) r = RandomNormalLike(x) }",
            "passed",
            "random: 'r'",
        ),
        ("(float[9] x) => (float[9] y) { y = Add(x, w) }", "not possible", "--inputs"),
    ],
)
def test_what_was_not_verified_is_said(tmp_path, monkeypatch, text, status, detail):
    monkeypatch.setattr(yardstick, "_MOST_WEIGHTS", 8)
    weights = {"w": normal(9)} if ", w" in text else {}
    manifest = opfuse.export_atc(model(text, 18, **weights), tmp_path, SOC[1]).manifest
    check = manifest["whole_models"]["expanded"]["verification"]
    assert check["status"] == status
    assert detail in check["detail"]


@pytest.mark.parametrize("returned", ["x", "product"])
def test_a_branch_that_returns_an_outer_value(tmp_path, returned):
    original = model(
        f"""(float[2, 3] x, bool go) => (float[2, 3] y) {{
            product = Mul(x, s) total = Add(product, s)
            y = If(go)<then_branch = t() => (float[2, 3] {returned}) {{}},
                       else_branch = e() => (float[2, 3] b) {{ b = Neg(total) }}>
        }}""",
        s=np.float32([1, 2, 3]),
    )
    assert opfuse.export_atc(original, tmp_path, SOC[1]).manifest["verdicts"] == []
    x = normal(2, 3)
    [y] = run_stock(onnx.load(tmp_path / "whole_model/expanded.onnx"), {"x": x, "go": np.array(True)})
    assert_close(y, x if returned == "x" else x * np.float32([1, 2, 3]))


def test_float16_is_not_passed_on_outputs_without_a_number(tmp_path):
    undefined = model("(float[2] x) => (float[2] y) { zero = Sub(x, x) y = Div(zero, zero) }")
    with pytest.raises(opfuse.CheckFailedError, match="no output held a finite number"):
        opfuse.export_atc(undefined, tmp_path, SOC[1], precision="fp16")


def test_strict_does_not_pass_a_shard_folder_unjudged(cli):
    Path("shards").mkdir()
    assert "--strict" in cli("atc", "shards", "-o", "out", *SOC, "--strict").err


def test_weights_that_are_also_inputs_become_float16(tmp_path):
    original = model(
        "(float[2, 64] x, float[64, 64] w) => (float[2, 64] y) { y = MatMul(x, w) }", w=normal(64, 64)
    )
    assert "pass --inputs" in " ".join(opfuse.export_atc(original, tmp_path, SOC[1], precision="fp16").notes)
    expanded = onnx.load(tmp_path / "whole_model/expanded.onnx")
    assert [each.data_type for each in expanded.graph.initializer] == [onnx.TensorProto.FLOAT16]
    x = normal(2, 64)
    assert_close(run_stock(expanded, {"x": x})[0], x @ normal(64, 64), 2e-2)
