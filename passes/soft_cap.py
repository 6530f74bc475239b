"""A soft cap or a scale in front of statistics, where no head takes it in."""

import dataclasses

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph.facts import dtype_of
from opfuse.core.patterns import ANY, Match, Rows, chain, rows
from opfuse.core.rules import Declined, Replacement, decline_unless_float, rule, without
from opfuse.custom_ops._statistics.cap import Cap
from opfuse.passes.support.caps import CAP_STEP, cap_of, moves_of
from opfuse.passes.support.shaping import as_matrix
from opfuse.passes.support.statistics import Request, statistics_node


def _raw(match: Match) -> Rows:
    return match.found["steps"][0].rows("before")  # type: ignore[no-any-return]


def _cap(match: Match) -> Cap | None:
    if not match.found["steps"] or decline_unless_float(_raw(match).origin().value, "the logits"):
        return None
    request = Request.of(match.root)
    moves = [move for step in match.found["steps"] for move in step.found["moves"]]
    cap = cap_of([*moves, *moves_of(request.cap)], dtype_of(_raw(match).origin().value))
    # A loss with only a temperature stays the operator that a chip has.
    return cap if cap and (cap.softcap or not request.is_plain) else None


@rule("soft-cap", statistics_node(rows("logits", chain(ANY, CAP_STEP), full=False)).having("cap", _cap))
def take_cap(match: Match, b: Builder) -> Replacement | Declined:
    """A soft cap or a scale in front of a loss's statistics becomes attributes of RowStatistics."""
    request = dataclasses.replace(Request.of(match.root), cap=match.found["cap"])
    if declined := request.decline_for_chip(b):
        return declined
    statistics = request.of_logits(b, as_matrix(b, _raw(match)))
    last = match.nodes.index(match.found["steps"][0].root)
    capped = [node.outputs[0] for node in match.nodes[1 : last + 1]]
    replacement = dict(zip(match.root.outputs, statistics, strict=False))
    reason = "the capped or scaled logits are needed in full anyway: they are also {}"
    return without(capped, reason, replacement, Ruler(b, _raw(match).origin().value))
