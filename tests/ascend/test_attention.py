import json
import math
import runpy

import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir
import pytest

import opfuse
from opfuse.core.graph.facts import Facts
from opfuse.core.operators.operator import OPERATORS, Family
from opfuse.hardware.forms import ChipForm
from support import assert_close, model, normal, operators, run_node, run_stock

ATTENTION, FLASH = OPERATORS["Attention"], OPERATORS["PromptFlashAttention"]
A2, P310 = "Ascend910B3", "Ascend310P3"
BSND = dict.fromkeys(("query_layout", "key_layout", "value_layout", "output_layout"), "BSND")
SAME = ("B, 4, S, 16",) * 3


def attention(*shapes, dtype="float16", **attributes):
    """One hand-written node. A shape is text, or None for an absent input."""
    names = [slot.name if shape else "" for slot, shape in zip(ATTENTION.inputs, shapes, strict=False)]
    inputs = (f"{'bool' if n == 'mask' else dtype}[{s}] {n}" for n, s in zip(names, shapes, strict=True) if s)
    made = model(f"({', '.join(inputs)}) => ({dtype}[?, ?, ?, ?] y) {{ y = ai.opfuse.Attention(query) }}")
    made.graph.node[0].CopyFrom(
        onnx.helper.make_node("Attention", names, ["y"], "n", domain="ai.opfuse", **attributes)
    )
    return made


def run_form(form, arrays):
    """Standard nodes in ONNX's reference evaluator, and the chip's operator by its NumPy function."""
    known = dict(zip(form.inputs, arrays, strict=True))
    for node in form.nodes:
        operands = [
            None if v is None else known[v] if v in known else v.const_value.numpy() for v in node.inputs
        ]
        if node is form.call.node:
            [known[node.outputs[0]]] = FLASH(*operands, **form.call.attributes)
            continue
        names = [f"x{index}" for index in range(len(operands))]
        proto = onnx.helper.make_node(
            node.op_type, names, ["y"], **{k: a.value for k, a in node.attributes.items()}
        )
        evaluator = onnx.reference.ReferenceEvaluator(proto, opsets={"": 18})
        [known[node.outputs[0]]] = evaluator.run(None, dict(zip(names, operands, strict=True)))
    return known[form.outputs[0]]


def visible(*shape):
    mask = normal(*shape) > 0
    mask.reshape(-1, shape[-1])[0] = False
    return mask


def minus_infinity(*shape):
    return np.where(visible(*shape), normal(*shape, seed=9), np.float32(-np.inf))


@pytest.mark.parametrize(
    ("queries", "terms", "attributes", "written"),
    [
        (3, [], {}, ("BNSD", 0, 0)),
        (3, [normal(2, 1, 1, 5)], {"output_layout": "BSND"}, ("BNSD_BSND", 0, 0)),
        (3, [normal(4, 3, 5)], {**BSND, "heads_per_key": 2, "causal": "top_left"}, ("BSND", 2, 0)),
        (3, [], {"causal": "bottom_right", "key_layout": "SBND", "output_layout": "NSBD"}, ("BNSD", 3, 0)),
        (7, [], {"causal": "bottom_right", "nan_to_zero": True}, ("BNSD", 3, 2)),
        (3, [None, visible(2, 1, 1, 5)], {"nan_to_zero": True, "heads_per_key": 4}, ("BNSD", 1, 2)),
        (3, [minus_infinity(3, 5)], {"nan_to_zero": True}, ("BNSD", 1, 2)),
        (
            3,
            [None, visible(3, 5), normal(5)],
            {"nan_to_zero": True, "causal": "bottom_right"},
            ("BNSD", 1, 2),
        ),
    ],
)
def test_the_chips_form_gives_attentions_results(queries, terms, attributes, written):
    given = ATTENTION.complete({"scale": 0.3, **attributes})

    def operand(name, heads, length):
        sizes = {"B": 2, "N": heads, "S": length, "D": 8}
        return normal(*(sizes[axis] for axis in given[f"{name}_layout"]), seed=ord(name[0]))

    key_heads = 4 // given["heads_per_key"]
    arrays = ATTENTION.padded(
        [operand("query", 4, queries), operand("key", key_heads, 5), operand("value", key_heads, 5), *terms]
    )
    facts = [None if each is None else Facts.of_array(each) for each in arrays]
    form = ChipForm(ATTENTION, Family.A2, facts, given)
    assert tuple(map(form.call.attributes.get, ("input_layout", "sparse_mode", "inner_precise"))) == written
    assert_close(run_form(form, arrays), ATTENTION(*arrays, **given)[0])


def test_the_310p_gets_a_whole_causal_mask_and_an_a2_the_triangle():
    arrays = ATTENTION.padded([normal(1, 2, 16, 8, seed=seed) for seed in range(3)])
    facts = [None if each is None else Facts.of_array(each) for each in arrays]
    given = ATTENTION.complete({"causal": "top_left"})
    for family, side in (Family.INFERENCE, 16), (Family.A2, 2048):
        form = ChipForm(ATTENTION, family, facts, given)
        assert_close(run_form(form, arrays), ATTENTION(*arrays, **given)[0])
        form.outputs = [form.call.inputs[4]]
        assert np.array_equal(run_form(form, arrays).reshape(side, side), np.triu(np.ones((side, side)), 1))


