"""What a fused loss's statistics already hold, as a z-loss or a second loss on the same logits needs them."""

from dataclasses import replace

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32
from opfuse.core.patterns import ROW, Match, equality, op, rows
from opfuse.core.rules import Declined, Replacement, rule
from opfuse.custom_ops._statistics import shift_for
from opfuse.custom_ops._statistics.cap import Cap
from opfuse.custom_ops.online_max_sum import WHOLE_VOCABULARY
from opfuse.passes.support.covers import Cover, covers_of
from opfuse.passes.support.shaping import in_place_of
from opfuse.passes.support.statistics import (
    ARGMAX,
    MAXIMUM,
    PREDICTED,
    SUM_LOGITS,
    SUM_WEIGHTS,
    TOTAL,
    WEIGHTED,
    Request,
    statistics_node,
)

logits = rows("logits", full=False)
PATTERN = (
    op.ReduceMax(logits, axes=ROW)
    | op.ReduceLogSumExp(logits, axes=ROW)
    | statistics_node(logits).where(lambda match: Request.of(match.root).end == WHOLE_VOCABULARY)
)
_SUMS = {SUM_LOGITS, SUM_WEIGHTS}


def _same_weights(one: ir.Value | None, other: ir.Value | None) -> bool:
    return one is other or (one is not None and other is not None and equality.same(one, other))


def _joined(first: Request, own: Request, has_same_rows: bool) -> Request | None:
    """The first request, grown to answer the other too."""
    if first.cap != own.cap or (ARGMAX in own.wanted and first.start):
        return None
    joined = replace(first, wanted=first.wanted | (own.wanted - {PREDICTED}))
    if own.wanted & _SUMS and not _same_weights(first.class_weight, own.class_weight):
        if first.wanted & _SUMS:
            return None
        joined = replace(joined, class_weight=own.class_weight)
    if WEIGHTED in own.wanted and first.skips_masked != own.skips_masked:
        if WEIGHTED in first.wanted:
            return None
        joined = replace(joined, skips_masked=own.skips_masked)
    if has_same_rows and PREDICTED in own.wanted - first.wanted and first.end == WHOLE_VOCABULARY:
        joined = replace(joined, target=own.target)
    return joined


def _first_cover(match: Match) -> Cover | None:
    own = Request.of(match.root) if "target" in match else None
    is_behind = False
    for cover in covers_of(match.rows("logits")):
        is_behind |= cover.node is match.root
        if cover.node is match.root or cover.node.graph is not match.root.graph:
            continue
        first = Request.of(cover.node)
        if own is None:
            if first.cap == Cap():
                return cover
        # Of two plain nodes, the later one goes.
        elif not (is_behind and own.is_plain and first.is_plain) and _joined(first, own, False):
            return cover
    return None


def _predicted(b: Builder, match: Match, maximum: ir.Value, cap: Cap) -> ir.Value:
    logit = b.GatherElements(match["logits"], b.unsqueeze(match["target"], [1]), axis=1)
    return b.Sub(cap.of_value(b, b.squeeze(b.cast(logit, FLOAT32), [1])), shift_for(b, maximum))


@rule("shared-statistics", PATTERN.having("cover", _first_cover))
def reuse_statistics(match: Match, b: Builder) -> Replacement | Declined:
    """A logsumexp, a maximum, a second loss or other statistics of a fused loss's logits share its pass."""
    cover: Cover = match.found["cover"]
    outputs, first, ruler = cover.node.outputs, Request.of(cover.node), cover.ruler(b)
    if "target" not in match:
        is_max = match.root.op_type == "ReduceMax"
        vector = outputs[MAXIMUM] if is_max else b.Add(b.Log(outputs[TOTAL]), outputs[MAXIMUM])
        return in_place_of(b, Ruler(b, match["logits"]), {match.result: cover.chosen(b, ruler, vector)})

    own, replacement = Request.of(match.root), {}
    joined = _joined(first, own, not cover.choices)
    assert joined is not None
    if replace(joined, wanted=first.wanted) != first or max(joined.wanted, default=0) >= len(outputs):
        outputs = joined.of_logits(b, graphs.operand(cover.node, 0))
        replacement = {cover.node.outputs[index]: outputs[index] for index in sorted(first.wanted)}
    has_target = (
        not cover.choices and first.end == WHOLE_VOCABULARY and equality.same(joined.target, own.target)
    )
    found = {index: cover.chosen(b, ruler, outputs[index]) for index in sorted({MAXIMUM, *own.wanted})}
    if PREDICTED in found and not has_target:
        found[PREDICTED] = _predicted(b, match, found[MAXIMUM], own.cap)
    return replacement | {match.root.outputs[index]: found[index] for index in sorted(own.wanted)}
