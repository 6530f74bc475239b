"""Files that are no models, models in unusual clothes, and models beyond the limits."""

import io
import pickle
import zipfile

import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

import opfuse
from opfuse.core import wire
from opfuse.core.graph import limits
from opfuse.core.io import protos
from opfuse.models import sites, tiny_lm
from support import affine_model, assert_same, model, normal


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (zipped("archive/data.pkl"), "PyTorch checkpoint"),
        (pickle.dumps({}, 2), "PyTorch checkpoint"),
        (b"\x14\0\0\0ORTM\0\0", ".ort format"),
        (b'\x10\0\0\0\0\0\0\0{"w":', "safetensors"),
        (b"Entry not found", "none of ONNX's text formats"),
        (b"<ir_version: 8> g () => () {" + b"a = If(c) <then_branch = g () => () {" * 9999, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_file_really_is(tmp_path, content, cause):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(opfuse.OpfuseError, match=f"model.onnx: .*{cause}"):
        opfuse.optimize(path)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("name", ["模型 1.ONNX", "m.onnxtxt", "m.textproto", "m.json"])
def test_names_and_text_formats(tmp_path, name):
    onnx.save(affine_model(), tmp_path / name)
    result = opfuse.optimize(tmp_path / name)
    assert result.report.verification.scope == "model"
    result.save(tmp_path / f"out {name}")
    assert_same(affine_model(), onnx.load(tmp_path / f"out {name}"), {"x": normal(2, 3, 4)})


def test_a_cache_whose_files_are_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(sites.affine((2, 999), (999,)), blobs / "a1", save_as_external_data=True, location="model.data")
    (blobs / "model.data").rename(blobs / "b2")
    (snapshot / "model.onnx").symlink_to("../../blobs/a1")
    (snapshot / "model.data").symlink_to("../../blobs/b2")
    verdict = opfuse.optimize(snapshot / "model.onnx").report.verification
    assert (verdict.status, verdict.scope) == ("passed", "model")


def nested(depth):
    proto = model("(bool c, float[2] x) => (float[2] y) { y = Neg(x) }")
    graph = proto.graph
    for level in range(depth):
        node = graph.node[0]
        node.op_type, node.input[0] = "If", "c"
        for name in "else_branch", "then_branch":
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = name
            graph.node.add(op_type="Neg", input=["x"], output=[f"{name}{level}"])
            graph.output.add(name=f"{name}{level}")
    return proto


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 60])
def test_nesting_has_a_limit(depth):
    assert opfuse.optimize(nested(limits.MAX_NESTING)).model.graph.node[0].op_type == "If"
    for source in nested(depth), nested(depth).SerializeToString():
        with pytest.raises(opfuse.OpfuseError, match="nested more than"):
            opfuse.optimize(source)


@pytest.mark.parametrize(("last", "cause"), [("Neg", "more than 1000000 nodes"), ("lib.F0", "calls itself")])
def test_functions_that_multiply_or_recurse(last, cause):
    proto = model("(float[2] x) => (float[2] y) { y = lib.F0(x) }")
    for level in range(25):
        call = f"lib.F{level + 1}" if level < 24 else last
        header = f'<domain: "lib", opset_import: ["" : 18, "lib" : 1]> F{level} (a) => (r)'
        proto.functions.append(onnx.parser.parse_function(f"{header} {{ t = {call}(a) r = {call}(t) }}"))
    with pytest.raises(opfuse.OpfuseError, match=cause):
        opfuse.optimize(proto)


def test_a_long_chain_needs_no_recursion():
    body = " ".join(f"p{i} = Mul(h{i}, s) h{i + 1} = Add(p{i}, s)" for i in range(1500))
    original = model(f"(float[N, 4] h0) => (float[N, 4] h1500) {{ {body} }}", s=normal(4))
    assert len(opfuse.optimize(original, verify=False).report.fused) == 1500


def test_the_same_bytes_every_time_and_on_a_second_pass(tmp_path):
    for name in "ab":
        opfuse.optimize(tiny_lm.build(), verify=False).save(tmp_path / name)
    again = opfuse.optimize(tmp_path / "a", verify=False)
    again.save(tmp_path / "c")
    assert not again.report.fused
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() == (tmp_path / "c").read_bytes()


SEED = sites.head_and_loss(2, 3).SerializeToString() + affine_model().SerializeToString()
mutations = st.lists(
    st.tuples(st.integers(0, len(SEED)), st.integers(0, 3), st.binary(max_size=3)), max_size=3
)


@settings(max_examples=1500)
@given(mutations)
def test_the_weight_skipping_reader_agrees_with_protobuf(edits):
    data = SEED
    for position, length, inserted in edits:
        data = data[:position] + inserted + data[position + length :]

    def by_skipping():
        proto = onnx.ModelProto.FromString(wire.without_weights(data, 8))
        for tensor in protos.tensors(proto):
            place = protos.external_entries(tensor)
            if place.get("location") == wire.OWN_FILE:
                protos.make_inline(tensor, data[int(place["offset"]) :][: int(place["length"])])
        return proto

    def outcome(parse):
        try:
            return parse().SerializeToString()
        except (DecodeError, wire.WireError):
            return None

    assert outcome(by_skipping) == outcome(lambda: onnx.ModelProto.FromString(data))
