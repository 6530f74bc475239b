"""Every pass takes an axis of size 0: it declines, or fuses and keeps the result."""

import numpy as np
import pytest

import opfuse
from support import fuse, model, normal

SITES = {
    "scale": "p = Mul(z, s) y = Sub(p, s)",
    "scale-no-bias": "y = Mul(z, s)",
    "normalize": "p = Sub(z, s) y = Div(p, s)",
    "log-likelihood": "l = LogSoftmax(z) y = GatherElements<axis = 1>(l, u)",
    "row-statistics": """m = ReduceMax(z, axes) d = Sub(z, m) e = Exp(d) q = ReduceSum(e, axes)
        g = GatherElements<axis = 1>(d, u) y = Mul(q, g)""",
}


SIZES = [(0, 4, 5), (3, 0, 5), (0, 4, 0)]


def behind_a_head(site, result, rows, hidden, classes):
    return model(
        f"""(float[{rows}, {hidden}] x, int64[{rows}] t) => ({result} y) {{
            z = MatMul(x, w) u = Unsqueeze(t, axes) {site} }}""",
        w=normal(hidden, classes),
        s=2 + normal(classes) / 9,
        axes=[1],
    )


@pytest.mark.parametrize("name", SITES)
@pytest.mark.parametrize(("rows", "hidden", "classes"), SIZES)
def test_an_empty_axis(name, rows, hidden, classes):
    feed = {"x": normal(rows, hidden), "t": np.ones(rows, np.int64)}
    fuse(behind_a_head(SITES[name], "float[?, ?]", rows, hidden, classes), feed, passes=[name, "lm-head"])


@pytest.mark.parametrize("sizes", SIZES)
def test_an_empty_loss_node_gets_a_decision(sizes):
    """ONNX Runtime does not load the original without rows, so there is no result to compare."""
    original = behind_a_head("y = SoftmaxCrossEntropyLoss(z, t)", "float", *sizes)
    report = opfuse.optimize(original, verify=False).report
    assert "softmax-cross-entropy" in [each.rule for each in (*report.fused, *report.declined)]
