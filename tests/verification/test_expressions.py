"""Elementwise sites: another last bit is accepted, whatever follows it, and another expression is not."""

import numpy as np
import onnx
import pytest

import opfuse
from support import fused_nodes, model, normal

CHAIN = "a = Mul(x, g) b = Sin(a) c = Exp(b) d = Tanh(c) e = Add(d, x)"
NUMBERS = {"g": normal(64), "big": np.float32(1e6), "half": np.float32(0.5), "one": 1}
TAILS = {
    "nothing": "y = Identity(e)",
    "a floor": "s = CumSum(e, one) m = Mul(s, big) y = Floor(m)",
    "a floor in the chain": "m = Mul(e, big) y = Floor(m)",
    "a tie in the chain": "l = Log(c) k = Greater(l, b) y = Where(k, e, x)",
    "the sine of a phase": "s = CumSum(e, one) m = Mul(s, big) y = Sin(m)",
    "the sine of a phase in the chain": "m = Mul(e, big) y = Sin(m)",
    "a small difference": "h = Mul(x, half) p = Exp(h) l = Log(p) t = Sub(l, h) y = Mul(t, e)",
}


def pair(tail):
    original = model(f"(float[N, 64] x) => (float[N, 64] y) {{ {CHAIN} {TAILS[tail]} }}", **NUMBERS)
    return original, opfuse.optimize(original, passes=["elementwise"], verify=False).model


@pytest.mark.parametrize("tail", TAILS)
def test_a_right_expression_passes(tail):
    original, fused = pair(tail)
    assert fused_nodes(fused)
    assert opfuse.verify(original, fused).status == "passed"


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(("old", "new"), [("Sin", "Cos"), ("Tanh", "Erf"), ("Add", "Sub")])
def test_a_wrong_expression_is_caught(tail, old, new):
    original, _ = pair(tail)
    other = onnx.ModelProto.FromString(original.SerializeToString())
    next(node for node in other.graph.node if node.op_type == old).op_type = new
    wrong = opfuse.optimize(other, passes=["elementwise"], verify=False).model
    with pytest.raises(opfuse.CheckFailedError):
        opfuse.verify(original, wrong)
