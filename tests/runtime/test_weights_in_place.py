"""A session that edits the graph leaves the weights where they lie."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opfuse
from opfuse.core import io
from opfuse.core.io import schema
from opfuse.models import sites
from opfuse.runtime import handover
from opfuse.runtime.runner import Runner
from support import BACKENDS, assert_close, model, normal, python, run_stock, session_options

CHANNELS = 160
FEED = {"x": normal(1, CHANNELS, 12, 12)}
WEIGHT_BYTES = 4 * CHANNELS * 12 * 12


def network(seed=0):
    """The first Scale goes back to plain nodes. The second keeps its kernel, and has large weights too."""
    return model(
        f"""(float[1, {CHANNELS}, 12, 12] x) => (float[1, {CHANNELS}, 12, 12] z) {{
            h = Conv(x, w) p = Mul(h, s) y = Add(p, s) r = Abs(y) q = Mul(r, g) z = Add(q, g) }}""",
        w=normal(CHANNELS, CHANNELS, 1, 1, seed=seed) / 16,
        s=normal(CHANNELS, 1, 1),
        g=normal(CHANNELS, 12, 12, seed=seed),
    )


FUSED = opfuse.optimize(network(), verify=False).model.SerializeToString()
[EXPECTED] = run_stock(network(), FEED)


def assert_runs(session):
    assert_close(session.run(None, FEED)[0], EXPECTED, 1e-4)


def saved(folder, form="inline"):
    proto, path = onnx.load_from_string(FUSED), folder / "m.onnx"
    folder.mkdir(exist_ok=True)
    if form == "unmarked":
        proto.ClearField("metadata_props")
    if form == "constants":
        for tensor in proto.graph.initializer:
            proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        proto.graph.ClearField("initializer")
    onnx.save(proto, path, save_as_external_data=form == "external", location="m.bin")
    return path


@pytest.fixture
def handed(monkeypatch):
    """What ONNX Runtime was asked to load."""
    models, load = [], onnxruntime.InferenceSession.__init__

    def spy(self, source, *arguments, **keywords):
        models.append(source if isinstance(source, bytes) else Path(source).read_bytes())
        load(self, source, *arguments, **keywords)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", spy)
    return models


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["inline", "unmarked", "constants", "external"])
@pytest.mark.parametrize("is_cached", [False, True])
def test_onnx_runtime_gets_the_graph_alone(tmp_path, monkeypatch, handed, backend, form, is_cached):
    path = saved(tmp_path / "snapshot", form)
    if is_cached:  # as Hugging Face keeps a model
        (tmp_path / "blobs").mkdir()
        for index, file in enumerate(list(path.parent.iterdir())):
            file.symlink_to(file.rename(tmp_path / "blobs" / str(index)))
    if handover.HAS_FOLDER_SETTING:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    written = {each: each.stat().st_mtime_ns for each in (tmp_path, *tmp_path.rglob("*"))}
    assert_runs(opfuse.InferenceSession(path, backend=backend))
    [graph] = handed
    assert len(graph) < WEIGHT_BYTES / 4
    assert {each: each.stat().st_mtime_ns for each in (tmp_path, *tmp_path.rglob("*"))} == written


def test_options_serve_models_in_other_folders_and_nothing_is_printed(tmp_path, capfd):
    options = session_options()
    for name in "ab":
        session = opfuse.InferenceSession(saved(tmp_path / name), options)
        assert_runs(session)
    onnx.save(network(), plain := tmp_path / "plain.onnx", save_as_external_data=True)
    for each in options, session.get_session_options():
        assert_runs(onnxruntime.InferenceSession(plain, each))
    assert capfd.readouterr().err == ""


def test_a_session_outlives_its_file(tmp_path):
    session = opfuse.InferenceSession(path := saved(tmp_path))
    opfuse.optimize(network(seed=1), verify=False).save(path)
    assert_runs(session)
    path.unlink()
    assert_runs(session)


def test_a_file_that_is_replaced_meanwhile_is_refused(tmp_path, monkeypatch):
    path, pack = saved(tmp_path), handover.pack

    def replace_then_pack(*arguments):
        saved(tmp_path / "other").replace(path)
        return pack(*arguments)

    monkeypatch.setattr(handover, "pack", replace_then_pack)
    with pytest.raises(opfuse.OpfuseError, match="changed while it was being opened"):
        opfuse.InferenceSession(path)


def test_the_optimized_model_holds_its_own_weights(tmp_path):
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    opfuse.InferenceSession(path := saved(tmp_path), options)
    path.unlink()
    assert_runs(onnxruntime.InferenceSession(tmp_path / "optimized.onnx"))


@pytest.mark.parametrize("location", ["../m.bin", "{folder}/m.bin"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    proto = onnx.load(saved(tmp_path, "external"), load_external_data=False)
    for entry in (each for tensor in proto.graph.initializer for each in tensor.external_data):
        entry.value = entry.value.replace("m.bin", location.format(folder=tmp_path))
    (path := saved(tmp_path / "inner")).write_bytes(proto.SerializeToString())
    with pytest.raises(opfuse.OpfuseError, match="outside the model's folder"):
        opfuse.InferenceSession(path)


@pytest.mark.parametrize("padding", range(4))
def test_weights_need_no_alignment(tmp_path, padding):
    head = sites.head_and_loss(64, 512)
    feed = {
        each.name: np.ones([dim.dim_value or 3 for dim in each.type.tensor_type.shape.dim], dtype)
        for each in head.graph.input
        for dtype in [onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)]
    }
    for original, inputs in (network(), FEED), (head, feed):
        fused = opfuse.optimize(original, verify=False).model
        fused.doc_string = "x" * padding
        onnx.save(fused, path := tmp_path / f"{len(inputs)}.onnx")
        [got, *_] = Runner.of(io.serialize(io.load(path)))(inputs).values()
        assert_close(got, run_stock(original, inputs)[0], 1e-4)


def test_the_protobuf_classes_are_onnxs_whichever_is_imported_first():
    assert schema.ModelProto is onnx.ModelProto
    code = "from opfuse.core.io import schema; import onnx; print(schema.ModelProto is onnx.ModelProto)"
    assert python("-c", code).stdout.strip() == "True"
