"""Generated inputs reach the values that matter, and given ones may be of any kind."""

import signal
import threading

import mutations
import numpy as np
import pytest

import opfuse
from opfuse.models import tiny_lm
from opfuse.runtime.runner import Runner
from opfuse.verification import pair
from support import affine_model, model, normal


def loss(attributes="", rows="N", labels="N"):
    inputs = f"int64[{labels}] t, float[{rows}, 900] x"
    return model(f"({inputs}) => (float y) {{ y = SoftmaxCrossEntropyLoss{attributes}(x, t) }}")


@pytest.mark.parametrize("ignored", [-100, 255, 4000])
def test_a_lost_ignore_index_is_noticed(ignored):
    original = loss(f"<ignore_index = {ignored}>")
    assert opfuse.optimize(original).report.verification.status == "passed"
    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(original, opfuse.optimize(loss()).model)


def test_a_moved_threshold_is_noticed():
    graph = """(int64[N] t) => (float[N] y) {
        moved = Sub(t, start) inside = Less(moved, width) y = Cast<to = 1>(inside) }"""
    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(model(graph, start=7000, width=500), model(graph, start=7000, width=501))


def test_a_changed_epsilon_is_noticed():
    graph = "(float[N, 64] x) => (float[N, 64] y) { y = LayerNormalization<epsilon = %s>(x, s) }"
    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(model(graph % "1e-5", s=normal(64)), model(graph % "1e-6", s=normal(64)))


@pytest.mark.parametrize(("rows", "labels"), [("N", "M"), ("?", "?"), ("40", "M"), ("N", "3")])
def test_every_row_gets_a_label(rows, labels):
    assert opfuse.optimize(loss("", rows, labels)).report.verification.scope == "model"


@pytest.mark.parametrize("inputs", [None, {"x": normal(2, 3)}])
@pytest.mark.parametrize(("kind", "default"), [("float", np.zeros(3, np.float32)), ("int64", [1, 2, 3])])
def test_an_overridable_weight_is_overridden(inputs, kind, default):
    def reading(name):
        graph = (
            f"(float[N, 3] x, {kind}[3] w) => (float[N, 3] y) {{ c = Cast<to = 1>({name}) y = Add(x, c) }}"
        )
        return model(graph, w=default, frozen=default)

    assert opfuse.verify(reading("w"), reading("w"), inputs).status == "passed"
    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(reading("w"), reading("frozen"), inputs)


def endless():
    body = (
        "(int64 i, bool go, float[N, 3] v) => (bool again, float[N, 3] w) { again = Identity(go) w = Neg(v) }"
    )
    nodes = f'r = Loop("", yes, x) <body = turn {body}> p = Mul(r, s) y = Add(p, s)'
    return model(f"(float[N, 3] x) => (float[N, 3] y) {{ {nodes} }}", yes=True, s=normal(3))


def test_a_loop_that_does_not_end_is_given_up(monkeypatch):
    monkeypatch.setattr(pair, "LOOP_SECONDS", 0.1)
    verdict = opfuse.optimize(endless()).report.verification
    assert (verdict.status, verdict.scope, "still running" in verdict.detail) == ("passed", "sites", True)


def test_ctrl_c_stops_a_run():
    runner, before = Runner(endless()), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        runner.run({"x": normal(2, 3)})
    signal.signal(signal.SIGINT, before)


def unusual():
    inputs = (
        "float[N, 3] x, float[N] other, seq(float[?, 2]) parts, optional(float[2]) extra, string[2] words"
    )
    outputs = "float[N, 3] y, float[?] negated, float[?, 2] joined, bool has, string[2] same"
    nodes = """p = Mul(x, s) y = Add(p, s) negated = Neg(other) joined = ConcatFromSequence<axis = 0>(parts)
        has = OptionalHasElement(extra) same = Identity(words)"""
    return model(f"({inputs}) => ({outputs}) {{ {nodes} }}", s=normal(3))


UNUSUAL = {"x": normal(2, 3), "other": normal(5), "words": np.array(["naïve".encode(), b"x"])}


@pytest.mark.parametrize("inputs", [None, {**UNUSUAL, "parts": [normal(1, 2), normal(4, 2)]}])
def test_sequences_optionals_and_strings_are_verified(inputs):
    assert opfuse.optimize(unusual(), inputs=inputs).report.verification.scope == "model"


def test_run_takes_sequences_optionals_and_strings(cli):
    opfuse.optimize(unusual(), verify=False).save("m.onnx")
    np.savez("in.npz", **UNUSUAL, **{"parts/0": normal(1, 2), "parts/1": normal(4, 2)})
    assert cli("run", "m.onnx", "--inputs", "in.npz", "-o", "out.npz").status == 0
    out = np.load("out.npz")
    assert (out["same"].tolist(), out["has"], out["negated"].shape) == (["naïve", "x"], False, (5,))
    np.testing.assert_array_equal(out["joined"], np.concatenate([normal(1, 2), normal(4, 2)]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parts": normal(1, 2)}, "is a sequence"),
        ({"parts": [normal(1, 3)]}, "'parts/0' must have shape"),
        ({"parts": [normal(1, 2)], "words": np.array([b"\xff", b""])}, "not UTF-8"),
    ],
)
def test_unsuitable_inputs_are_named(change, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.optimize(unusual(), inputs=UNUSUAL | change)


def test_two_sizes_for_one_name_are_named_where_the_model_needs_one():
    original = model("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    with pytest.raises(opfuse.OpfuseError, match="'N' is 3 in the input 'b' but 2 in 'a'"):
        opfuse.verify(original, original, {"a": normal(2), "b": normal(3)})


@pytest.mark.parametrize(
    ("original", "feed"),
    [
        (affine_model(), {"x": normal(7, 3, 4)}),
        (loss("<ignore_index = -100>"), {"x": normal(4, 900), "t": np.array([3, -100, 899, 0])}),
        (tiny_lm.build(), tiny_lm.sample_inputs(2, 7)),
    ],
    ids=["scale", "loss", "language model"],
)
def test_every_mutant_that_changes_a_result_is_caught(original, feed):
    outcomes = list(mutations.score(original, feed, 8))
    assert [each for each in outcomes if each[0].isupper()] == []
    assert any(outcome == "caught" for outcome, _ in outcomes)


def test_a_loop_that_lost_its_end_fails(monkeypatch):
    monkeypatch.setattr(pair, "LOOP_SECONDS", 0.1)
    original = endless()
    original.graph.node[0].input[0] = "turns"
    original.graph.initializer.add(name="turns", data_type=7, int64_data=[3])
    with pytest.raises(opfuse.CheckFailedError, match="site Loop 'r' no longer runs"):
        opfuse.verify(original, endless())
