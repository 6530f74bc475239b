"""Entropy, smoothing, argmax and soft caps, with and without a head."""

import re

import numpy as np
import pytest
from onnx.helper import make_tensor_value_info

import opfuse
from support import assert_close, declined, fuse, model, normal, operators, run_stock, torch_gradients

HEAD, PLAIN_HEAD, ROWS = "LinearRowStatistics", "FusedLinearOnlineMaxSum", "RowStatistics"
WIDE = {"MatMul", "Softmax", "LogSoftmax", "ReduceLogSumExp", "ArgMax", "TopK", "Tanh", "OnlineMaxSum"}
W, CLASS_WEIGHT = normal(4, 11), np.linspace(0.5, 2, 11, dtype=np.float32)
FLOATS = {"cap": 2, "half": 0.5, "minus": -3, "lowest": np.finfo(np.float32).min, "floor": -3}
WEIGHTS = {
    **{name: np.float32(number) for name, number in FLOATS.items()},
    **{"w": W, "bias": normal(11), "cw": CLASS_WEIGHT, "many": normal(4, 4096), "ones": [1, 1]},
    **{"last": [-1], "zero": [0], "one": [1], "two": [2], "end": [2**62], "by_classes": [-1, 11]},
}
FEED = {"h": normal(2, 3, 4), "t": np.array([[0, 10, -1], [3, 7, 7]])}
LOSS = (
    """flat = Reshape(x, by_classes) labels = Reshape(t, last) loss = SoftmaxCrossEntropyLoss(flat, labels)"""
)
PICK = "i = Unsqueeze(t, last) pick = GatherElements<axis = -1>(l, i)"
BROADCAST_PICK = """s = ReduceLogSumExp(x, last) l = Sub(x, s) i = Unsqueeze(t, last) f = Cast<to = 1>(i)
    both = Add(f, l) size = Shape(both) all = Expand(i, size) k = Slice(all, zero, one, two)
    e = Expand(l, size) pick = GatherElements<axis = -1>(e, k)"""
SUM = "y = ReduceSum<keepdims = 0>(q, last)"
ENTROPY = f"l = LogSoftmax(x) p = Exp(l) q = Mul(p, l) {SUM}"
CAP = "r = MatMul(h, w) a = Div(r, cap) c = Tanh(a) x = Mul(c, cap)"


def graph(body, outputs="float[2, S] y", inputs="float[2, S, 4] h", dtype=np.float32):
    text = f"({inputs}, int64[2, S] t) => ({outputs}) {{ {body} }}"
    used = {name: WEIGHTS[name] for name in re.findall(r"\w+", text) if name in WEIGHTS}
    return model(text, **{k: v if isinstance(v, list) else v.astype(dtype) for k, v in used.items()})


def assert_one_head(fused, head=HEAD):
    found = operators(fused)
    assert (found[head], (WIDE | {ROWS}) & set(found)) == (1, set())


TAKEN = {
    "entropy alone": (ENTROPY, "float[2, S] y"),
    "entropy with signs, over all rows": (
        f"l = LogSoftmax(x) p = Softmax(x) n = Neg(p) q = Mul(l, n) y = ReduceMean<keepdims = 0>(q) {PICK}",
        "float y, float[2, S, 1] pick",
    ),
    "entropy from a written-out softmax": (
        f"""m = ReduceMax(x, last) z = Sub(x, m) e = Exp(z) s = ReduceSum(e, last) p = Div(e, s) q = Mul(p, x)
        {SUM} g = Log(s) lse = Add(m, g)""",
        "float[2, S] y, float[2, S, 1] lse",
    ),
    "smoothing with a Neg": (
        f"g = LogSoftmax(x) l = Neg(g) {PICK} y = ReduceSum(l, last)",
        "float[2, S, 1] y, float[2, S, 1] pick",
    ),
    "smoothing with class weights, and a z-loss": (
        f"{LOSS} l = LogSoftmax(x) q = Mul(cw, l) {SUM} z = ReduceLogSumExp(x, last)",
        "float[2, S] y, float loss, float[2, S, 1] z",
    ),
    "Categorical's log_prob and entropy, from TorchScript": (
        f"{BROADCAST_PICK} c = Clip(l, lowest) p = Softmax(l) q = Mul(c, p) {SUM}",
        "float[2, S] y, float[2, S, 1] pick",
    ),
    "the mean logit": (f"{LOSS} y = ReduceMean(x, last)", "float[2, S, 1] y, float loss"),
    "accuracy on shifted logits": (
        f"{LOSS} s = Slice(x, zero, last, one) y = ArgMax<axis = 2, keepdims = 0>(s)",
        "int64[2, ?] y, float loss",
    ),
    "the best log-probability and probability": (
        f"l = LogSoftmax(x) {PICK} v, y = TopK(l, one) p = Exp(l) best = ReduceMax(p, last)",
        "int64[2, S, 1] y, float[2, S, 1] v, float[2, S, 1] best, float[2, S, 1] pick",
    ),
}


