"""An RmsNorm takes in the Add before it, as of a residual connection."""

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of, shape_of
from opfuse.core.patterns import Match, Var, op
from opfuse.core.rules import Replacement, rule
from opfuse.custom_ops.add_rms_norm import ADD_RMS_NORM
from opfuse.custom_ops.rms_norm import RMS_NORM


def _fits(match: Match) -> bool:
    """AddRmsNorm has one dtype, and broadcasts nothing."""
    total = match["sum"]
    return (
        total.graph is match.result.graph
        and dtype_of(match["gamma"]) == dtype_of(total)
        and shape_of(match["x1"]) == shape_of(match["x2"]) is not None
    )


PATTERN = op.fused(
    RMS_NORM, (Var("x1") + Var("x2")).named("sum"), Var("gamma"), epsilon=Var("epsilon")
).where(_fits)


@rule("add-rms-norm", PATTERN)
def fuse_residual(match: Match, b: Builder) -> Replacement:
    """An RmsNorm and the Add that gives its x become AddRmsNorm."""
    operands = match["x1"], match["x2"], match["gamma"]
    *results, total = b.fused(ADD_RMS_NORM, *operands, epsilon=match.found["epsilon"])
    pairs = zip(match.root.outputs, results, strict=False)
    return {old: new for old, new in pairs if graphs.is_used(old)} | {match["sum"]: total}
