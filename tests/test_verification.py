import numpy as np
import pytest

import opfuse
from opfuse.passes import scale
from opfuse.verification.comparison import compare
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


@pytest.mark.parametrize(
    "tail",
    ["y = vendor.Thing(a)", "r = RandomNormalLike(a) y = Add(a, r)", "z = Sub(a, a) y = Div(z, z)"],
)
def test_no_pass_is_claimed_for_outputs_that_cannot_be_compared(tail):
    original = model(
        f"(float[2, 3] x) => (float[2, 3] y) {{ p = Mul(x, s) a = Add(p, s) {tail} }}", s=normal(3)
    )
    assert opfuse.optimize(original).report.verification.status == "not possible"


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
