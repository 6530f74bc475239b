import numpy as np
import pytest

import opfuse
from support import declined, fuse, fused_nodes, model, normal, operators

SOFTMAX = "mc = Unsqueeze(m, last) z = Sub(x, mc) e = Exp(z) sc = Unsqueeze(s, last) probs = Div(e, sc)"
LOSS = "l = Log(s) loss = Sub(l, p)"


def tail(body, rows="N", more_outputs="", opset=18):
    return model(
        f"""(float[{rows}, V] x, float[{rows}] m, float[{rows}] s, float[{rows}] p)
            => (float[{rows}] loss, float[{rows}, V] probs {more_outputs}) {{ {body} }}""",
        opset,
        last=[-1],
        first=[0],
    )


def feed(*rows, width=5):
    return {
        "x": normal(*rows, width),
        "m": normal(*rows),
        "s": np.abs(normal(*rows, seed=1)),
        "p": normal(*rows, seed=2),
    }


@pytest.mark.parametrize("body", [f"{LOSS} {SOFTMAX}", f"{SOFTMAX} {LOSS}"])
def test_both_halves_become_one_node(body):
    assert operators(fuse(tail(body), feed(4), feed(1), feed(0)).model) == {
        "FusedCrossEntropyLossWithMaxSum": 1
    }


@pytest.mark.parametrize("opset", [13, 18])
def test_statistics_of_rank_two(opset):
    fused = fuse(tail(f"{LOSS} {SOFTMAX}", "S, B", opset=opset), feed(3, 2), feed(3, 0), feed(0, 2)).model
    assert "Exp" not in operators(fused)


@pytest.mark.parametrize("loss", ["l = Log(s) loss = Sub(p, l)", "l = Log(s) n = Neg(p) loss = Add(n, l)"])
def test_other_spellings(loss):
    softmax = SOFTMAX.replace("probs = Div(e, sc)", "r = Reciprocal(sc) probs = Mul(r, e)")
    assert not {"Exp", "Log"} & set(operators(fuse(tail(f"{loss} {softmax}"), feed(4)).model))


def test_softmax_that_is_read_before_the_loss_is_computed():
    body = f"{SOFTMAX} twice = Add(probs, probs) late = Neg(p) l = Log(s) loss = Sub(l, late)"
    assert fuse(tail(body, more_outputs=", float[N, V] twice"), feed(4)).report.fused


def test_exponentials_with_another_reader_stay():
    fused = fuse(
        tail(f"{LOSS} {SOFTMAX}", more_outputs=", float[N, V] e"), feed(4), skip=["elementwise"]
    ).model
    assert (operators(fused)["Exp"], operators(fused)["Div"]) == (1, 0)


def test_a_sum_that_arrives_through_a_collective():
    original = model(
        """(float[N, V] x, float[N] m, float[N] p) => (float[N] loss) {
            mc = Unsqueeze(m, last) z = Sub(x, mc) e = Exp(z) part = ReduceSum<keepdims = 0>(e, last)
            s = com.microsoft.AllReduce(part) l = Log(s) loss = Sub(l, p) }""",
        last=[-1],
    )
    [node] = fused_nodes(opfuse.optimize(original, verify=False, passes=["loss-tail"]).model)
    assert list(node.input) == ["m", "s", "p"]


def test_a_bare_log_minus_is_no_loss():
    assert "not known to be a softmax" in declined(tail(f"{LOSS} probs = Identity(x)"))


def test_statistics_along_the_other_axis_are_no_softmax():
    square = tail(f"{LOSS} {SOFTMAX.replace('last', 'first')}", rows="V")
    assert "not known to be a softmax" in declined(square)


def test_a_fusion_that_would_feed_itself_is_declined():
    body = f"{SOFTMAX} top = ReduceMax<keepdims = 0>(probs, last) l = Log(s) loss = Sub(l, top)"
    assert "feed itself" in declined(tail(body))


def test_rows_that_might_broadcast_are_declined():
    original = tail(f"{LOSS} {SOFTMAX}")
    original.graph.input[3].type.tensor_type.shape.dim[0].dim_param = "M"
    assert "not proven to have the same rows" in declined(original)
