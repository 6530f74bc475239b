"""A session takes a loss's softmax in the pass that takes its statistics."""

import json
from pathlib import Path

import numpy as np
import pytest

import opfuse
from opfuse.core.graph.facts import FLOAT16, FLOAT32
from opfuse.models import sites
from opfuse.models.text import from_text
from support import labels, normal, operators, run_stock, session_options


def run(source, feed, folder, threads=2):
    """The outputs, and the operators that ran."""
    options = session_options(threads)
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = opfuse.InferenceSession(source, options)
    outputs = session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    return outputs, {each["args"]["op_name"] for each in events if each["cat"] == "Node"}


@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "skip"),
    [
        (300, 33, FLOAT16, []),
        (3, 40001, FLOAT32, ["elementwise"]),
        (129, 33001, FLOAT32, []),
    ],
)
def test_one_node_gives_statistics_and_softmax(tmp_path, rows, classes, dtype, skip):
    original = sites.decomposed_loss(classes, dtype, softmax=True)
    result = opfuse.optimize(original, verify=False, skip=skip)
    result.save(path := tmp_path / "fused.onnx")
    logits = normal(rows, classes, dtype=dtype.numpy())
    logits[:1] = logits[1:2, ::2] = -np.inf
    logits[3:4, 1], logits[4:5, 2] = np.nan, np.inf
    feed = {"logits": logits, "labels": labels(classes, rows)}
    outputs, ran = run(path, feed, tmp_path)
    assert "OnlineMaxSumAndSoftmax" in ran
    assert "OnlineMaxSumAndSoftmax" not in operators(result.model)
    for got, want in zip(outputs, run_stock(original, feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)
    again, ran = run(result.model, feed, tmp_path, threads=1)
    assert "OnlineMaxSumAndSoftmax" in ran
    for got, want in zip(again, outputs, strict=True):
        np.testing.assert_array_equal(got, want)


def test_no_rows_give_empty_results(tmp_path):
    fused = opfuse.optimize(sites.decomposed_loss(7, FLOAT32, softmax=True), verify=False).model
    outputs, ran = run(fused, {"logits": normal(0, 7), "labels": labels(7, 0)}, tmp_path)
    assert "OnlineMaxSumAndSoftmax" in ran
    assert [each.shape for each in outputs] == [(0,), (0, 7)]


def test_only_a_softmax_of_the_same_logits_and_statistics_moves(tmp_path):
    loss = "ai.opfuse.FusedCrossEntropyLossWithMaxSum"
    model = from_text(
        f"""(float[4, 9] x, float[4, 9] other, int64[4] t)
            => (float[4, 9] a, float[4, 9] b, float[4, 9] c, float[4, 9] d) {{
            m, s, p = ai.opfuse.OnlineMaxSum(x, t)
            twice = Add(s, s)
            first, a = {loss}(m, s, p, "", "", other)
            second, b = {loss}(m, twice, p, "", "", x)
            third, c = {loss}(m, s, p, "", "", x)
            fourth, d = {loss}(m, s, m, "", "", x)
        }}"""
    )
    model.opset_import.add(domain="ai.opfuse", version=1)
    x, other = normal(4, 9), normal(4, 9)
    outputs, ran = run(model, {"x": x, "other": other, "t": labels(9, 4)}, tmp_path)
    total = np.exp(x.astype(np.float64)).sum(1, keepdims=True)
    assert "OnlineMaxSumAndSoftmax" in ran
    np.testing.assert_allclose(outputs, np.exp([other, x - np.log(2), x, x]) / total, rtol=1e-5)
