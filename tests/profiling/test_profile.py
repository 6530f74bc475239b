import json
import os
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.core.operators.operator import OPERATORS
from opfuse.passes import RULES
from opfuse.profiling import kinds, tracing
from opfuse.report.profile import Profile
from opfuse.report.shares import Block
from support import affine_model, model, normal

ATTENTION = """(float[2, 4, 32, 16] q, float[2, 4, 32, 16] k, float[2, 4, 32, 16] v) => (float[2, 4, 32, 16] y{}) {{
    t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) d = Div(s, four) p = Softmax<axis = -1>(d)
    a = MatMul(p, v) y = MatMul(a, w) }}"""


def attention(more_outputs=""):
    return model(ATTENTION.format(more_outputs), four=np.float32(4), w=normal(16, 16))


def scaled_convolution():
    return model(
        "(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) { c = Conv(x, w) p = Mul(c, s) y = Add(p, s) }",
        w=normal(16, 16, 1, 1),
        s=normal(16, 1, 1),
    )


def blocks(profile):
    return {(each.kind, each.status): each for each in profile.blocks}


def statuses(profile):
    return {each.operator.rpartition(":")[2]: set(each.by_status) for each in profile.operators}


@pytest.mark.parametrize("name", ["", "same", 'a"\\\n'])
def test_nodes_that_the_runtime_merges_stay_in_their_site_whatever_their_names(name):
    original = attention()
    for node in original.graph.node:
        node.name = name
    profile = opfuse.profile(original)
    assert statuses(profile) == {
        "FusedMatMul": {"fusable"},
        "Softmax": {"fusable"},
        "MatMul": {"fusable", "not ours"},
    }
    assert {key: each.count for key, each in blocks(profile).items()} == {
        ("attention", "fusable"): 1,
        ("matrix product", "not ours"): 1,
    }
    assert sum(each.seconds for each in profile.operators) == pytest.approx(profile.node_seconds)


def test_a_fused_model_is_timed_on_its_kernels_and_has_nothing_left_to_gain():
    profile = opfuse.profile(opfuse.optimize(attention(), verify=False).model)
    assert statuses(profile) == {"Attention": {"fused"}, "MatMul": {"not ours"}}
    assert profile.max_speedup == 1


def test_a_declined_site_has_its_reason_and_both_its_products():
    profile = opfuse.profile(attention(", float[2, 4, 32, 32] p"))
    [miss] = opfuse.optimize(attention(", float[2, 4, 32, 32] p"), verify=False).report.declined
    assert blocks(profile)["attention", "declined"].reason == miss.reason
    assert statuses(profile)["FusedMatMul"] == {"declined"}
    assert statuses(profile)["MatMul"] == {"declined", "not ours"}


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_node_that_the_session_hands_back_is_no_gain(is_fused):
    result = opfuse.optimize(scaled_convolution(), verify=False)
    assert result.report.fused
    profile = opfuse.profile(result.model if is_fused else scaled_convolution())
    assert "into the Conv" in blocks(profile)["scale and bias", "declined"].reason
    assert statuses(profile)["Conv"] == {"not ours"}
    assert (profile.by_status["fused"], profile.max_speedup) == (0, 1)
    page = result.report.to_html(profile)
    assert "Expect no gain" in page
    assert "the session runs 1 of the fused nodes as plain nodes" in page
    assert "Fused by opfuse optimize, but a CPU session runs it as plain nodes: " in page


def test_the_command_says_that_a_site_which_is_handed_back_is_fused_all_the_same(cli):
    onnx.save(scaled_convolution(), "m.onnx")
    assert "(1) fused by opfuse optimize, but a CPU session runs" in cli("profile", "m.onnx").out