@pytest.mark.parametrize(
    ("attributes", "seen"),
    [
        ({"sparse_mode": 0, "pre_tokens": 1, "next_tokens": 1}, ["0100", "0110"]),
        ({"sparse_mode": 1}, ["0111", "0111"]),
        ({"sparse_mode": 2}, ["1000", "1100"]),
        ({"sparse_mode": 3}, ["1110", "1111"]),
        ({"sparse_mode": 4, "pre_tokens": 1}, ["0110", "0011"]),
    ],
)
def test_the_keys_that_each_sparse_mode_sees(attributes, seen):
    """With equal scores and one-hot values, the result shows them. The padded mask hides the first key."""
    hidden = (
        np.arange(32) == np.zeros((1, 2, 1)) if attributes["sparse_mode"] < 2 else ~np.tri(2048, dtype=bool)
    )
    eye = np.eye(4, dtype=np.float32)[None]
    arrays = np.zeros((1, 2, 4), np.float32), eye, eye, None, hidden
    expected = np.float32([[list(map(int, row)) for row in seen]])
    expected /= expected.sum(2, keepdims=True)
    for backend in "python", "portable":
        [y] = run_node(backend, FLASH.name, arrays, [np.float32], num_heads=1, **attributes)
        assert_close(y, expected)


@pytest.mark.parametrize(
    ("soc", "shapes", "attributes", "reason"),
    [
        (A2, SAME, {"dtype": "float"}, "no Attention for float32"),
        (P310, SAME, {"dtype": "bfloat16"}, "no Attention for bfloat16"),
        ("Ascend950PR_9579", SAME, {}, "has no Attention operator"),
        (A2, SAME, {"softcap": 30.0}, "no soft cap"),
        (A2, SAME, {"scale": math.inf}, "finite scale"),
        (A2, (*SAME[:2], "B, 4, S, 32"), {}, "value heads of another size"),
        (A2, ("B, N, S, 16",) * 3, {}, "fixed head count"),
        (A2, ("1, 4, S, 16", *SAME[1:]), {}, "one batch size"),
        (A2, ("B, 1, S, 16",) * 3, {"heads_per_key": 2}, "a query head for each key head"),
        (A2, (*SAME, "C, 1, S, S"), {}, "does not broadcast"),
        (A2, (*SAME, "S, S", None, "S"), {}, "takes one bias"),
        (A2, (*SAME, None, "S, S"), {}, "the model gives NaN"),
        (A2, (*SAME, None, "S, S"), {"mask_value": -1e4, "nan_to_zero": 1}, "averages the values"),
        (A2, (SAME[0], "B, 4, T, 16", "B, 4, T, 16"), {"causal": "bottom_right"}, "the model gives NaN"),
        (A2, (*SAME, None, "4, S, S"), {"nan_to_zero": 1}, "one mask for all heads"),
        (A2, ("B, 4, S, 8",) * 3, {}, "16 divides the head size, which is 8"),
        (A2, ("129, 4, S, 8",) * 3, {"dtype": "bfloat16"}, "128 sequences"),
        (A2, ("B, 257, S, 16",) * 3, {}, "256 heads"),
        (A2, ("B, 4, S, 528",) * 3, {}, "512 elements"),
        (A2, ("B, 65, S, 16", "B, 1, S, 16", "B, 1, S, 16"), {}, "64 query heads"),
        (P310, (*SAME, "S, S"), {}, "no bias"),
        (P310, (SAME[0], "B, 2, S, 16", "B, 2, S, 16"), {"heads_per_key": 2}, "no grouped heads"),
        (P310, (*SAME, None, "S, S"), {"nan_to_zero": 1}, "unreliable"),
        (P310, SAME, {"causal": "top_left"}, "multiple of 16"),
        (P310, ("129, 4, S, 16",) * 3, {}, "128 sequences"),
    ],
)
def test_a_limit_is_the_reason_for_standard_nodes(soc, shapes, attributes, reason):
    result = opfuse.optimize(attention(*shapes, **attributes), soc, passes=[], verify=False)
    assert "Attention" not in operators(result.model)
    [miss] = result.report.declined
    assert reason in miss.reason


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_files_of_a_causal_node_with_grouped_heads(tmp_path):
    keys = "B, S, 2, 16"
    source = attention("B, S, 4, 16", keys, keys, scale=0.25, causal="top_left", heads_per_key=2, **BSND)
    export = opfuse.export_atc(source, tmp_path, A2, {"B": 2, "S": (1, 64)})
    files = {path.relative_to(tmp_path).as_posix(): strict_json(path) for path in tmp_path.rglob("*.json")}
    [entry] = files["ops.json"]
    assert entry["op"] == "PromptFlashAttention"
    assert [each["shape"] for each in entry["input_desc"]] == [
        *([2, -1, 4, 16], [2, -1, 2, 16], [2, -1, 2, 16], [], [2048, 2048]),
        *[[]] * 7,
    ]
    assert opfuse.check_atc(tmp_path / "ops.json", A2).findings == []
    assert "no grouped heads" in str(opfuse.check_atc(tmp_path / "ops.json", P310).errors[0])

    [node] = export.manifest["nodes"]
    assert (node["node"], node["stands_for"], node["after"]) == ("n", "Attention", [])
    assert node["aclnn"]["calls"][0] == (
        f"aclnnPromptFlashAttentionV3GetWorkspaceSize(query, key, value, nullptr, attenMask, {'nullptr, ' * 7}"
        '4, 0.25, 2147483647, 2147483647, "BSND", 2, 2, 0, attentionOut, &workspaceSize, &executor)'
    )
    arguments = {each["name"]: each for each in node["aclnn"]["arguments"]}
    assert (arguments["scaleValue"]["type"], arguments["attentionOut"]["tensor"]) == ("double", "y")
    assert node["before"][-1].startswith(f"'{arguments['attenMask']['tensor']}' = Greater(")

    [case] = files["msopst/PromptFlashAttention_case.json"]
    arrays = {
        each["name"]: np.fromfile(tmp_path / "msopst" / each["value"], each["type"][0]).reshape(each["shape"])
        for each in case["input_desc"][:5]
    }
    expect = tmp_path / "msopst/expect_PromptFlashAttention.py"
    assert "opfuse" not in expect.read_text()
    [y] = runpy.run_path(expect)["expect"](
        **{name: {"value": array} for name, array in arrays.items()},
        **{each["name"]: each["value"] for each in case["attr"]},
    )
    feed = {name: arrays[name] for name in ("query", "key", "value")}
    assert_close(y, opfuse.InferenceSession(source).run(None, feed)[0], 2e-3)

    written = {path.name for path in (tmp_path / "whole_model").iterdir()}
    assert written == {"expanded.onnx", "built_in.onnx", "compile.sh"}
    assert_close(run_stock(tmp_path / "whole_model/expanded.onnx", feed)[0], y, 5e-3)


