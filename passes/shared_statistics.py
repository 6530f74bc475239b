"""What a fused loss's statistics already hold, as a z-loss or a second loss on the same logits needs them."""

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph.facts import FLOAT32
from opfuse.core.patterns import ROW, Match, Var, beside, equality, op, rows
from opfuse.core.rules import Declined, Replacement, rule
from opfuse.custom_ops._statistics import shift_for
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM, WHOLE_VOCABULARY
from opfuse.passes.support.shaping import in_place_of

logits = rows("logits", full=False)
STATISTICS = op.fused(ONLINE_MAX_SUM, logits, Var("target"), vocab_end_index=Var("end"))
PATTERN = (
    op.ReduceMax(logits, axes=ROW)
    | op.ReduceLogSumExp(logits, axes=ROW)
    | op.fused(ONLINE_MAX_SUM, logits, Var("target"), vocab_end_index=WHOLE_VOCABULARY)
)


def _first_statistics(match: Match) -> Match | None:
    found = (
        each
        for each in beside(STATISTICS, "logits", match.rows("logits"))
        if each.root.graph is match.root.graph
    )
    first = next(found, None)
    return None if first is None or first.root is match.root else first


@rule("shared-statistics", PATTERN.having("first", _first_statistics, size=1))
def reuse_statistics(match: Match, b: Builder) -> Replacement | Declined:
    """A logsumexp, a maximum or a second loss of a fused loss's logits is taken from its statistics."""
    first = match.found["first"]
    maximum, total, predicted = first.root.outputs
    if "target" not in match:
        vector = maximum if match.root.op_type == "ReduceMax" else b.Add(b.Log(total), maximum)
        return in_place_of(b, Ruler(b, match["logits"]), {match.result: vector})
    if first.found["end"] != WHOLE_VOCABULARY or not equality.same(first["target"], match["target"]):
        logit = b.GatherElements(first["logits"], b.unsqueeze(match["target"], [1]), axis=1)
        predicted = b.Sub(b.squeeze(b.cast(logit, FLOAT32), [1]), shift_for(b, maximum))
    return dict(zip(match.root.outputs, (maximum, total, predicted), strict=False))
