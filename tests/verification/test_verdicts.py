import numpy as np
import pytest

import opfuse
from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.models import tiny_lm
from opfuse.passes import scale
from opfuse.verification import verifier
from opfuse.verification.comparison import compare
from opfuse.verification.inputs import TRIALS, generate
from support import affine_model, model, normal


@pytest.fixture
def broken_rule(monkeypatch):
    """A Scale that forgets its bias."""
    build = scale.build_scale
    monkeypatch.setattr(
        scale, "build_scale", lambda b, x, factor, _, window: build(b, x, factor, None, window)
    )


def test_a_right_rewrite_passes():
    verdict = opfuse.optimize(affine_model()).report.verification
    assert (verdict.status, verdict.errors) == ("passed", {"y": 0})


@pytest.mark.usefixtures("broken_rule")
def test_a_wrong_rewrite_is_caught():
    with pytest.raises(opfuse.CheckFailedError, match="output 'y' is off"):
        opfuse.optimize(affine_model())
    assert opfuse.optimize(affine_model(), verify=False).report.verification.status == "skipped"


def with_tail(tail, **weights):
    graph = f"(float[N, 3] x) => (float[N, 3] y) {{ p = Mul(x, s) a = Add(p, s) {tail} }}"
    return model(graph, **{"s": normal(3), **weights})


INCOMPARABLE = ["y = vendor.Thing(a)", "r = RandomNormalLike(a) y = Add(a, r)", "z = Sub(a, a) y = Div(z, z)"]


@pytest.mark.parametrize("tail", INCOMPARABLE)
def test_sites_are_checked_alone_when_the_model_cannot_be(tail):
    verdict = opfuse.optimize(with_tail(tail), skip=["elementwise"]).report.verification
    assert (verdict.status, verdict.scope, verdict.errors) == ("passed", "sites", {"a": 0})
    assert "whole model was not compared" in str(verdict)


@pytest.mark.parametrize("tail", INCOMPARABLE)
@pytest.mark.usefixtures("broken_rule")
def test_a_wrong_site_is_caught_alone(tail):
    with pytest.raises(opfuse.CheckFailedError, match="site Add 'a' is off"):
        opfuse.optimize(with_tail(tail))


def test_a_model_that_is_too_large_is_checked_by_sites(monkeypatch):
    monkeypatch.setattr(verifier, "available_bytes", lambda: 1)
    verdict = opfuse.optimize(tiny_lm.build()).report.verification
    assert (verdict.status, verdict.scope, "too large" in verdict.detail) == ("passed", "sites", True)


def test_no_pass_is_claimed_for_a_site_that_shows_nothing():
    original = with_tail("y = Identity(a)", s=np.full(3, np.nan, np.float32))
    assert opfuse.optimize(original).report.verification.status == "not possible"


@pytest.mark.usefixtures("broken_rule")
def test_the_first_site_that_differs_is_named():
    body = """q = Mul(x, s) h = Add(q, zero) r = Relu(h) p = Mul(r, s) a = Add(p, s)
        t = Tanh(a) u = Mul(t, s) y = Add(u, s)"""
    original = model(f"(float[N, 3] x) => (float[N, 3] y) {{ {body} }}", s=normal(3), zero=0 * normal(3))
    with pytest.raises(opfuse.CheckFailedError, match="site Add 'a' is off"):
        opfuse.optimize(original)


@pytest.mark.usefixtures("broken_rule")
@pytest.mark.parametrize("taken", [True, False])
def test_a_site_in_a_branch_is_named(taken):
    branches = """then_branch = one() => (float[N, 3] a) { p = Mul(x, s) a = Add(p, s) },
        else_branch = two() => (float[N, 3] b) { b = Neg(x) }"""
    original = model(
        f"(float[N, 3] x) => (float[N, 3] y) {{ y = If(yes) <{branches}> }}", s=normal(3), yes=taken
    )
    with pytest.raises(opfuse.CheckFailedError, match="site Add 'a'"):
        opfuse.optimize(original)


def test_a_shifted_sequence_is_not_always_as_long_as_the_batch():
    def reshaped_to(sizes):
        return model(
            f"""(float[B, T] x) => (float[?, ?] y) {{
                shifted = Slice(x, first, last, first)
                b = Shape<end = 1>(shifted) t = Shape<start = 1>(shifted)
                shape = Concat<axis = 0>({sizes}) y = Reshape(shifted, shape) }}""",
            first=np.array([1]),
            last=np.array([1000]),
        )

    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(reshaped_to("b, t"), reshaped_to("t, b"))


def test_generated_inputs_vary_and_labels_span_their_range():
    loaded = io.load(opfuse.optimize(tiny_lm.build(), verify=False).model)
    infer(loaded)
    feeds = [generate(loaded.graph.inputs, trial) for trial in TRIALS[:2]]
    assert len({size for feed in feeds for size in feed["labels"].shape}) == 4
    for array in feeds[1].values():
        assert tiny_lm.VOCABULARY / 2 < array.max() < tiny_lm.VOCABULARY


@pytest.mark.parametrize("tail", ["y = Add(a, k)", "v = vendor.Thing(a) y = Add(v, k)"])
def test_two_files_that_differ_in_a_weight(tail):
    fused = opfuse.optimize(with_tail(tail, k=normal(3))).model
    assert opfuse.verify(with_tail(tail, k=normal(3)), fused).status == "passed"
    try:
        verdict = opfuse.verify(with_tail(tail, k=normal(3, seed=1)), fused)
    except opfuse.CheckFailedError:
        return
    assert (verdict.status, "vendor" in tail) == ("not possible", True)


def test_two_files_with_other_interfaces():
    with pytest.raises(opfuse.CheckFailedError, match="different inputs"):
        opfuse.verify(affine_model(), tiny_lm.build())


@pytest.mark.parametrize(
    ("want", "got", "same"),
    [
        ([1, 2], [1, 2.00001], True),
        ([1, 2], [1, 2.01], False),
        ([1, np.nan, np.inf], [1, np.nan, np.inf], True),
        ([1, np.nan], [1, 0], False),
        ([1, np.inf], [1, -np.inf], False),
        ([1, 2], [1, np.nan], False),
        ([1, 2], [[1, 2]], False),
        ([1, 1, -3e38], [1, 5, -3e38], False),
    ],
)
def test_comparison(want, got, same):
    assert (not compare(np.float32(want), np.float32(got)).fault) == same


def test_a_wrong_function_body_is_caught():
    fused = opfuse.optimize(affine_model()).model
    next(node for node in fused.functions[0].node if node.op_type == "Add").op_type = "Sub"
    with pytest.raises(opfuse.CheckFailedError, match="in stock ONNX Runtime"):
        opfuse.verify(affine_model(), fused)


def test_a_narrower_model_is_verified_only_for_its_sizes():
    fused = opfuse.optimize(affine_model(), dims={"N": 2}).model
    assert opfuse.verify(affine_model(), fused).detail.endswith("only for N=2")


def test_given_inputs_that_the_original_refuses_are_bad_input():
    feed = {name: array + tiny_lm.VOCABULARY for name, array in tiny_lm.sample_inputs(1, 2).items()}
    with pytest.raises(opfuse.OpfuseError, match="original fails on these inputs"):
        opfuse.optimize(tiny_lm.build(), inputs=feed)
