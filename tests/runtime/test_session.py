import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opfuse
from opfuse.core.operators.operator import OPERATORS
from opfuse.models import tiny_lm
from opfuse.runtime import library, readiness
from support import (
    BACKENDS,
    affine_model,
    assert_close,
    declined,
    model,
    normal,
    operators,
    python,
    run_stock,
    session_options,
)

X = {"x": normal(2, 3, 4)}
FUSED = opfuse.optimize(affine_model()).model
[EXPECTED] = run_stock(affine_model(), X)

AFTER_CONV = model(
    "(float[N, 3, 4, 4] x) => (float[N, 3, 4, 4] y) { h = Conv(x, w) p = Mul(h, s) y = Add(p, s) }",
    w=normal(3, 3, 1, 1),
    s=normal(1, 3, 1, 1),
)
LAYER_NORM = model(
    """(float[N, 3, 4, 4] x) => (float[N, 3, 4, 4] y) {
        mean = ReduceMean<axes = [-1]>(x) d = Sub(x, mean) q = Pow(d, two) v = ReduceMean<axes = [-1]>(q)
        e = Add(v, epsilon) r = Sqrt(e) h = Div(d, r) p = Mul(h, s) y = Add(p, b) }""",
    13,
    two=np.float32(2),
    epsilon=np.float32(1e-5),
    s=normal(4),
    b=normal(4, seed=1),
)


def executed(proto, feed, folder, backend="native", options=None):
    """The op types that really ran, from ONNX Runtime's profiler."""
    options = options or session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = opfuse.InferenceSession(proto, options, backend)
    session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    return sorted(event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time"))


def test_what_each_back_end_runs_even_with_shared_options(tmp_path):
    options = session_options()
    options.register_custom_ops_library(opfuse.library_path())
    ran = [executed(FUSED, X, tmp_path, backend, options) for backend in (*BACKENDS, *BACKENDS)]
    assert ran == [["Scale"], ["Scale"], ["Add", "Mul"]] * 2


@pytest.mark.parametrize("original", [AFTER_CONV, LAYER_NORM])
def test_onnx_runtime_keeps_its_own_better_fusions(tmp_path, original):
    feed = {"x": normal(2, 3, 4, 4)}
    fused = opfuse.optimize(original).model
    assert operators(fused)["Scale"] == 1
    assert executed(fused, feed, tmp_path) == executed(original, feed, tmp_path)
    assert "ONNX Runtime" in declined(original, target="cpu")
    assert "Scale" not in operators(opfuse.optimize(fused, target="cpu").model)


def test_expanding_takes_away_the_shapes_that_fusing_declared():
    original = model(
        "(float[N, 4] x) => (float[N, 4] z) { p = Mul(x, s) y = Add(p, s) z = Relu(y) }", s=normal(4)
    )
    fused = opfuse.optimize(original).model
    assert [info.name for info in fused.graph.value_info] == ["y"]
    assert not opfuse.expand(fused).model.graph.value_info


def test_target_cpu_fuses_the_rest():
    assert opfuse.optimize(affine_model(), target="CPU").report.fused


@pytest.mark.parametrize("backend", BACKENDS)
def test_paths_bytes_and_protos(tmp_path, backend):
    onnx.save(FUSED, path := tmp_path / "fused.onnx")
    for source in path, str(path), path.read_bytes(), FUSED:
        session = opfuse.InferenceSession(source, backend=backend, providers=["CPUExecutionProvider"])
        session.set_providers(["CPUExecutionProvider"])
        assert [each.name for each in session.get_inputs()] == ["x"]
        assert_close(session.run(["y"], X)[0], EXPECTED)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_session_from_eight_threads(backend):
    session = opfuse.InferenceSession(opfuse.optimize(tiny_lm.build(), verify=False).model, backend=backend)
    feeds = [tiny_lm.sample_inputs(2, seq) for seq in range(2, 34)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda feed: session.run(None, feed), feeds))
    assert together == [session.run(None, feed) for feed in feeds]


@pytest.mark.parametrize("error", [ZeroDivisionError("on purpose"), KeyboardInterrupt("on purpose")])
def test_an_exception_in_a_python_op_is_an_ordinary_error(monkeypatch, error):
    def fail(*_, **__):
        raise error

    session = opfuse.InferenceSession(FUSED, backend="python")
    with monkeypatch.context() as patch:
        patch.setitem(vars(OPERATORS["Scale"]), "compute", fail)  # the record is frozen
        with pytest.raises(Exception, match=f"{type(error).__name__}: on purpose"):
            session.run(None, X)
    assert_close(session.run(None, X)[0], EXPECTED)


def test_without_kernels_the_portable_back_end_takes_over(monkeypatch):
    monkeypatch.setattr(library, "find", lambda _: None)
    with pytest.warns(UserWarning, match="portable back end"):
        session = opfuse.InferenceSession(FUSED)
    assert session.backend == "portable"
    assert_close(session.run(None, X)[0], EXPECTED)
    with pytest.raises(opfuse.OpfuseError, match="GCC or Clang"):
        opfuse.library_path()