def test_sites_in_functions_and_subgraphs_are_found():
    original = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "local": 1]>
        g (float[64, 64] x, bool c) => (float[64, 64] y) <int64 n = {3}, bool on = {1}> {
            h = Loop(n, on, x) <body = b (int64 i, bool go, float[64, 64] v) => (bool more, float[64, 64] u) {
                more = Identity(go) u = local.f(v) }>
            y = If(c) <then_branch = t () => (float[64, 64] r) { r = Softmax(h) },
                       else_branch = e () => (float[64, 64] r) { r = Hardmax(h) }> }
        <domain: "local", opset_import: ["": 17]>
        f (a) => (z) { b = Tanh(a) c = Mul(b, a) d = Sub(c, b) z = Abs(d) }""")
    found = statuses(opfuse.profile(original, {"x": normal(64, 64), "c": True}))
    assert [found[each] for each in ("Tanh", "Abs", "Loop", "Softmax")] == [{"fusable"}] * 2 + [
        {"not ours"}
    ] * 2
    assert "Hardmax" not in found


def test_a_body_counts_once_and_a_slow_run_not_at_all():
    graph = onnx.parser.parse_graph("""g () => () { [first] a = Sin(x)
        [loop] y = Loop(n, c, a) <body = b () => () { p = Cos(v) q = Cos(p) }> }""")
    kernels = list(map(tracing.Kernel, graph.node))

    def run(start, first):
        calls = [("first", "Sin", 0, first)]
        calls += [(f"Cos_{i % 2}", "Cos", first + 10 + 20 * i, (3, 7)[i % 2]) for i in range(4)]
        for name, op_type, at, duration in *calls, ("loop", "Loop", first + 1, 100):
            times = {"ts": start + at, "dur": duration}
            yield {"cat": "Node", "name": f"{name}_kernel_time", "args": {"op_name": op_type}, **times}
        yield {"cat": "Session", "name": "model_run"}

    runs = list(tracing.events_by_run([*run(0, 5), *run(1000, 500), *run(2000, 6)], kernels))
    seconds = tracing.node_seconds(runs, kernels)
    assert [round(seconds[each] * 1e6) for each in (*kernels, *kernels[1].bodies[0])] == [6, 80, 6, 14]


def test_the_bound_counts_only_what_is_fusable():
    parts = Block("a", "fusable", 1, 0.5, 0.3), Block("b", "declined", 1, 0.3), Block("c", "fused", 1, 0.2)
    profile = Profile("m", {}, 0, 3, 1.0, parts, [])
    assert (profile.max_speedup, profile.max_speedup_keeping_products) == pytest.approx((2, 1.25))
    assert Profile("m", {}, 0, 3, 1.0, parts[:1], []).max_speedup is None


def test_a_model_with_few_positions_gets_shorter_inputs():
    original = model(
        """(float[B, T] x) => (float[B, T] y) <int64[1] zero = {0}> {
            length = Shape<start = 1>(x) p = Slice(positions, zero, length) y = Add(x, p) }""",
        positions=normal(40),
    )
    assert opfuse.profile(original).inputs == {"x": [2, 32]}


def test_a_model_in_which_no_node_runs():
    profile = opfuse.profile(model("() => (float[4] y) { y = Neg(w) }", w=normal(4)))
    assert "can gain nothing" in str(profile)
    assert "No node takes any time" in profile.to_html()


def test_weights_are_not_copied_and_no_file_stays(cli, monkeypatch, tmp_path):
    onnx.save(
        model("(float[N, 512] x) => (float[N, 512] y) { y = MatMul(x, w) }", w=normal(512, 512)), "m.onnx"
    )
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    sizes, trace = [], tracing.Tracer.trace

    def measuring(*arguments):
        sizes.extend(each.stat().st_size for each in scratch.rglob("*") if each.is_file())
        return trace(*arguments)

    monkeypatch.setattr(tracing.Tracer, "trace", measuring)
    done = cli("profile", "m.onnx", "--json", "--dim", "N=3")
    data = json.loads(done.out)
    assert (done.status, done.err, data["model"], data["inputs"]) == (0, "", "m.onnx", {"x": [3, 512]})
    assert 0 < sum(sizes) < 10_000
    assert (sorted(os.listdir()), os.listdir(scratch)) == (["m.onnx", "scratch"], [])


def test_the_command_ends_with_the_bound_and_its_page_keeps_names_as_text(cli):
    name, original = "<script>&amp;", attention()
    original.graph.input[0].name = original.graph.node[1].input[0] = name
    onnx.save(original, f"{name}.onnx")
    done = cli("profile", f"{name}.onnx", "--report", "p.html")
    assert done.out.splitlines()[-1].startswith("Fusion could gain at most")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(Path("p.html").read_text())
    assert "script" not in tags
    assert {f"{name}.onnx", "Attention "} <= set(texts)


UNRUNNABLE = """(float[N, 3] x) => (float[7, 3] y) <int64[2] size = {7, 3}> {
    r = Reshape(x, size) p = Mul(r, s) y = Add(p, s) }"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give --inputs, or set N with --dim"),
        (("--dim", "M=2"), "no dimension 'M'"),
        (("--inputs", "in.npz"), "in.npz: the model has no input 'z'"),
        (("--report", "r.txt"), "must end in .json or .html"),
    ],
)
def test_bad_input_gets_one_error(cli, arguments, message):
    onnx.save(model(UNRUNNABLE, s=normal(3)), "m.onnx")
    np.savez("in.npz", z=normal(2))
    done = cli("profile", "m.onnx", "--json", *arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err


@pytest.mark.parametrize(
    ("original", "options", "expected"),
    [
        (affine_model(), (), "Scale and bias <small>fused, 1 site"),
        (affine_model(), ("--no-verify",), "Not profiled: --no-verify"),
        (model(UNRUNNABLE, s=normal(3)), (), "Not profiled: the model does not run"),
    ],
)
def test_the_report_opens_with_a_summary_and_has_a_profile_or_says_why_not(cli, original, options, expected):
    onnx.save(original, "m.onnx")
    assert cli("optimize", "m.onnx", "-o", "f.onnx", "--report", "r.html", *options).status == 0
    page = Path("r.html").read_text()
    assert expected in page
    assert page.count("</html>") == 1
    opening = page[: page.index("<h2>")]
    assert all(each in opening for each in ("<h1>m.onnx", "1 Scale.", "erified: ", "Try next"))


def test_the_report_is_written_even_if_the_profiler_has_no_room(cli, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(tracing, "Tracer", full)
    onnx.save(affine_model(), "m.onnx")
    assert cli("optimize", "m.onnx", "-o", "f.onnx", "--report", "r.html").status == 0
    assert "Not profiled: No space left" in Path("r.html").read_text()


def test_every_pass_and_operator_has_one_of_the_same_kinds():
    assert set(map(kinds.of_rule, RULES)) == set(map(kinds.of_operator, OPERATORS))
