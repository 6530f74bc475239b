"""Any spelling of one tensor's cross-entropy or log-likelihood; `support/formulas.py` does the reading."""

import dataclasses
from collections.abc import Iterator

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.patterns import Match, views
from opfuse.core.rules import Declined, Replacement, rule, without
from opfuse.passes.support.formulas import Formula
from opfuse.passes.support.likelihoods import (
    ANOTHER,
    LOSS,
    decline_unless_logits,
    replace_loss,
    with_broadcasts,
)


def _other_losses(formula: Formula, taken: Replacement) -> Iterator[tuple[ir.Node, Formula]]:
    """The other nodes that take one class from each row of the same full-size values."""
    values = (each for value in formula.wide for each in views.aliases(value, views.moved))
    wide = set(formula.wide)
    for node in dict.fromkeys(node for value in values for node in graphs.readers(value)):
        if node.graph is not None and node.outputs and node.outputs[0] not in taken:
            match = next(ANOTHER.matches(node.outputs[0]), None)
            if match and not wide.isdisjoint(match.found["formula"].wide):
                yield node, match.found["formula"]


@rule("log-likelihood", LOSS)
def fuse_likelihood(match: Match, b: Builder) -> Replacement | Declined:
    """A pick from a log-softmax, or logsumexp minus a pick, becomes OnlineMaxSum and the fused loss."""
    formula: Formula = match.found["formula"]
    if declined := decline_unless_logits(b, formula):
        return declined
    own = replace_loss(b, match.root, formula)
    if isinstance(own, Declined):
        return own
    # Each other loss gets statistics of its own, which shared-statistics then merges.
    replacement, others = dict(own), []
    for node, other in list(_other_losses(formula, own)):
        if node.graph is match.root.graph and not isinstance(more := replace_loss(b, node, other), Declined):
            replacement |= {old: new for old, new in more.items() if old not in replacement}
            others.append(node)
    labels = views.trail(formula.pick.labels, views.reshaped) if formula.pick else ()
    measured = (formula.unsliced or formula.source).value
    reason = "the log-probabilities are needed in full anyway: they are also {}"
    answer = without(with_broadcasts(formula.wide), reason, replacement, Ruler(b, *labels, measured))
    return dataclasses.replace(answer, also_at=others) if isinstance(answer, Declined) else answer