@pytest.mark.parametrize("original", [affine_model(), AFTER_CONV, LAYER_NORM])
def test_a_session_does_not_import_onnx(tmp_path, original):
    opfuse.optimize(original, verify=False).save(tmp_path / "fused.onnx")
    code = "import opfuse, sys; opfuse.InferenceSession(sys.argv[1]); print('onnx' in sys.modules)"
    assert python("-c", code, tmp_path / "fused.onnx").stdout.strip() == "False"


@pytest.mark.parametrize("form", ["bytes", "inline", "external"])
def test_marked_nodes_run_as_their_functions_and_others_as_kernels(tmp_path, form):
    original = model(
        """(float[N, 32, 4, 4] x) => (float[N, 32, 4, 4] z) {
            h = Conv(x, w) p = Mul(h, s) y = Add(p, s) r = Sin(y) q = Mul(r, s) z = Add(q, s) }""",
        w=normal(32, 32, 1, 1) / 8,
        s=normal(1, 32, 1, 1),
    )
    feed, folder = {"x": normal(2, 32, 4, 4)}, tmp_path / "models"
    folder.mkdir()
    fused = opfuse.optimize(original).model
    onnx.save(fused, path := folder / "fused.onnx", save_as_external_data=form == "external")
    files, source = set(folder.iterdir()), path.read_bytes() if form == "bytes" else path
    assert readiness.is_ready(readiness.header_of(source))
    ran = executed(source, feed, tmp_path)
    assert [name for name in ran if name in ("Scale", "Mul", "Add")] == ["Scale"]
    assert_close(opfuse.InferenceSession(source).run(None, feed)[0], run_stock(original, feed)[0])
    assert set(folder.iterdir()) == files


def test_a_function_with_casts_does_not_pass_for_plain_nodes():
    original = model(
        "(float16[N, 3, 4, 4] x) => (float16[N, 3, 4, 4] y) { h = Conv(x, w) p = Mul(h, s) y = Add(p, s) }",
        w=np.ones((3, 3, 1, 1), np.float16),
        s=np.float16([1.5, 2, 3]).reshape(3, 1, 1),
    )
    fused = opfuse.optimize(original, verify=False).model
    assert operators(fused)["Scale"] == 1
    assert not readiness.is_ready(fused)


@pytest.mark.parametrize("mark", ['["y"]', '["gone"]', "7", "{", "[[]]"])
def test_a_stale_mark_changes_no_answer(mark):
    marked = onnx.ModelProto.FromString(FUSED.SerializeToString())
    marked.metadata_props.add(key=readiness.PLAIN, value=mark)
    assert_close(opfuse.InferenceSession(marked.SerializeToString()).run(None, X)[0], EXPECTED)


def test_several_bodies_of_one_operator_are_never_mixed_up():
    original = model(
        """(float[N, 4, 4, 4] x) => (float[N, 4, 4, 4] z) {
            h = Conv(x, w) p = Mul(h, s) y = Add(p, s) k = Conv(y, w) q = Mul(k, g) z = Add(q, g) }""",
        w=normal(4, 4, 1, 1),
        s=normal(4, 1, 1),
        g=normal(4),
    )
    fused, feed = opfuse.optimize(original).model, {"x": normal(2, 4, 4, 4)}
    [want] = run_stock(original, feed)
    for backend in BACKENDS:
        for source in fused, fused.SerializeToString():
            assert_close(opfuse.InferenceSession(source, backend=backend).run(None, feed)[0], want)
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 27):
        assert_close(run_stock(fused, feed)[0], want)
    else:
        with pytest.raises(Exception, match=r"needs ONNX Runtime 1\.27"):
            run_stock(fused, feed)


def test_a_missing_input_keeps_onnx_runtimes_message():
    with pytest.raises(ValueError, match=r"Required inputs \(\['x'\]\) are missing"):
        opfuse.InferenceSession(FUSED).run(None, {})


def test_a_newer_domain_is_refused_despite_the_mark():
    newer = onnx.ModelProto.FromString(FUSED.SerializeToString())
    newer.opset_import[-1].version = 2
    with pytest.raises(opfuse.OpfuseError, match="upgrade opfuse"):
        opfuse.InferenceSession(newer.SerializeToString())


def test_providers_in_onnx_runtimes_position():
    assert opfuse.InferenceSession(FUSED, None, ["CPUExecutionProvider"]).backend == "native"


def test_an_unknown_back_end():
    with pytest.raises(opfuse.OpfuseError, match="did you mean native"):
        opfuse.InferenceSession(FUSED, backend="nativ")


def test_a_quantised_product_keeps_its_scale_and_bias():
    graph = """(uint8[N, 4] x, float step) => (float[N, 3] y) {
        whole = MatMulInteger(x, w) wide = Cast<to = 1>(whole) factor = Mul(step, steps)
        p = Mul(wide, factor) y = Add(p, b) }"""
    original = model(graph, w=np.ones((4, 3), np.int8), steps=normal(3), b=normal(3, seed=1))
    assert opfuse.optimize(original).report.fused
    report = opfuse.optimize(original, target="cpu").report
    assert not report.fused
    assert "quantised product" in report.declined[0].reason
