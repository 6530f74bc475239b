import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.core.io import protos
from support import BACKENDS, assert_close, fused_nodes, labels, model, normal, operators, run_stock

V = 300
ALL = "loss", "log_prob", "entropy", "argmax"
WEIGHTS = {"table": normal(V, 8), "head": normal(8, V), "cap": np.float32(3), "bias": normal(V)}
WEIGHTS["masks"] = np.where(np.arange(V) % 7 == 3, -np.inf, 0).astype(np.float32)
HEADS = {
    "plain": "scores = MatMul(h, head)",
    "capped": "p = MatMul(h, head) q = Add(p, bias) d = Div(q, cap) t = Tanh(d) scores = Mul(t, cap)",
    "masked": "p = MatMul(h, head) scores = Add(p, masks)",
}


def language_model(head="plain", outputs="", more="", opset=18):
    body = f"e = Gather(table, ids) h = Tanh(e) {HEADS.get(head, head)} {more}"
    used = {name: weight for name, weight in WEIGHTS.items() if name in body}
    return model(f"(int64[B, T] ids) => (float[B, T, {V}] scores{outputs}) {{ {body} }}", opset, **used)


def batch(*shape):
    targets = labels(V, *shape)
    targets[targets % 7 == 3] = -100
    return {"ids": labels(V - 1, *shape), "labels": targets}


