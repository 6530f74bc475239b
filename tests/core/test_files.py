import errno
import hashlib
from unittest.mock import ANY

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opfuse
from opfuse.core.io import blobs
from support import BACKENDS, affine_model, assert_close, fuse, model, normal, run_stock

X = {"x": normal(2, 3, 4)}
WIDE_X = {"x": normal(2, 64)}


def wide_model():
    """Its matrix is large enough to be left on disk while the model is rewritten."""
    return model(
        "(float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w) p = Mul(h, s) q = Add(p, s) y = MatMul(q, v) }",
        w=normal(64, 400),
        v=normal(400, 64),
        s=normal(1, 400),
    )


def save_external(path, location="weights.bin"):
    path.parent.mkdir(exist_ok=True, parents=True)
    onnx.save(wide_model(), path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def assert_is_the_wide_model(path):
    onnx.checker.check_model(path)
    assert_close(run_stock(path, WIDE_X)[0], run_stock(wide_model(), WIDE_X)[0])


def test_metadata_survives():
    original = affine_model()
    original.doc_string, original.domain, original.model_version = "about", "org.example", 7
    original.producer_name, original.graph.doc_string = "exporter", "graph"
    helper.set_model_props(original, {"licence": "MIT"})
    original.graph.output[0].doc_string = "result"
    original.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    fused = fuse(original, X).model
    for field in "doc_string", "domain", "model_version", "producer_name":
        assert getattr(fused, field) == getattr(original, field)
    assert [(each.key, each.value) for each in fused.metadata_props] == [
        ("licence", "MIT"),
        ("opfuse.ready_for_cpu", "1"),
        ("opfuse.weights", ANY),
    ]
    for field in "doc_string", "name", "input", "output":
        assert getattr(fused.graph, field) == getattr(original.graph, field)


def test_sparse_tensors_and_map_outputs_survive():
    original = model(
        """(float[N, 3] x) => (float[N, 3] y, seq(map(int64, float)) z) {
            p = Mul(x, s) a = Add(p, s) t = Add(a, thin) y = Add(t, also)
            z = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2, 3]>(y) }""",
        s=normal(3),
    )
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.float32([5]), "thin"), numpy_helper.from_array(np.int64([1])), [3]
    )
    original.graph.sparse_initializer.append(sparse)
    original.graph.node.insert(0, helper.make_node("Constant", [], ["also"], sparse_value=sparse))
    result = opfuse.optimize(original)
    assert (len(result.report.fused), result.report.verification.status) == (1, "passed")
    assert list(result.model.graph.sparse_initializer) == [sparse]
    assert result.model.graph.node[0].attribute == original.graph.node[0].attribute
    assert result.model.graph.output == original.graph.output


def test_a_model_with_training_graphs_is_left_whole():
    original = affine_model()
    original.training_info.add().algorithm.name = "step"
    result = opfuse.optimize(original)
    assert not result.report.fused
    assert (result.model.training_info, list(result.model.metadata_props)) == (original.training_info, [])


def test_ir3_weights_stay_weights():
    original = affine_model()
    original.ir_version, original.opset_import[0].version = 3, 7
    original.graph.input.extend(helper.make_tensor_value_info(name, 1, [3, 1]) for name in "sb")
    assert [value.name for value in fuse(original, X).model.graph.input] == ["x"]
    untouched = opfuse.optimize(original, passes=[]).model
    assert (untouched.ir_version, untouched.graph.input) == (3, original.graph.input)


def test_inline_weights_stay_inline_even_over_the_input(tmp_path):
    onnx.save(wide_model(), path := tmp_path / "model.onnx")
    result = opfuse.optimize(path)
    result.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_is_the_wide_model(path)
    assert onnx.load(path) == result.model


@pytest.mark.parametrize("destination", ["a/model.onnx", "a/other.onnx", "b/模型 2.onnx"])
@pytest.mark.parametrize("location", ["weights.bin", "model.onnx.data", "other.onnx.data"])
def test_external_data_follows_the_model(tmp_path, destination, location):
    source = save_external(tmp_path / "a" / "model.onnx", location)
    opfuse.optimize(source).save(tmp_path / destination)
    assert (tmp_path / destination).stat().st_size < 10_000
    assert_is_the_wide_model(tmp_path / destination)
    assert_is_the_wide_model(source)


