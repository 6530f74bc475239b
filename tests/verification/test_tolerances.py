"""Each output is held to its own scale and path, and rounding that a model magnifies is no fault."""

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.verification.comparison import Tolerance, compare
from support import model, normal

AFFINE = "(float[N, 3] x) => (float[N, 3] y) { p = Mul(x, s) y = Add(p, b) }"


def fused(graph, **weights):
    return opfuse.optimize(model(graph, **weights), verify=False).model


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1, 1e20])
def test_an_output_of_any_size_can_pass_and_fail(size):
    s, b = np.float32(size) * normal(3), np.float32(size) * normal(3, seed=1)
    assert opfuse.verify(model(AFFINE, s=s, b=b), fused(AFFINE, s=s, b=b)).scope == "model"
    with pytest.raises(opfuse.CheckFailedError, match="site Add 'y'"):
        opfuse.verify(model(AFFINE, s=s, b=b), fused(AFFINE, s=s, b=b * np.float32(1.01)))


def test_small_float16_probabilities_are_told_apart():
    graph = "(float16[N, 8] x) => (float16[N, 20000] p) { z = MatMul(x, w) p = Softmax(z) }"
    one, other = (model(graph, w=np.float16(0.02 * normal(8, 20000, seed=seed))) for seed in (1, 2))
    with pytest.raises(opfuse.CheckFailedError, match="output 'p'"):
        opfuse.verify(one, other)


@pytest.mark.parametrize(
    "rest",
    [
        "y = Identity(a) q = Mul(h, t) z = Add(q, t)",
        "narrow = Cast<to = 10>(a) y = Cast<to = 1>(narrow) q = Mul(narrow, t) z = Add(q, t)",
    ],
    ids=["beside", "behind"],
)
def test_float16_does_not_excuse_a_float32_site(rest):
    head = "(float[N, 3] x, float16[N, 3] h) => (float[N, 3] y, float16[N, 3] z)"
    graph, weights = f"{head} {{ p = Mul(x, s) a = Add(p, s) {rest} }}", {"t": np.float16([1, 2, 3])}
    original = model(graph, s=normal(3), **weights)
    assert opfuse.verify(original, fused(graph, s=normal(3), **weights)).status == "passed"
    with pytest.raises(opfuse.CheckFailedError, match="site Add 'a'"):
        opfuse.verify(original, fused(graph, s=normal(3) * np.float32(1.001), **weights))


def test_a_rewrite_cannot_excuse_itself_by_rounding_to_float16():
    head = "(float[N, 30] x) => (float[N, 30] y)"
    original = model(f"{head} {{ y = Tanh(x) }}")
    rounded = model(f"{head} {{ t = Tanh(x) h = Cast<to = 10>(t) y = Cast<to = 1>(h) }}")
    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(original, rounded)
    assert opfuse.verify(original, rounded, rtol=1e-3).status == "passed"


def test_a_site_behind_an_argmax_is_checked_alone():
    graph = "(float[N, 3] x) => (int64[N, 1] y) { p = Mul(x, s) a = Add(p, s) y = ArgMax<axis = 1>(a) }"
    with pytest.raises(opfuse.CheckFailedError, match="site Add 'a'"):
        opfuse.verify(model(graph, s=normal(3)), fused(graph, s=2 * normal(3)))


def test_a_name_that_another_tool_gave_to_a_new_value_is_no_fault():
    head = "(float[N, 3] x) => (float[N, 3] y)"
    original = model(f"{head} {{ p = MatMul(x, w) q = Mul(p, k) y = Relu(q) }}", w=normal(3, 3), k=normal(3))
    folded = model(f"{head} {{ p = MatMul(x, w) y = Relu(p) }}", w=normal(3, 3) * normal(3))
    assert opfuse.verify(original, folded).scope == "model"


NORMALISED = "(float[N, 3, 4000] x) => (float[N, 3, 4000] y) {{ c = Sub(x, mean) a = Div(c, std) {} }}"
MOMENTS = {"mean": np.float32([[0.48], [0.45], [0.41]]), "std": np.float32([[0.23], [0.22], [0.27]])}
MAGNIFIERS = {
    "quantiser": ("q = QuantizeLinear(a, k, zero) y = DequantizeLinear(q, k, zero)", 2e-3),
    "chaos": ("t = Mul(a, k) y = Sin(t)", 1e6),
}


@pytest.mark.parametrize(("tail", "k"), MAGNIFIERS.values(), ids=MAGNIFIERS)
def test_a_model_that_magnifies_rounding_is_checked_by_sites(tail, k):
    others = {"k": np.float32(k), "zero": np.int16(0)}
    original = model(NORMALISED.format(tail), opset=21, **MOMENTS, **others)

    def folded(error):
        text = NORMALISED.format(tail).replace(
            "c = Sub(x, mean) a = Div(c, std)", "p = Mul(x, s) a = Add(p, b)"
        )
        s, b = 1 / MOMENTS["std"], np.float32(error) - MOMENTS["mean"] / MOMENTS["std"]
        return fused(text, opset=21, s=s, b=b, **others)

    verdict = opfuse.verify(original, folded(0))
    assert (verdict.status, verdict.scope, "proves nothing" in verdict.detail) == ("passed", "sites", True)
    with pytest.raises(opfuse.CheckFailedError, match="site Div 'a'"):
        opfuse.verify(original, folded(0.01))
    with pytest.raises(opfuse.CheckFailedError, match="no site differs"):
        opfuse.verify(original, folded(0), rtol=1e-5, atol=1e-4)


