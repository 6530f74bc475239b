"""Elementwise sites: another last bit is accepted, whatever follows it, and another expression is not."""

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.verification.comparison import Tolerance
from opfuse.verification.cuts import Cut
from opfuse.verification.expressions import SecondLook
from opfuse.verification.pair import Pair
from opfuse.verification.samples import Sample
from support import fused_nodes, model, normal, run_stock

CHAIN = "a = Mul(x, g) b = Sin(a) c = Exp(b) d = Tanh(c) e = Add(d, x)"
NUMBERS = {"g": normal(64), "big": np.float32(1e6), "one": 1}
TAILS = {
    "nothing": "y = Neg(e)",
    "a tie in the chain": "l = Log(c) k = Greater(l, b) y = Where(k, e, x)",
    "the sine of a phase": "s = CumSum(e, one) m = Mul(s, big) y = Sin(m)",
    "the sine of a phase in the chain": "m = Mul(e, big) y = Sin(m)",
}


def pair(tail):
    original = model(f"(float[N, 64] x) => (float[N, 64] y) {{ {CHAIN} {TAILS[tail]} }}", **NUMBERS)
    return original, opfuse.optimize(original, passes=["elementwise"], verify=False).model


@pytest.mark.parametrize("tail", TAILS)
def test_a_right_expression_passes(tail):
    original, fused = pair(tail)
    assert fused_nodes(fused)
    assert opfuse.verify(original, fused).status == "passed"


@pytest.mark.parametrize("tail", ["the sine of a phase", "the sine of a phase in the chain"])
def test_a_wrong_expression_is_caught(tail):
    original, _ = pair(tail)
    other = onnx.ModelProto.FromString(original.SerializeToString())
    next(node for node in other.graph.node if node.op_type == "Tanh").op_type = "Erf"
    wrong = opfuse.optimize(other, passes=["elementwise"], verify=False).model
    with pytest.raises(opfuse.CheckFailedError, match="the result of the site"):
        opfuse.verify(original, wrong)


def test_a_wrong_kernel_is_not_excused_by_its_right_expression():
    original, fused = pair("nothing")
    loaded = io.load(fused)
    infer(loaded)
    both = Pair(original, loaded, Tolerance())
    cut = Cut(both.diff, loaded.graph.outputs[0], set(both.diff.twins.values()))
    feed = {"x": normal(4, 64)}
    [expected] = run_stock(original, feed)
    wrong = expected + 1
    judged = SecondLook(both, cut, Tolerance()).result(Sample(feed, {"y": expected}), wrong)
    assert (judged == wrong).all()


def test_a_node_with_several_results_gets_inputs_that_fit_together():
    """Inference cannot tell that the two selections are equally long, and only the second result needs that."""
    original = model(
        """(float[N, 64] x, bool[N] keep) => (float[?, 64] c, float[?, 64] y) {
            u = Compress<axis = 0>(x, keep) n = Neg(x) v = Compress<axis = 0>(n, keep)
            a = Mul(u, g) b = Sin(a) c = Exp(b) d = Add(c, v) y = Tanh(d) }""",
        g=normal(64),
    )
    result = opfuse.optimize(original, passes=["elementwise"])
    assert [len(node.output) for node in fused_nodes(result.model)] == [2]
    assert result.report.verification.status == "passed"


def test_a_sigmoid_that_the_runtime_rounds_to_zero_passes():
    original = model("(float[N, 64] x) => (float[N, 64] y) { a = Add(x, g) y = Sigmoid(a) }", g=normal(64))
    feed = {"x": np.linspace(-25, -9, 32 * 64, dtype=np.float32).reshape(32, 64)}
    result = opfuse.optimize(original, passes=["elementwise"], inputs=feed)
    assert fused_nodes(result.model)
    assert result.report.verification.status == "passed"