def expected(original, feed, shift):
    logits, targets = run_stock(original, {"ids": feed["ids"]})[0].astype(np.float64), feed["labels"]
    if shift:
        logits, targets = logits[:, :-1], targets[:, 1:]
    shifted = logits - logits.max(-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    counts = targets != -100
    picked = np.where(counts, np.take_along_axis(logs, np.maximum(targets, 0)[..., None], -1)[..., 0], 0)
    entropy = -(np.exp(logs) * np.where(np.isinf(logs), 0, logs)).sum(-1)
    floats = -picked.sum() / counts.sum(), picked, entropy
    return [*(np.asarray(each, np.float32) for each in floats), logits.argmax(-1)]


def holds_logits(proto):
    wide = "MatMul", "Gemm", "LogSoftmax", "OnlineMaxSum", "RowStatistics"
    return any(operators(proto)[each] for each in wide)


@pytest.mark.parametrize(("head", "shift"), [("plain", False), ("capped", True), ("masked", True)])
def test_all_four_scores_without_the_logits(head, shift):
    original = language_model(head)
    result = opfuse.score(original, shift=shift, outputs=ALL)
    assert result.report.verification.status == "passed"
    assert "not fused" not in str(result.report)
    assert not [each for each in result.report.declined if each.node.startswith("score/")]
    onnx.checker.check_model(result.model, full_check=True)
    assert not holds_logits(result.model)
    for backend in BACKENDS:
        session = opfuse.InferenceSession(result.model, backend=backend)
        assert [each.name for each in session.get_outputs()] == list(ALL)
        assert [each.shape for each in session.get_inputs()] == [["B", "T"]] * 2
        for feed in batch(3, 9), batch(1, 2):
            for got, want in zip(session.run(None, feed), expected(original, feed, shift), strict=True):
                assert_close(got, want)


@pytest.mark.parametrize("index", range(4), ids=ALL)
def test_each_score_alone(index):
    original, feed = language_model(), batch(2, 5)
    scored = opfuse.score(original, outputs=ALL[index], verify=False).model
    assert holds_logits(scored) == (ALL[index] == "argmax")  # for which so few classes are not worth it
    assert_close(opfuse.InferenceSession(scored).run(None, feed)[0], expected(original, feed, False)[index])


@pytest.mark.parametrize(
    "source",
    [language_model(opset=9), opfuse.optimize(language_model("capped"), verify=False).model],
    ids=["opset 9", "already fused"],
)
def test_the_loss_is_the_default_whatever_the_source(source):
    scored, feed = opfuse.score(source, verify=False).model, batch(2, 5)
    assert not holds_logits(scored)
    [loss] = opfuse.InferenceSession(scored).run(None, feed)
    assert_close(loss, expected(source, feed, False)[0])


def test_other_outputs_stay_and_the_logits_on_request():
    more = "loss = Neg(h) v = MatMul(loss, square) cache = Reshape(v, heads)"
    original = language_model(outputs=", float[B, T, 8] h, float[B, T, 2, 4] cache", more=more)
    original.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name)
        for name, array in (("square", normal(8, 8)), ("heads", np.array([0, 0, 2, 4])))
    )
    feed = batch(2, 5)
    logits, *others = run_stock(original, {"ids": feed["ids"]})
    for keep in False, True:
        scored = opfuse.score(original, keep_logits=keep, verify=False).model
        assert [each.name for each in scored.graph.output] == ["loss", *["scores"] * keep, "h", "cache"]
        want = [expected(original, feed, False)[0], *[logits] * keep, *others]
        for pair in zip(opfuse.InferenceSession(scored).run(None, feed), want, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_labels_are_an_error_that_says_so(backend):
    scored = opfuse.score(language_model(), outputs=ALL, verify=False).model
    session, feed = opfuse.InferenceSession(scored, backend=backend), batch(2, 3)
    for wrong in -1, V:
        with pytest.raises(Exception, match="a label is out of range"):
            session.run(None, {**feed, "labels": np.full((2, 3), wrong)})
    for shape in (3, 2), (2, 2), (1, 3):
        with pytest.raises(Exception, match="labels must have the shape"):
            session.run(None, {**feed, "labels": np.zeros(shape, np.int64)})


def test_no_label_that_counts_and_no_position():
    session = opfuse.InferenceSession(
        opfuse.score(language_model(), shift=True, outputs=ALL, verify=False).model
    )
    loss, log_prob, *_ = session.run(None, {**batch(2, 3), "labels": np.full((2, 3), -100)})
    assert np.isnan(loss)
    assert not log_prob.any()
    assert [each.shape for each in session.run(None, batch(2, 1))[1:]] == [(2, 0)] * 3


def test_an_output_named_logits_comes_before_another_product():
    more = "logits = LayerNormalization(scores, bias)"
    original = language_model(outputs=f", float[B, T, {V}] logits", more=more)
    assert [each.name for each in opfuse.score(original, verify=False).model.graph.output] == [
        "loss",
        "scores",
    ]


QUANTISED = """q, step, zero = DynamicQuantizeLinear(h) w = Cast<to = 3>(head) p = MatMulInteger(q, w, zero)
    f = Cast<to = 1>(p) scores = Mul(f, step)"""


@pytest.mark.parametrize(
    ("head", "options", "reason"),
    [
        (QUANTISED, {}, "MatMul or Gemm of floats"),
        ("plain", {"outputs": "argmax"}, "4096 classes"),
        ("plain", {"keep_logits": True}, "also a graph output"),
    ],
    ids=["quantised", "argmax", "kept"],
)
def test_the_report_says_why_the_logits_are_held(head, options, reason):
    report = str(opfuse.score(language_model(head), verify=False, **options).report)
    assert "still holds the logits" in report
    assert reason in report


TWO_HEADS = language_model(outputs=f", float[B, T, {V}] other", more="other = MatMul(e, head)")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (TWO_HEADS, {}, r"several outputs.*--logits.*'scores' float32\[B, T, 300\], 'other'"),
        (TWO_HEADS, {"logits": "score"}, "no output 'score'.*did you mean"),
        (model("(float[B, 4] x) => (float[B, 4] y) { y = Relu(x) }"), {}, "no output.*candidates are 'y'"),
        (model("(float[B] x) => (float[B] y) { y = Relu(x) }"), {}, "no output can be the logits"),
        (language_model("p = MatMul(h, head) scores = Softmax(p)"), {}, "holds probabilities"),
        (
            language_model(
                "p = MatMul(h, head) q = Softmax(p) r = Cast<to = 10>(q) scores = Cast<to = 1>(r)"
            ),
            {"logits": "scores"},
            "holds probabilities",
        ),
        (language_model(), {"shift": True, "dims": {"T": 1}}, "two positions or more"),
        (language_model(), {"outputs": "los"}, "has no 'los'"),
        (language_model(), {"outputs": []}, "at least one"),
        (language_model(outputs=", float[B, T, 8] loss", more="loss = Neg(h)"), {}, "already has.*'loss'"),
        (opfuse.score(language_model(), verify=False).model, {}, "already takes labels"),
    ],
)
def test_what_cannot_be_scored(source, options, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.score(source, **options)


def test_the_command_streams_its_weights(cli):
    onnx.save(
        onnx.ModelProto.FromString(TWO_HEADS.SerializeToString()),
        "lm.onnx",
        save_as_external_data=True,
        location="lm.data",
    )
    assert cli("score", "lm.onnx", "-o", "out.onnx").status == 2
    assert cli("score", "lm.onnx", "-o", "lm.onnx", "--logits", "other").status == 2
    done = cli(
        "score", "lm.onnx", "-o", "out.onnx", "--logits", "other", "--shift", "--outputs", "argmax,loss"
    )
    assert (done.status, "Verified" in done.out) == (0, True)
    saved = onnx.load("out.onnx", load_external_data=False)
    assert [each.name for each in saved.graph.output] == ["argmax", "loss", "scores"]
    assert any(map(protos.is_external, saved.graph.initializer))
    assert Path("lm.data").exists()


@pytest.mark.pretrained
def test_the_manuals_examples_give_pytorchs_perplexity(cli):
    import torch

    from opfuse.models import causal_lm

    module = causal_lm.load("distilbert/distilgpt2")
    causal_lm.export(module, Path("distilgpt2.onnx"), "torchscript", logits=True)
    assert (
        cli("score", "distilgpt2.onnx", "-o", "scored.onnx", "--shift", "--outputs", "loss,log_prob").status
        == 0
    )
    manual, names = (Path(__file__).parents[1] / "docs/scoring.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    ids = torch.from_numpy(names["ids"])
    # In float32, PyTorch's own perplexity is off by 6e-6.
    logits = module.lm.double()(ids).logits
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:])
    assert names["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
    assert names["ranking"][0] == " Paris"


def test_verification_accepts_any_of_the_tied_classes_and_no_other():
    """Far beyond its cap, a logit is the cap but for rounding."""
    body = f"{HEADS['capped']} y = ArgMax<axis = 1, keepdims = 0>(scores)"
    weights = {"head": normal(8, 4096), "bias": normal(4096), "cap": WEIGHTS["cap"]}
    original, feed = (
        model(f"(float[N, 8] h) => (int64[N] y) {{ {body} }}", **weights),
        {"h": normal(50, 8) * 4},
    )
    result = opfuse.optimize(original, inputs=feed)
    assert "tied but for rounding" in result.report.verification.detail
    [node] = fused_nodes(result.model)
    next(each for each in node.attribute if each.name == "scale").f = -1
    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(original, result.model, feed)