def test_terms_that_cancel_in_a_site_are_no_fault():
    head = "(float[N, 64] x) => (float[N, 64] y)"
    weights = {"k": np.float32(0.1), "far": np.float32(1e4)}
    original = model(f"{head} {{ c = Sub(x, far) y = Mul(c, k) }}", **weights)
    other = model(f"{head} {{ p = Mul(x, k) q = Mul(far, k) y = Sub(p, q) }}", **weights)
    feed = {"x": 1e4 + 0.3 * normal(4, 64)}
    assert opfuse.verify(original, other, feed).status == "passed"


def test_a_fault_that_only_real_values_show_is_blamed_on_its_site():
    head = "(float[N] x) => (float[N] y)"
    original = model(f"{head} {{ big = Mul(x, k) a = Abs(big) y = Neg(a) }}", k=np.float32(1000))
    clipped = model(
        f'{head} {{ big = Mul(x, k) t = Abs(big) a = Clip(t, "", top) y = Neg(a) }}',
        k=np.float32(1000),
        top=np.float32(50),
    )
    with pytest.raises(opfuse.CheckFailedError, match="site Abs 'a'"):
        opfuse.verify(original, clipped)


def test_a_steady_output_is_compared_beside_a_random_one():
    graph = "(float[N, 3] x) => (float[N, 3] y, float[N, 3] r) { p = Mul(x, s) y = Add(p, s) r = RandomNormalLike(x) }"
    with pytest.raises(opfuse.CheckFailedError, match="output 'y'"):
        opfuse.verify(model(graph, s=normal(3)), fused(graph, s=-normal(3)))


def test_an_unexplained_difference_fails_though_every_site_agrees():
    text = '<ir_version: 8, opset_import: ["" : {}]> g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = Softmax(x) }}'
    with pytest.raises(opfuse.CheckFailedError, match="differ outside"):
        opfuse.verify(*(onnx.parser.parse_model(text.format(opset)) for opset in (12, 13)))


@pytest.mark.parametrize(
    ("got", "tolerance", "same"),
    [
        ([1, 100.5], Tolerance(rtol=0.01), True),
        ([1, 100.5], Tolerance(rtol=0.001), False),
        ([1.5, 100], Tolerance(atol=0.6), True),
        ([1.5, 100], Tolerance(rtol=0.1, atol=0.3), False),
        ([1.000001, 100], Tolerance(rtol=0, atol=0), False),
    ],
)
def test_given_tolerances(got, tolerance, same):
    assert (not compare(np.float32([1, 100]), np.float32(got), tolerance).fault) == same


def test_only_atol_loosens_integers():
    want, got = np.uint8([0, 255]), np.uint8([1, 254])
    assert compare(want, got, Tolerance(rtol=1)).fault
    assert not compare(want, got, Tolerance(atol=1)).fault


def test_masks_do_not_set_the_scale():
    want = np.float32(-1e9) + np.zeros(100, np.float32)
    want[:10] = np.arange(1, 11)
    assert compare(want, want + np.float32(0.1)).fault


@pytest.mark.parametrize("rtol", [-1, float("nan"), float("inf"), "1"])
def test_a_senseless_tolerance_is_refused(rtol):
    with pytest.raises(opfuse.OpfuseError, match="rtol must be"):
        Tolerance(rtol)


def test_a_fault_is_not_taken_for_rounding_that_the_model_magnifies():
    graph = "(float[N, 8] x) => (float[N, 8] y) { a = Add(x, up) y = Sub(a, down) }"
    weights = {"down": np.float32(1e4)}
    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(*(model(graph, up=np.float32(up), **weights) for up in (1e4, 1e4 + 0.5)))


def test_one_flipped_integer_does_not_excuse_all():
    want = np.arange(16)
    one, every = compare(want, want + (want == 0)), compare(want, want + 1)
    assert one.is_within([one], factor=2)
    assert not every.is_within([one], factor=2)


def test_given_inputs_reach_the_sites_of_a_random_model():
    graph = "(float[N] x) => (float[N] y) {{ {} r = RandomNormalLike(x) y = Add(a, r) }}"
    clipped = model(graph.format("a = Clip(x, low, top)"), low=np.float32(0), top=np.float32(1000))
    with pytest.raises(opfuse.CheckFailedError, match="site Relu 'a'"):
        opfuse.verify(model(graph.format("a = Relu(x)")), clipped, {"x": np.float32([1, 2000])})


def test_an_outputs_atol_is_not_held_against_a_larger_site():
    text = NORMALISED.format("y = Mul(a, k)").replace("a = Div(c, std)", "d = Div(c, std) a = Relu(d)")
    original = model(text, mean=MOMENTS["mean"] * 1e-5, std=MOMENTS["std"] * 1e-5, k=np.float32(1e-5))
    result = opfuse.optimize(original, skip=["elementwise"], rtol=0, atol=1e-3)
    assert (len(result.report.fused), result.report.verification.status) == (1, "passed")
