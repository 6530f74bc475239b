"""One shard's part of a loss, shifted by any maximum M that the graph supplies:

    sum(exp(x - M)) = s * exp(m - M)        (x - M)[label] = p + (m - M)

m, s and p are the shard's own statistics. Whatever joins the shards stays as it is.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.building.adjoints import only_where
from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of, known_shape
from opfuse.core.patterns import Match, op, views
from opfuse.core.rules import (
    WITHOUT_THAT_READER,
    Declined,
    Replacement,
    decline_unless_float,
    rule,
    surviving_reader,
)
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM, locate
from opfuse.passes.support import formulas
from opfuse.passes.support.picks import Pick, pick_of
from opfuse.passes.support.rows import Rows, as_vector
from opfuse.passes.support.shard_masks import shard_mask_of

_SEARCH_LIMIT = 64


@dataclass(frozen=True)
class _Shard:
    logits: Rows
    shift: ir.Value
    picks: list[Pick]
    # The shifted logits, their exponentials, and every view of those.
    wide: list[ir.Value]


def _readers(rows: list[Rows]) -> list[ir.Node]:
    """The nodes that read any of these, in any shape."""
    values = [alias for each in rows for alias in views.aliases(each.value, views.carried)]
    return list(dict.fromkeys(node for value in values for node in value.consumers() if node.graph))


def _feeds_a_loss(total: ir.Value) -> bool:
    reached = [total]
    for value in reached:
        for node in value.consumers():
            if node.op_type == CROSS_ENTROPY_LOSS.name and node.inputs[1] is value:
                return True
            if len(reached) < _SEARCH_LIMIT and not graphs.is_op(node, "Div", "Reciprocal"):
                reached.extend(each for each in node.outputs if each not in reached)
    return False


def _shard(match: Match) -> _Shard | None:
    summed = Rows.reduced_by(match.root)
    exponentials = summed and summed.origin()
    exp = exponentials and graphs.producer(exponentials.value, "Exp")
    exponent = exponentials and exp and exponentials.operand(graphs.operand(exp, 0))
    shifted = exponent and exponent.origin()
    sub = shifted and graphs.producer(shifted.value, "Sub")
    logits = shifted and sub and shifted.operand(graphs.operand(sub, 0))
    shift = shifted and sub and shifted.column(graphs.operand(sub, 1))
    if not (exponentials and shifted and logits and shift):
        return None
    aliases = shifted.aliases()
    picks = [pick for node in _readers(aliases) if (pick := pick_of(node)) and pick.rows in aliases]
    wide = [
        value
        for each in (*aliases, *exponentials.aliases())
        for value in views.aliases(each.value, views.carried)
    ]
    # A sum with neither is some other softmax's, such as attention's.
    is_loss = picks or _feeds_a_loss(match.root.outputs[0])
    return _Shard(logits.origin(), shift, picks, list(dict.fromkeys(wide))) if is_loss else None


def _maxima(logits: Rows, graph: ir.Graph | None) -> list[ir.Value]:
    aliases = logits.aliases()
    return [
        node.outputs[0]
        for node in _readers(aliases)
        if graphs.is_op(node, "ReduceMax") and node.graph is graph and Rows.reduced_by(node) in aliases
    ]


@rule("row-statistics", op.ReduceSum().where(_shard), order=70)
def fuse_statistics(match: Match, b: Builder) -> Replacement | Declined:
    """Each vocabulary shard's maximum, sum of exponentials and target logit become one OnlineMaxSum."""
    shard = _shard(match)
    assert shard is not None
    pick = shard.picks[0] if shard.picks else None
    if declined := decline_unless_float(shard.logits.value, "the logits") or (pick and pick.objection):
        return declined

    logits = shard.logits.as_matrix(b)
    mask = pick and shard_mask_of(pick)
    labels = mask.labels if mask else pick.labels if pick else None
    ruler = Ruler(b, *(views.trail(labels, views.reshaped) if labels else ()), shard.logits.value, logits)
    shift = b.cast(as_vector(b, shard.shift), FLOAT32)
    stray = pick.stray(b, logits) if pick and pick.flat_index is not None and not mask else None
    if stray or labels is None:
        target = stray[2] if stray else b.Expand(b.constant(0), ruler.sizes(known_shape(logits)[:1]))
    else:
        target = as_vector(b, labels)
    vocabulary = {"vocab_start_index": mask.start, "vocab_end_index": mask.end} if mask else {}
    maximum, total, predicted = b.fused(ONLINE_MAX_SUM, logits, target, **vocabulary)

    gap = b.Sub(maximum, shift)
    own_shift = formulas.row_formula(shard.shift)
    if own_shift and (own_shift.source, own_shift.terms) == (shard.logits, formulas.MAX):
        total = b.Add(total, gap)  # 0, or NaN for a row that is all -inf
    else:
        # A power of e, so that an Exp left in a fused model always marks a pass over the vocabulary.
        total = b.Mul(total, b.Pow(b.like(math.e, gap), gap))
        predicted = b.Add(predicted, gap)
        if mask:
            predicted = only_where(b, locate(b, target, mask.start, mask.end)[0], predicted)
    if stray:
        predicted = b.Sub(b.cast(stray[0], FLOAT32), b.Gather(shift, stray[1]))

    vectors = {
        match.root.outputs[0]: total,
        **dict.fromkeys(_maxima(shard.logits, match.root.graph), maximum),
    }
    if pick:
        vectors[mask.result if mask else pick.result] = predicted
    if not all(ruler.knows(known_shape(value)) for value in vectors):
        return Declined("the shape of the statistics cannot be derived from the logits or the labels")
    replacement = {
        value: b.cast(ruler.reshape(vector, known_shape(value)), dtype_of(value))
        for value, vector in vectors.items()
    }
    measured = [*shard.wide, *(each.value for each in shard.logits.aliases()[1:])]
    replacement |= ruler.for_shape_readers(measured)
    if reader := surviving_reader(shard.wide, replacement):
        return Declined(
            f"the shifted logits or their exponentials are needed in full anyway: they are also {reader}",
            WITHOUT_THAT_READER,
        )
    return replacement
