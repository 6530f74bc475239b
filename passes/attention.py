"""softmax(query @ key^T) @ value, with whatever scales, caps and masks the scores on the way."""

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import shape_of
from opfuse.core.patterns import Match, Var, op, settings
from opfuse.core.rules import Declined, Replacement, rule
from opfuse.passes.support.attention import building, paths, site, standard

# More nodes than any rule has whose pattern could be a part of a site.
_SIZE = 24

scores = Var("scores")
shifted = scores - op.ReduceMax(scores, axes=-1, keepdims=1)
written_out = op.Exp(shifted).named("exponentials") / op.ReduceSum(Var("exponentials"), axes=-1, keepdims=1)


def _way_on(match: Match) -> list[paths.Step] | None:
    """The steps to the second product, if there is a first one too."""
    return paths.to_product(match.result) if any(paths.from_products(match["scores"])) else None


softmax = op.Softmax(shifted) | op.Softmax(scores) | written_out
PATTERN = softmax.having("after", _way_on, _SIZE) | op.Attention()


@rule("attention", PATTERN)
def fuse_attention(match: Match, b: Builder) -> Replacement | Declined:
    """A product, a softmax and a product, with their scale, masks and Transposes, become Attention."""
    if graphs.is_op(match.root, "Attention"):
        return standard.take_over(b, match.root)
    is_ranked = shape_of(match["scores"]) is not None
    if graphs.is_op(match.root, "Softmax") and is_ranked and settings.only_axis(match.root, "axis") != -1:
        return Declined(
            "the softmax is not over the last axis of the scores alone, which is that of the keys"
        )
    reasons = []
    for product, before in paths.from_products(match["scores"]):
        found = site.read(product, before, match.found["after"])
        answer = found if isinstance(found, Declined) else building.build(b, found)
        if not isinstance(answer, Declined):
            return answer
        reasons.append(answer)
    return reasons[0]
