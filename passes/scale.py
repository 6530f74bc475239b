"""x * scale + bias, x * scale - bias and bias - x * scale. Negation is exact, so no result changes."""

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph.facts import known_shape, shape_of
from opfuse.core.patterns import Match, Var
from opfuse.core.rules import Declined, Replacement, decline_unless_float, rule, without
from opfuse.passes.support.windows import PRODUCT, build_scale, fit_to_window, scale_window, window_of

bias = Var("bias")
PATTERN = PRODUCT + bias | (PRODUCT - bias).named("minus bias") | (bias - PRODUCT).named("minus product")


def _is_residual(addend: ir.Value, scale: ir.Value, result: ir.Value) -> bool:
    """Whether the addend spans every axis of the result, which the scale does not."""
    spanned = [[dim != 1 for dim in shape_of(value) or ()] for value in (addend, scale, result)]
    return spanned[0] == spanned[2] and sum(spanned[1]) < sum(spanned[0])


@rule("scale", PATTERN)
def fuse_scale(match: Match, b: Builder) -> Replacement | Declined:
    """Mul then Add or Sub, broadcast over a run of axes, becomes Scale."""
    x, bias = match["x"], match["bias"]
    window = scale_window(x, match["scale"])
    if isinstance(window, Declined) and window.lookalike:
        return window
    if _is_residual(bias, match["scale"], match.result):
        return Declined("the addend is full size, like a residual, so it is no bias", lookalike=True)
    if isinstance(window, Declined):
        return window
    if declined := decline_unless_float(bias, "the bias"):
        return declined
    bias_window = window_of(known_shape(x), known_shape(bias), "bias")
    if isinstance(bias_window, Declined):
        return bias_window
    if bias_window != window:
        return Declined("scale and bias span different axes")

    scale = fit_to_window(b, match["scale"], x, window, negate="minus product" in match)
    bias = fit_to_window(b, bias, x, window, negate="minus bias" in match)
    products = [node.outputs[0] for node in match.nodes[1:]]
    reason = "the product is also {}, so the Mul would have to stay"
    return without(products, reason, {match.result: build_scale(b, x, scale, bias, window)}, Ruler(b, x))