@pytest.mark.parametrize(("body", "outputs"), TAKEN.values(), ids=TAKEN)
def test_the_head_is_fused(body, outputs):
    assert_one_head(fuse(graph(f"x = MatMul(h, w) {body}", outputs), FEED).model)


@pytest.mark.parametrize(
    ("body", "is_nan"),
    [
        (ENTROPY, True),
        (
            f"s = ReduceLogSumExp(x, last) l = Sub(x, s) c = Clip(l, lowest) p = Softmax(l) q = Mul(c, p) {SUM}",
            False,
        ),
    ],
)
def test_a_masked_logit_keeps_its_entropy(body, is_nan):
    original = graph(body, inputs="float[2, S, 11] x")
    feed = {"x": normal(2, 3, 11), "t": FEED["t"]}
    feed["x"][0, 0, 4] = -np.inf
    assert np.isnan(run_stock(original, feed)[0][0, 0]) == is_nan
    found = operators(fuse(original, feed).model)
    assert (found[ROWS], WIDE & set(found)) == (1, set())


@pytest.mark.parametrize(
    "body",
    [
        "r = MatMul(h, w) s = Add(r, bias) a = Mul(half, s) c = Tanh(a) d = Mul(minus, c) x = Div(d, cap)",
        "r = MatMul(h, w) x = Tanh(r)",
    ],
)
def test_a_soft_cap(body):
    original = graph(f"{body} {LOSS} l = Identity(x) {PICK}", "float loss, float[2, S, 1] pick")
    found = operators(fuse(original, FEED).model)
    assert (found[HEAD], found["MatMul"]) == (1, 0)


@pytest.mark.parametrize("earlier", [["softmax-cross-entropy"], ["softmax-cross-entropy", "elementwise"]])
def test_a_soft_cap_that_an_earlier_run_left(earlier):
    original = graph(f"{CAP} {LOSS}", "float loss")
    fused = opfuse.optimize(original, passes=earlier, verify=False).model
    assert ("Tanh" in operators(fused)) != ("elementwise" in earlier)
    assert_one_head(fuse(fused, FEED).model)


@pytest.mark.parametrize(
    "steps", ["a = Mul(r, half)", "u = Cast<to = 1>(r) c = Tanh(u) n = Cast<to = 10>(c) a = Mul(n, cap)"]
)
def test_a_sixteen_bit_head_takes_its_scale_and_cap(steps):
    body = f"r = MatMul(h, w) {steps} x = Cast<to = 1>(a) {LOSS}"
    original = graph(body, "float loss", "float16[2, S, 4] h", np.float16)
    assert_one_head(fuse(original, {**FEED, "h": FEED["h"].astype(np.float16)}, tolerance=2e-3).model)
    chip = opfuse.optimize(original, target="Ascend910B3", verify=False)
    assert operators(chip.model)["FusedCrossEntropyLossWithMaxSum"] == operators(chip.model)["MatMul"] == 1
    assert f"has no {'soft cap' if 'Tanh' in steps else 'scale'}" in chip.report.decisions()


def test_a_broadcast_that_is_only_measured_keeps_no_logits():
    body = f"x = MatMul(h, w) {BROADCAST_PICK}"
    assert_one_head(fuse(graph(body, "float[2, S, 1] pick"), FEED).model, PLAIN_HEAD)
    assert "read by Add" in declined(graph(body, "float[2, S, 1] pick, float[2, S, 11] both"))


def test_a_cap_without_a_head():
    found = operators(fuse(graph(f"{CAP} {LOSS}", "float loss, float[2, S, 11] r"), FEED).model)
    assert (found[ROWS], WIDE & set(found), found["Elementwise"]) == (1, {"MatMul"}, 0)


def test_dpo_beside_a_plain_loss_shares_one_head():
    body = """r = MatMul(h, w) s = Slice(r, zero, last, one) u = Slice(t, one, end, one) l = LogSoftmax(s)
        i = Unsqueeze(u, last) y = GatherElements<axis = 2>(l, i)
        c = Slice(r, zero, one, zero) d = Slice(c, zero, last, one) flat = Reshape(d, by_classes)
        v = Slice(u, zero, one, zero) labels = Reshape(v, last)
        loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(flat, labels)"""
    original = graph(body, "float[2, ?, 1] y, float loss")
    assert_one_head(fuse(original, FEED).model, PLAIN_HEAD)
    assert opfuse.optimize(original).report.verification.status == "passed"


