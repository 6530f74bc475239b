"""The session takes the options, files and feeds that ONNX Runtime's takes."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opfuse
from opfuse.core.operators.operator import OPERATORS
from opfuse.runtime import session as session_module
from support import BACKENDS, BF16, assert_close, model, normal, operators, run_stock, session_options

CPU = ["CPUExecutionProvider"]
FOLDER_SETTING = "session.model_external_initializers_file_folder_path"
FEED = {"x": normal(2, 20, 2, 2)}
WEIGHTS = {"w": normal(20, 20, 1, 1), "s": normal(20, 1, 1), "g": normal(2), "b": normal(2, seed=1)}
# Fusing keeps the names of these.
SUPPLIED = {name: WEIGHTS[name] + 1 for name in "wgb"}


def network(weights):
    """One Scale that a session hands over as plain nodes, and one that it keeps."""
    return model(
        """(float[N, 20, 2, 2] x) => (float[N, 20, 2, 2] z) {
            h = Conv(x, w) p = Mul(h, s) y = Add(p, s) r = Abs(y) q = Mul(r, g) z = Add(q, b) }""",
        **weights,
    )


FUSED = opfuse.optimize(network(WEIGHTS), verify=False).model.SerializeToString()


def assert_runs(session, weights=WEIGHTS):
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert not session.get_overridable_initializers()
    assert_close(session.run(None, FEED)[0], run_stock(network(weights), FEED)[0], 1e-4)


def profiled(folder):
    options = session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return options


def ran_a_kernel(session):
    assert_runs(session)
    events = json.loads(Path(session.end_profiling()).read_text())
    return any(event["args"]["op_name"] == "Scale" for event in events if event["cat"] == "Node")


def saved_apart(folder, marked=True):
    proto = onnx.load_from_string(FUSED)
    if not marked:
        proto.ClearField("metadata_props")
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="m.bin", size_threshold=0)
    return folder / "m.onnx"


def forms(path):
    return path, path.read_bytes(), onnx.load(path, load_external_data=False)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("on_disk", [True, False])
@pytest.mark.parametrize("marked", [True, False])
def test_external_initializers_in_the_options_win(tmp_path, monkeypatch, backend, on_disk, marked):
    path = saved_apart(tmp_path, marked)
    monkeypatch.chdir(tmp_path)
    if not on_disk:
        (tmp_path / "m.bin").unlink()
    stored = onnx.load_from_string(FUSED).graph.initializer
    arrays = {each.name: onnx.numpy_helper.to_array(each).copy() for each in stored} | SUPPLIED
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in arrays.values()]
    options, files = session_options(), set(tmp_path.iterdir())
    options.add_external_initializers(list(arrays), values)
    for source in forms(path):
        assert_runs(opfuse.InferenceSession(source, options, backend), WEIGHTS | SUPPLIED)
    assert set(tmp_path.iterdir()) == files


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_shared_initializer_reaches_a_fused_node(backend):
    options, value = session_options(), onnxruntime.OrtValue.ortvalue_from_numpy(SUPPLIED["g"])
    options.add_initializer("g", value)
    assert_runs(opfuse.InferenceSession(FUSED, options, backend), {**WEIGHTS, "g": SUPPLIED["g"]})


@pytest.mark.skipif(
    not hasattr(onnxruntime.SessionOptions, "add_external_initializers_from_files_in_memory"),
    reason="this ONNX Runtime has neither option",
)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("in_memory", [True, False])
def test_data_files_may_be_in_memory_or_in_another_folder(tmp_path, backend, in_memory):
    path, options = saved_apart(tmp_path), session_options()
    data = (tmp_path / "m.bin").read_bytes()
    (tmp_path / "weights").mkdir()
    (tmp_path / "m.bin").rename(tmp_path / "weights" / "m.bin")
    if in_memory:
        options.add_external_initializers_from_files_in_memory(["m.bin"], [data], [len(data)])
    else:
        options.add_session_config_entry(FOLDER_SETTING, str(tmp_path / "weights"))
    for source in forms(path)[0 if in_memory else 1 :]:  # the folder is a setting for models without a path
        assert_runs(opfuse.InferenceSession(source, options, backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_data_file_that_nothing_supplies_is_named(tmp_path, backend):
    path = saved_apart(tmp_path)
    (tmp_path / "m.bin").unlink()
    with pytest.raises(opfuse.OpfuseError, match=r"m\.bin"):
        opfuse.InferenceSession(path, session_options(), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_supplied_weight_of_the_wrong_shape_is_not_blamed_on_its_file(tmp_path, backend):
    proto = onnx.load_from_string(FUSED)
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.bin")
    (tmp_path / "m.bin").unlink()
    options, value = session_options(), onnxruntime.OrtValue.ortvalue_from_numpy(WEIGHTS["g"])
    options.add_external_initializers(["w"], [value])
    with pytest.raises(Exception, match="do not match"):
        opfuse.InferenceSession(path, options, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_shape_in_a_data_file_is_moved_to_where_onnx_runtime_can_read_it(tmp_path, backend):
    original = model(
        "(float[N, 2] x) => (float[M] z) { p = Mul(x, g) y = Add(p, g) z = Reshape(y, flat) }",
        g=normal(2),
        flat=np.int64([-1]),
    )
    fused, feed = opfuse.optimize(original, verify=False).model, {"x": normal(3, 2)}
    onnx.save(fused, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    [got] = opfuse.InferenceSession(path, session_options(), backend).run(None, feed)
    assert_close(got, run_stock(original, feed)[0])


def saving(path, options=None):
    options = options or session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    return options


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_the_saved_model_runs_anywhere_and_the_session_keeps_its_back_end(tmp_path, backend, name):
    options = saving(path := tmp_path / name, profiled(tmp_path))
    for _ in "fresh options", "used options":
        path.unlink(missing_ok=True)
        assert ran_a_kernel(opfuse.InferenceSession(FUSED, options, backend)) == (backend != "portable")
        assert_runs(onnxruntime.InferenceSession(path, providers=CPU))
    for source in path, path.read_bytes():
        assert_runs(opfuse.InferenceSession(source, backend=backend))


@pytest.mark.parametrize("source", [FUSED, network(WEIGHTS).SerializeToString()], ids=["fused", "unfused"])
def test_the_saved_model_can_be_optimised(tmp_path, source):
    opfuse.InferenceSession(FUSED)  # the process now knows the domain
    opfuse.InferenceSession(source, saving(tmp_path / "saved.onnx"))
    assert operators(opfuse.optimize(tmp_path / "saved.onnx").model)["Scale"]


def test_a_stock_session_can_reuse_the_options_and_save(tmp_path):
    options = session_options()
    for backend in BACKENDS:
        opfuse.InferenceSession(FUSED, options, backend)
    for source in FUSED, network(WEIGHTS).SerializeToString():
        assert_runs(onnxruntime.InferenceSession(source, saving(tmp_path / "saved.onnx", options), CPU))
        for backend in BACKENDS:
            assert_runs(opfuse.InferenceSession(tmp_path / "saved.onnx", backend=backend))


def test_fused_nodes_in_the_ort_format_need_the_kernels(tmp_path):
    options = saving(path := tmp_path / "fused.ort")
    options.register_custom_ops_library(opfuse.library_path())
    onnxruntime.InferenceSession(FUSED, options, CPU)
    assert ran_a_kernel(opfuse.InferenceSession(path, profiled(tmp_path)))
    for backend in "python", "portable":
        with pytest.raises(opfuse.OpfuseError, match=r"fused\.ort: .* only on the native back end"):
            opfuse.InferenceSession(path, session_options(), backend)


def test_options_pass_from_session_to_session(tmp_path):
    options = profiled(tmp_path)
    for backend in BACKENDS * 3:
        session = opfuse.InferenceSession(FUSED, options, backend)
        assert ran_a_kernel(session) == (backend != "portable")
        options = session.get_session_options()


def test_a_later_copy_of_the_options_never_passes_for_the_registered_ones():
    options = session_options()
    for backend in ("python", "portable", "portable") * 12:  # a freed address is soon given out again
        session = opfuse.InferenceSession(FUSED, options, backend)
        options = session.get_session_options()
    assert_runs(session)


def test_options_serve_an_operator_that_is_defined_later(monkeypatch):
    options = session_options()
    opfuse.InferenceSession(FUSED, options, "python")
    monkeypatch.setitem(OPERATORS, "Later", dataclasses.replace(OPERATORS["Scale"], name="Later"))
    later = onnx.load_from_string(FUSED)
    later.graph.node[-1].op_type = "Later"
    assert_runs(opfuse.InferenceSession(later, options, "python"))


def test_an_accelerator_gets_standard_nodes(tmp_path, monkeypatch):
    # The CPU provider stands in for one.
    options = profiled(tmp_path)
    session = opfuse.InferenceSession(FUSED, options)
    with monkeypatch.context() as patch:
        patch.setattr(session_module, "_NOT_ACCELERATORS", set())
        session.set_providers(CPU)
    assert (session.backend, ran_a_kernel(session)) == ("portable", False)
    session.set_providers(CPU)
    assert (session.backend, ran_a_kernel(session)) == ("native", True)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_an_accelerator_that_does_not_start_leaves_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["AbsentProvider", *CPU])
    session = opfuse.InferenceSession(FUSED, profiled(tmp_path), providers=[("AbsentProvider", {}), *CPU])
    assert (session.backend, ran_a_kernel(session)) == ("native", True)


def plain(value):
    return (
        list(map(plain, value)) if isinstance(value, list) else value is not None and np.array(value).tolist()
    )


@pytest.mark.parametrize("outputs", [["same"], ["same", "wide"], None])
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("float[N]", [1, 2.5]),
        ("int32[N, 1]", [[1], [2]]),
        ("string[N]", ["a", "ü"]),
        ("string[N]", np.array(["a", "bc"])),
        ("string[N, 1]", np.array([["a"], [""]], object)),
        ("seq(float[N])", [np.float32([1]), np.float32([2, 3])]),
        ("seq(string[N])", [np.array(["a", "b"], object)]),
        ("seq(int64[N])", []),
        ("optional(float[N])", np.float32([4])),
        ("optional(float[N])", None),
        ("optional(seq(float[N]))", [np.float32([5])]),
    ],
)
def test_any_value_travels_beside_bfloat16(kind, value, outputs):
    text = f"""(bfloat16[2] x, {kind} given) => ({kind} same, float[2] wide, bfloat16[2] narrow) {{
        same = Identity(given) wide = Cast<to = 1>(x) narrow = Identity(x) }}"""
    session = opfuse.InferenceSession(model(text))
    for x in np.array([1.5, -3], BF16), [1.5, -3]:
        same, *rest = session.run(outputs, {"x": x, "given": value})
        assert plain(list(same) if same is not None else None) == plain(
            None if value is None else list(value)
        )
        assert isinstance(same, list) == ("seq" in kind)
        for got, dtype in zip(rest, (np.float32, BF16), strict=False):
            assert_close(got, np.array([1.5, -3], dtype), 0)


def test_a_classifiers_maps_come_out_beside_bfloat16():
    proto = model(
        """(float[1, 2] x) => (seq(map(int64, float[])) classes, bfloat16[1, 2] narrow) {
            classes = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(x) narrow = Cast<to = 16>(x) }"""
    )
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    classes, narrow = opfuse.InferenceSession(proto).run(None, {"x": [[0.25, 0.75]]})
    assert (classes, narrow.tolist()) == ([{7: 0.25, 9: 0.75}], [[0.25, 0.75]])
