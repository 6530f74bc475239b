"""One shard's part of a loss, shifted by any maximum M that the graph supplies:

    sum(exp(x - M)) = s * exp(m - M)        (x - M)[label] = p + (m - M)

m, s and p are the shard's own statistics. Whatever joins the shards stays as it is.
"""

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, known_shape
from opfuse.core.patterns import ROW, Match, Rows, Var, beside, column, op, rows, views
from opfuse.core.rules import Declined, Replacement, decline_unless_float, rule, without
from opfuse.custom_ops._statistics import shifted
from opfuse.custom_ops._statistics.labels import locate
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM
from opfuse.passes.support import formulas
from opfuse.passes.support.picks import Pick, pick_of
from opfuse.passes.support.shaping import as_matrix, as_vector, in_place_of
from opfuse.passes.support.shard_masks import shard_mask_of

_SEARCH_LIMIT = 64

SHIFTED = rows("shifted", rows("logits") - column(Var("shift")))
TOTAL = op.ReduceSum(rows("exponentials", op.Exp(SHIFTED)), axes=ROW)
MAXIMUM = op.ReduceMax(rows("logits"), axes=ROW)


def _feeds_a_loss(total: ir.Value) -> bool:
    reached = [total]
    for value in reached:
        for node in value.consumers():
            if node.op_type == CROSS_ENTROPY_LOSS.name and node.inputs[1] is value:
                return True
            if len(reached) < _SEARCH_LIMIT and not graphs.is_op(node, "Div", "Reciprocal"):
                reached.extend(each for each in node.outputs if each not in reached)
    return False


def _picks(match: Match) -> list[Pick] | None:
    source = match.rows("shifted")
    picks = [pick for node in source.readers() if (pick := pick_of(node)) and pick.rows.is_same(source)]
    # A sum with neither is some other softmax's, such as attention's.
    return picks if picks or _feeds_a_loss(match.result) else None


def _views(rows: Rows) -> list[ir.Value]:
    return list(views.aliases(rows.origin().value, views.moved))


@rule("row-statistics", TOTAL.having("picks", _picks))
def fuse_statistics(match: Match, b: Builder) -> Replacement | Declined:
    """Each vocabulary shard's maximum, sum of exponentials and target logit become one OnlineMaxSum."""
    source, pick = match.rows("logits").origin(), next(iter(match.found["picks"]), None)
    if declined := decline_unless_float(source.value, "the logits") or (pick and pick.objection):
        return declined

    logits = as_matrix(b, source)
    mask = pick and shard_mask_of(pick)
    labels = mask.labels if mask else pick.labels if pick else None
    ruler = Ruler(b, *(views.trail(labels, views.reshaped) if labels else ()), source.value, logits)
    shift = b.cast(as_vector(b, match["shift"]), FLOAT32)
    stray = pick.stray(b, logits) if pick and pick.flat_index is not None and not mask else None
    if stray or labels is None:
        target = stray[2] if stray else b.Expand(b.constant(0), ruler.sizes(known_shape(logits)[:1]))
    else:
        target = as_vector(b, labels)
    vocabulary = {"vocab_start_index": mask.start, "vocab_end_index": mask.end} if mask else {}
    maximum, total, predicted = own = b.fused(ONLINE_MAX_SUM, logits, target, **vocabulary)

    own_shift = formulas.row_formula(match["shift"])
    if own_shift and own_shift.terms == formulas.MAX and own_shift.source.is_same(source):
        total = b.Add(total, b.Sub(maximum, shift))  # 0, or NaN for a row that is all -inf
    else:
        owned = locate(b, target, mask.start, mask.end)[0] if mask else None
        _, total, predicted = shifted(b, own, shift, owned)
    if stray:
        predicted = b.Sub(b.cast(stray[0], FLOAT32), b.Gather(shift, stray[1]))

    maxima = [
        each.result for each in beside(MAXIMUM, "logits", source) if each.root.graph is match.root.graph
    ]
    vectors = {match.result: total, **dict.fromkeys(maxima, maximum)}
    if pick:
        vectors[mask.result if mask else pick.result] = predicted
    replacement = in_place_of(b, ruler, vectors)
    if isinstance(replacement, Declined):
        return replacement
    wide = _views(match.rows("shifted")) + _views(match.rows("exponentials"))
    reason = "the shifted logits or their exponentials are needed in full anyway: they are also {}"
    return without(wide, reason, replacement, ruler, _views(source)[1:])