def test_sizes_that_the_exporter_named_after_a_slice():
    body = """r = MatMul(h, w) s = Slice(r, zero, last, one) u = Slice(t, one, end, one) l = LogSoftmax(s)
        i = Unsqueeze(u, last) g = GatherElements<axis = 2>(l, i) y = ReduceSum<keepdims = 0>(g) size = Shape(s)"""
    original = graph(body, "float y, int64[3] size")
    original.graph.value_info.extend(
        [make_tensor_value_info("s", 1, [2, "S - 1", 11]), make_tensor_value_info("u", 7, [2, "S - 1"])]
    )
    assert_one_head(fuse(original, FEED).model, PLAIN_HEAD)
    assert opfuse.optimize(original, skip="lm-head").report.verification.status == "passed"


def test_a_loop_over_the_batch_gets_a_head_for_each_row():
    rows = " ".join(
        f"s{n} = Squeeze(x{n}, zero) l{n} = LogSoftmax(s{n}) i{n} = Transpose(t{n}) "
        f"y{n} = GatherElements<axis = 1>(l{n}, i{n})"
        for n in range(2)
    )
    body = f"{CAP} x0, x1 = Split(x, ones) t0, t1 = Split(t, ones) {rows} y = Concat<axis = 1>(y0, y1)"
    found = operators(fuse(graph(body, "float[S, 2] y"), FEED).model)
    assert (found[HEAD], WIDE & set(found)) == (2, set())


def test_an_argmax_alone_needs_a_vocabulary():
    top = "p = Softmax(x) y = ArgMax<axis = -1, keepdims = 0>(p)"
    assert declined(graph(f"x = MatMul(h, w) {top}", "int64[2, S] y")) == ""
    assert declined(graph(f"x = MatMul(h, many) {top}", "int64[2, S] y, float[2, S, 4096] x")) == ""
    assert_one_head(fuse(graph(f"x = MatMul(h, many) {top}", "int64[2, S] y"), FEED).model)


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        (ENTROPY, "float[2, S] y, float[2, S, 11] p", "a graph output"),
        (f"p = Softmax(x) l = Log(p) q = Mul(p, l) {SUM}", "float[2, S] y", "underflows"),
        (
            f"l = LogSoftmax(x) {PICK} y = ArgMax<axis = 2, select_last_index = 1>(l)",
            "int64[2, S, 1] y, float[2, S, 1] pick",
            "last of equal",
        ),
        (f"l = LogSoftmax(x) c = Clip(l, floor) p = Exp(l) q = Mul(p, c) {SUM}", "float[2, S] y", ""),
        (f"l = LogSoftmax(x) p = Softmax<axis = 1>(x) q = Mul(p, l) {SUM}", "float[2, S] y", ""),
        (f"l = LogSoftmax(x) a = Mul(x, half) p = Softmax(a) q = Mul(p, l) {SUM}", "float[2, S] y", ""),
    ],
    ids=[
        "an output",
        "Log of Softmax",
        "the last index",
        "a clamp that bites",
        "another axis",
        "other logits",
    ],
)
def test_near_misses_stay(body, outputs, reason):
    assert reason in declined(graph(f"x = MatMul(h, w) {body}", outputs))


def test_a_chip_says_what_it_lacks():
    assert "has no entropy" in declined(graph(f"x = MatMul(h, w) {ENTROPY}"), target="Ascend910B3")


def test_the_gradient_is_pytorchs():
    import torch

    def plain(w, h):
        x = 2 * torch.tanh(h @ w / 2)
        logp = x.log_softmax(-1)
        loss = torch.nn.functional.cross_entropy(x.reshape(-1, 11), torch.from_numpy(FEED["t"] % 11).ravel())
        rows = (logp.exp() * logp).sum(-1) + (logp * torch.from_numpy(CLASS_WEIGHT)).mean(-1)
        return loss + (rows + x.logsumexp(-1) ** 2).sum()

    body = f"""{CAP} {LOSS} {ENTROPY} k = Mul(l, cw) m = ReduceMean<keepdims = 0>(k, last)
        z = ReduceLogSumExp<keepdims = 0>(x, last) zz = Mul(z, z) rows = Sum(y, m, zz)
        total = ReduceSum<keepdims = 0>(rows) all = Add(loss, total)"""
    fused = opfuse.optimize(graph(body, "float all"), verify=False).model
    assert_one_head(fused)
    gradients = run_stock(opfuse.grad(fused, "all", ["w", "h"]).model, FEED)[1:]
    for got, want in zip(gradients, torch_gradients(plain, W, FEED["h"]), strict=True):
        assert_close(got, want, 1e-4)
