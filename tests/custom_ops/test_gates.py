"""SwiGlu and GeGluV2, against float64."""

import json
import math

import numpy as np
import pytest

import opfuse
from support import BF16, FLOATS, assert_close, model, normal, run_node

KINDS = {
    "silu": ("SwiGlu", {}, lambda x: (1 + np.tanh(x / 2)) / 2),
    "erf": ("GeGluV2", {"approximate": 0}, np.vectorize(lambda x: (1 + math.erf(x / 2**0.5)) / 2, "d")),
    "tanh": (
        "GeGluV2",
        {"activate_left": 1},
        lambda x: (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    ),
}
TOLERANCES = {np.float32: 1e-6, np.float16: 1e-3, BF16: 8e-3}
each_kind = pytest.mark.parametrize("kind", KINDS)


def exact(kind, left, right):
    """The product, and the activated half."""
    gate, linear = (each.astype(np.float64) for each in ((right, left) if kind == "erf" else (left, right)))
    with np.errstate(all="ignore"):
        activated = gate * KINDS[kind][2](gate)
        return [(activated * linear).astype(left.dtype), activated.astype(left.dtype)]


def run(kind, *inputs, backend="library", outputs=1, **more):
    name, attributes, _ = KINDS[kind]
    return run_node(backend, name, inputs, [inputs[0].dtype] * outputs, **attributes, **more)


@pytest.mark.parametrize(("kind", "dtype"), list(zip(KINDS, FLOATS, strict=True)))
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2,), 0), ((3000, 6), -1), ((90, 202), 1), ((2, 6, 7), -2), ((4, 5, 3), 0), ((0, 4), 1), ((3, 0), 1)],
)
def test_native_halves_on_any_axis(kind, dtype, shape, dim):
    x = normal(*shape, dtype=dtype)
    count = 1 if kind == "silu" else 2
    got = run(kind, x, backend="native" if dtype is BF16 else "library", outputs=count, dim=dim)
    for result, want in zip(got, exact(kind, *np.split(x, 2, dim))[:count], strict=True):
        assert_close(result, want, TOLERANCES[dtype])


@each_kind
def test_native_results_depend_on_neither_threads_nor_layout(kind):
    x = normal(301, 154)
    [joined] = run(kind, x, threads=1)
    np.testing.assert_array_equal(run(kind, x, threads=3)[0], joined)
    np.testing.assert_array_equal(run(kind, *np.split(x, 2, -1), threads=2)[0], joined)


@each_kind
@pytest.mark.parametrize("backend", ["library", "python", "portable"])
def test_extreme_gates(kind, backend):
    sizes = np.float32([0, 1e-30, 5, 20, 87.5, 88.5, 104, 1e4, 1e13, 3e38, np.inf, np.nan])
    gate = np.concatenate([sizes, -sizes])
    halves = (np.ones_like(gate), gate) if kind == "erf" else (gate, np.ones_like(gate))
    assert_close(run(kind, *halves, backend=backend)[0], exact(kind, *halves)[0], 2e-6)


@each_kind
def test_native_gates_that_are_all_negative_lose_nothing_to_cancellation(kind):
    gate = np.linspace(-4, -2.5, 500, dtype=np.float32)
    halves = (np.ones_like(gate), gate) if kind == "erf" else (gate, np.ones_like(gate))
    want = exact(kind, *halves)[0]
    assert abs(run(kind, *halves)[0] - want).max() <= 2e-6 * abs(want).max()


@pytest.mark.parametrize(
    ("shapes", "attributes", "reason"),
    [
        ([(2, 5)], {}, "odd size 5"),
        ([(2, 4)], {"dim": 2}, "outside x's rank"),
        ([()], {}, "outside x's rank"),
        ([(2, 4), (1, 4)], {}, "right has shape"),
        ([(2, 4)], {"approximate": 2}, "approximate must be"),
    ],
)
def test_the_library_and_the_eager_call_refuse_illegal_operands(shapes, attributes, reason):
    inputs = [normal(*shape) for shape in shapes]
    with pytest.raises(Exception, match=reason):
        run_node("library", "GeGluV2", inputs, [np.float32], **attributes)
    with pytest.raises(opfuse.OpfuseError, match=reason):
        opfuse.ops.ge_glu_v2(**dict(zip(("x", "right"), inputs, strict=False)), **attributes)


@pytest.mark.parametrize(
    ("soc", "call", "width", "reason"),
    [
        ("Ascend310P3", "SwiGlu", 32, ""),
        ("Ascend310P3", "SwiGlu", 24, "multiple of 64 bytes"),
        ("Ascend310P3", "GeGluV2", 24, ""),
        ("Ascend310P3", "GeGluV2<approximate = 0>", 24, "tanh"),
        ("Ascend910B3", "GeGluV2<approximate = 0>", 24, ""),
        ("Ascend310B1", "SwiGlu", 32, "has no SwiGlu"),
    ],
)
def test_chip_limits(soc, call, width, reason):
    fused = model(f"(float[N, {width}] x) => (float[N, {width // 2}] y) {{ y = ai.opfuse.{call}(x) }}")
    misses = opfuse.optimize(fused, soc, verify=False).report.declined
    assert [reason in miss.reason for miss in misses] == [True] * bool(reason)


def test_atc_gets_one_tensor_and_both_outputs(tmp_path):
    fused = model("(float[3, 8] a, float[3, 8] b) => (float[3, 8] y) { y = ai.opfuse.GeGluV2(a, b) }")
    opfuse.export_atc(fused, tmp_path, "Ascend910B3")
    [entry] = json.loads((tmp_path / "ops.json").read_text())
    assert [each["shape"] for each in entry["input_desc"] + entry["output_desc"]] == [[3, 16], [3, 8], [3, 8]]
    [node] = json.loads((tmp_path / "manifest.json").read_text())["nodes"]
    assert node["aclnn"]["calls"][0].startswith("aclnnGeGluV3GetWorkspaceSize(x, -1, 1, false, y, gelu,")
