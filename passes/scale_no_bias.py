"""x * scale alone. It saves no pass over x on a CPU, so it is off by default."""

from opfuse.core.building.builder import Builder
from opfuse.core.patterns import Match
from opfuse.core.rules import Declined, Replacement, rule
from opfuse.passes.support.windows import PRODUCT, build_scale, fit_to_window, scale_window


@rule("scale-no-bias", PRODUCT, default=False)
def fuse_lone_mul(match: Match, b: Builder) -> Replacement | Declined:
    """A lone Mul, broadcast over a run of axes, becomes Scale without a bias."""
    x = match["x"]
    window = scale_window(x, match["scale"])
    if isinstance(window, Declined):
        return window
    return {match["product"]: build_scale(b, x, fit_to_window(b, match["scale"], x, window), None, window)}
