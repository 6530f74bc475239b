"""The report names where a dtype or a rank was lost, and doing what it says fuses the sites."""

import json

import pytest
from onnx import TensorProto, helper

import opfuse
from support import model, normal

SITES = " ".join(f"p{i} = Mul(h{i}, s) q{i} = Add(p{i}, s) h{i + 1} = Softmax(q{i})" for i in range(3))


def build(inputs, start, sites=SITES):
    proto = model(f"({inputs}) => (float[] h3) {{ {start} {sites} }}", s=normal(4))
    proto.opset_import.add(domain="acme", version=1)
    return proto


def report_of(proto):
    return opfuse.optimize(proto, passes=["scale"], verify=False).report


def declaration(name, shape=("rows", 4)):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


@pytest.mark.parametrize(
    ("start", "culprit", "value"),
    [
        ("u = Squeeze(x) h0 = Relu(u)", "the rank at Squeeze 'u'", "u"),
        ("u = Squeeze(x) n = Shape(u) h0 = Reshape(x, n)", "the rank at Squeeze 'u'", "u"),
        ("u = acme.Blur(x) h0 = Relu(u)", "the dtype and rank at Blur 'u'", "u"),
        ("u = acme.Blur(x) h0 = acme.Sharpen(u)", "the dtype and rank at Sharpen 'h0'", "h0"),
    ],
)
def test_the_node_is_named_once_and_its_cure_works(start, culprit, value):
    proto = build("float[N, 1, 4] x", start)
    report = report_of(proto)
    [note] = json.loads(report.to_json())["notes"]
    assert f"{culprit}, which leaves 3 sites alone" in note
    assert f"shape of '{value}' in its graph's value_info" in note
    assert str(report).count("Inference loses") == report.to_html().count("Inference loses") == 1
    proto.graph.value_info.append(declaration(value))
    cured = report_of(proto)
    assert cured.notes == []
    assert not [miss for miss in cured.declined if "unknown" in miss.reason]


def test_each_of_two_origins_is_named_with_its_own_count():
    proto = build(
        "float[] h0, float[N, 1, 4] x", "u = Squeeze(x)", SITES.replace("Softmax(q1)", "Max(q1, u)")
    )
    first, second = report_of(proto).notes
    assert first.startswith("The input 'h0' comes without its rank, which leaves 3 sites alone")
    assert "Squeeze 'u', which leaves 1 site alone" in second
    proto.graph.input[0].CopyFrom(declaration("h0"))
    assert len(report_of(proto).fused) == 2
    proto.graph.value_info.append(declaration("u"))
    assert len(report_of(proto).fused) == 3


def test_a_loss_inside_a_branch_is_found():
    branches = """h0 = If(c) <then_branch = a() => (float[] o) { u = Squeeze(x) o = Neg(u) },
        else_branch = b() => (float[] e) { e = Flatten(x) }>"""
    [note] = report_of(build("float[N, 1, 4] x, bool c", branches)).notes
    assert "Squeeze 'u'" in note


def test_a_wrong_declaration_that_discredits_the_cure_is_named():
    proto = build("float[N, 1, 4] x", "w = Neg(x) h0 = Squeeze(w)")
    proto.graph.value_info.extend([declaration("w", (7,)), declaration("h0")])
    [note] = report_of(proto).notes
    assert "To fuse: delete the wrong value_info of 'w'" in note
    del proto.graph.value_info[0]
    assert len(report_of(proto).fused) == 3


def test_a_site_that_is_declined_for_another_reason_blames_nobody():
    proto = model("(double[] x, double[4] s) => (double[] y) { p = Mul(x, s) y = Add(p, s) }")
    report = report_of(proto)
    assert report.declined
    assert report.notes == []
