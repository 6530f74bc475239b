"""A verdict for every node, and names that ATC's parser can tell apart."""

import numpy as np
import onnx
import pytest

from opfuse.ascend import fixups, registrations, verdicts
from support import normal, run_stock


def parsed(nodes, opset=17, imports=""):
    header = f'<ir_version: 8, opset_import: ["": {opset}{imports}]>'
    return onnx.parser.parse_model(f"{header} g (float[2, 1, 4] x, bool go) => (float[] y) {{ {nodes} }}")


ATTENTION = 'y = NPUPromptFlashAttention<num_heads = 1, input_layout = "BSH">(x, x, x)'


@pytest.mark.parametrize(
    ("nodes", "opset", "verdict", "said"),
    [
        ("y = Relu(x)", 17, "confirmed", ""),
        ("y = Relu(x)", 20, "refused", "export with opset 17"),
        ("y = Relu(x)", 7, "refused", "opset 7"),
        ("y = Gelu(x)", 20, "not found", "--mode=3"),
        ("y = Constant<value = float {1}>()", 23, "confirmed", ""),
        ("y = Constant<value_float = 1.0>()", 17, "refused", "`value`"),
        (ATTENTION, 16, "confirmed", ""),
        (ATTENTION, 17, "refused", "export with opset 16"),
        ("y = NPUPromptFlashAttention(x, x, x)", 16, "refused", "num_heads"),
        ("y, r = NPURmsNorm(x, x)", 17, "confirmed", ""),
        ("y, r = NPURmsNorm<epsilon = 0.00001>(x, x)", 17, "refused", "1e-6"),
        ("y = npu.NPUGeluV2(x)", 17, "confirmed", ""),
        ("y = npu.Relu(x)", 17, "not found", ""),
        ("y = other.Relu(x)", 17, "refused", "imports no opset"),
    ],
)
def test_a_verdict_follows_the_domain_the_opset_and_the_attributes(nodes, opset, verdict, said):
    [found] = verdicts.judge(parsed(nodes, opset, ', "npu": 1'))
    assert (found.node, found.verdict) == ("y", verdict)
    assert said in f"{found.reason} {found.cure}"


def test_nodes_in_branches_are_judged_and_one_cause_has_one_text():
    proto = parsed("""
        [first] t = Transpose(x)
        y = If(go) <
            then_branch = a () => (float[] p) { [second] p = Transpose(t) },
            else_branch = b () => (float[] q) { q = Relu(x) }
        >""")
    before = proto.SerializeToString()
    found = {each.node: each for each in verdicts.judge(proto)}
    assert {name: each.verdict for name, each in found.items()} == {
        "first": "refused",
        "second": "refused",
        "y": "confirmed",
        "q": "confirmed",
    }
    assert found["first"].reason == found["second"].reason
    assert proto.SerializeToString() == before


def test_the_table_spells_standard_operators_as_onnx_does():
    names = " ".join(registrations._STANDARD.values()).split()
    assert len(names) == len(set(names))
    assert [name for name in names if not onnx.defs.has(name)] == []


def test_every_node_and_output_gets_a_name_of_its_own():
    proto = parsed("""
        [x] a = Relu(x)
        [twice] b = Clip(a, "", "")
        [twice] c, "" = MaxPool<kernel_shape = [1]>(b)
        [scale] d, "", e = LayerNormalization(c, scale, "")
        f = Add(d, e)
        [Add_4] y = Neg(f)""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(normal(4), "scale"))
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    feed = {"x": normal(2, 1, 4), "go": np.array(True)}
    c = np.maximum(feed["x"], 0)
    e = 1 / np.sqrt(c.var(-1, keepdims=True) + 1e-5)
    expected = -((c - c.mean(-1, keepdims=True)) * e * normal(4) + e)
    fixups.mend_names(proto)
    nodes = proto.graph.node
    assert len({node.name for node in nodes} - {"", "x", "scale"}) == len(nodes)
    assert (nodes[1].name, nodes[5].name) == ("twice", "Add_4")
    assert [(len(node.input), len(node.output)) for node in nodes[1:4]] == [(1, 1), (1, 1), (2, 3)]
    assert all(name for node in nodes for name in node.output)
    np.testing.assert_allclose(run_stock(proto, feed)[0], expected, 1e-4)
    once = proto.SerializeToString()
    fixups.mend_names(proto)
    assert proto.SerializeToString() == once


def test_external_data_loses_its_checksum():
    proto = parsed("y = Add(x, w)")
    weight = proto.graph.initializer.add(name="w", data_location=onnx.TensorProto.EXTERNAL)
    for key in "location", "checksum", "offset", "length":
        weight.external_data.add(key=key, value="4")
    fixups.mend_names(proto)
    assert [each.key for each in weight.external_data] == ["location", "offset", "length"]