@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_the_whole_model_multiplies_in_16_bits_and_scales_first(tmp_path, softcap):
    opfuse.export_atc(attention(*SAME, scale=0.25, softcap=softcap), tmp_path, P310)
    whole = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "whole_model/expanded.onnx"))
    graph = ir.from_proto(whole).graph
    products = [node for node in graph if node.op_type == "MatMul"]
    assert [node.outputs[0].dtype for node in products] == [ir.DataType.FLOAT16] * 2
    assert products[0].inputs[0].producer().inputs[0].producer().op_type == "Mul"


def test_a_range_beyond_a_limit_is_not_deployable(tmp_path):
    export = opfuse.export_atc(attention(*SAME), tmp_path, P310, {"B": (1, 129)}, whole_model=False)
    [node] = export.manifest["nodes"]
    assert (export.entries, node["status"]) == ([], "not deployable")
    assert "128 sequences" in node["reason"]


@pytest.mark.parametrize(
    ("place", "change", "message", "is_error"),
    [
        (("attr", 6), {"value": 2}, "atten_mask of [2048, 2048]", True),
        (("attr", 0), {"value": 8}, "not 8 heads", True),
        (("input_desc", 3), {"shape": [2, 1, 16, 16]}, "pse_shift must be [2 or 1, 4, 16, 16]", True),
        (("input_desc", 4), {"shape": [2, 1, 1, 16]}, "atten_mask must be [2 or 1, 1, 16, 16]", True),
        (("input_desc", 5), {"format": "ND", "type": "int64", "shape": [2]}, "actual_seq_lengths", False),
    ],
)
def test_the_checker_knows_the_prototype(tmp_path, place, change, message, is_error):
    source = attention(*SAME, "S", "B, 1, 1, S", nan_to_zero=1)
    [entry] = opfuse.export_atc(source, tmp_path, A2, {"B": 2, "S": 16}, whole_model=False).entries
    entry[place[0]][place[1]].update(change)
    (tmp_path / "ops.json").write_text(json.dumps([entry]))
    [finding] = opfuse.check_atc(tmp_path / "ops.json", A2).findings
    assert message in finding.message
    assert finding.is_error == is_error


def test_the_pass_keeps_a_site_that_the_chip_runs_and_gives_a_hint_for_another(tmp_path):
    def spelled_out(dtype):
        operands = ", ".join(f"{dtype}[B, 4, S, 16] {name}" for name in "qkv")
        return model(f"""({operands}, {dtype}[B, 1, 1, S] bias) => ({dtype}[B, 4, S, 16] y) {{
            t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) a = Add(s, bias) p = Softmax(a) y = MatMul(p, v)
        }}""")

    assert operators(opfuse.optimize(spelled_out("float16"), A2, verify=False).model) == {"Attention": 1}
    for dtype, soc, hint in ("float", A2, "float16 or bfloat16"), ("float16", P310, "A2 or A3"):
        [node] = opfuse.export_atc(spelled_out(dtype), tmp_path, soc, whole_model=False).manifest["nodes"]
        assert (node["op"], node["status"]) == ("Attention", "not deployable")
        assert hint in node["hint"]