def test_the_model_property_holds_its_weights_and_save_sees_changes_to_it(tmp_path):
    result = opfuse.optimize(save_external(tmp_path / "model.onnx"))
    assert_close(run_stock(result.model, WIDE_X)[0], run_stock(wide_model(), WIDE_X)[0])
    result.model.doc_string = "edited"
    result.save(path := tmp_path / "out.onnx")
    assert onnx.load(path).doc_string == "edited"
    assert_is_the_wide_model(path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_session_on_external_data_leaves_no_files(tmp_path, backend):
    opfuse.optimize(save_external(tmp_path / "model.onnx")).save(path := tmp_path / "out" / "fused.onnx")
    session = opfuse.InferenceSession(path, backend=backend)
    assert_close(session.run(None, WIDE_X)[0], run_stock(wide_model(), WIDE_X)[0])
    assert sorted(each.name for each in path.parent.iterdir()) == ["fused.onnx", "fused.onnx.data"]


def test_weights_overwritten_after_loading_are_noticed(tmp_path):
    onnx.save(wide_model(), path := tmp_path / "model.onnx")
    result = opfuse.optimize(path)
    path.write_bytes(b"something else")
    with pytest.raises(opfuse.OpfuseError, match="overwritten"):
        result.save(tmp_path / "out.onnx")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("keep", [0, 10, 5000])
def test_a_file_that_is_cut_short(tmp_path, keep):
    (path := tmp_path / "model.onnx").write_bytes(wide_model().SerializeToString()[:keep])
    with pytest.raises(opfuse.OpfuseError, match=r"model\.onnx: .*(empty|cut short)"):
        opfuse.optimize(path)


def test_a_weight_that_is_cut_short():
    original = wide_model()
    original.graph.initializer[0].raw_data = bytes(4)
    with pytest.raises(opfuse.OpfuseError, match="does not fit its shape"):
        opfuse.optimize(original)


def test_missing_external_data_is_named(tmp_path):
    source = save_external(tmp_path / "model.onnx")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(opfuse.OpfuseError, match=r"weights\.bin"):
        opfuse.optimize(source)


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("output", ["model.onnx", "earlier.onnx"])
def test_a_write_that_breaks_off_loses_nothing(tmp_path, monkeypatch, fault, output):
    result = opfuse.optimize(save_external(tmp_path / "model.onnx"), verify=False)
    result.save(tmp_path / "earlier.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def break_off(_):
        yield b"the first part"
        raise fault

    monkeypatch.setattr(blobs.FileRange, "chunks", break_off)
    with pytest.raises((opfuse.OpfuseError, KeyboardInterrupt)):
        result.save(tmp_path / output)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def stored_in(path, array, **entries):
    """A tensor called `w` whose data is that file."""
    path.write_bytes(array.tobytes())
    tensor = onnx.TensorProto(name="w", data_type=1, dims=array.shape, data_location=1)
    for key, value in {"location": path.name, **entries}.items():
        tensor.external_data.add(key=key, value=value)
    return tensor


def save_with_weight(path, tensor):
    proto = model("(float[300] x) => (float[300] y) { y = Add(x, w) }")
    proto.graph.initializer.append(tensor)
    onnx.save(proto, path)
    return path


def test_a_colon_in_a_data_files_name_is_no_drive(tmp_path):
    source = save_with_weight(tmp_path / "m.onnx", stored_in(tmp_path / "w:0", normal(300)))
    assert opfuse.optimize(source).model.graph.initializer[0].raw_data == normal(300).tobytes()


def test_a_checksum_is_held_against_its_file(tmp_path):
    checksum = hashlib.sha1(normal(300).tobytes()).hexdigest().upper()
    source = save_with_weight(tmp_path / "m.onnx", stored_in(tmp_path / "w", normal(300), checksum=checksum))
    assert opfuse.optimize(source).model.graph.initializer[0].raw_data == normal(300).tobytes()
    (tmp_path / "w").write_bytes(bytes(1200))
    with pytest.raises(opfuse.OpfuseError, match="'w' does not match its checksum"):
        opfuse.optimize(source)


def test_a_functions_default_tensor_moves_with_the_model(tmp_path):
    proto = model("(float[300] x) => (float[300] y) { y = lib.Plus(x) }")
    header = '<domain: "lib", opset_import: ["" : 18]> Plus (a) => (b)'
    function = onnx.parser.parse_function(
        header + "{ k = Constant<value: tensor = @amount>() b = Add(a, k) }"
    )
    function.attribute_proto.append(helper.make_attribute("amount", stored_in(tmp_path / "w", normal(300))))
    proto.functions.append(function)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    opfuse.optimize(tmp_path / "m.onnx").save(tmp_path / "away" / "m.onnx")
    [default] = onnx.load(tmp_path / "away" / "m.onnx").functions[0].attribute_proto
    assert default.t.raw_data == normal(300).tobytes()


def test_weights_start_on_pages(tmp_path):
    opfuse.optimize(save_external(tmp_path / "m.onnx"), verify=False).save(tmp_path / "out.onnx")
    weights = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    offsets = [int(each.value) for weight in weights for each in weight.external_data if each.key == "offset"]
    assert len(offsets) > 2
    assert {offset % 4096 for offset in offsets} == {0}


@pytest.mark.parametrize("shape", [["other", 3, 4], None])
def test_an_input_that_is_also_an_output_keeps_both_declarations(shape):
    original = affine_model()
    original.graph.output.append(helper.make_tensor_value_info("x", 1, shape, "as it came"))
    result = opfuse.optimize(original)
    assert result.report.fused
    assert (result.model.graph.input, result.model.graph.output) == (
        original.graph.input,
        original.graph.output,
    )
