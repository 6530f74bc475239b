"""The MatMul or Gemm whose logits feed only OnlineMaxSum or RowStatistics.

What lies between the two is taken in: a choice of rows, a bias, a temperature, or a soft cap.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import shape_of
from opfuse.core.patterns import Match, Rows, equality, views
from opfuse.core.rules import Declined, Replacement, other_reader, rule, without
from opfuse.core.rules.readers import WITHOUT_THAT_READER
from opfuse.custom_ops._statistics.cap import Cap
from opfuse.custom_ops._statistics.labels import checked_labels
from opfuse.custom_ops.online_max_sum import WHOLE_VOCABULARY
from opfuse.passes.support.head_operands import Head, Selected, by_classes
from opfuse.passes.support.heads import PRODUCT, decline_unless_linear, downstream, head_of, statistics_of
from opfuse.passes.support.picks import Pick, pick_of
from opfuse.passes.support.shaping import as_vector, in_place_of
from opfuse.passes.support.statistics import Request, is_statistics

PATTERN = statistics_of(PRODUCT)


def _run_of(match: Match) -> tuple[tuple[ir.Value, int], Dim, Dim] | None:
    """If the logits are a chunk: the tensor and the axis that it is cut from, and where it starts and ends."""
    for step in reversed(match.found["steps"]):
        if graphs.is_op(step.root, "Slice", "Split", "Gather"):
            chunk = Rows.of(step["after"], -1)
            run = chunk.run_along(step.root) if chunk else None
            return ((step["before"], run[0]), run[1], run[2]) if run else None
    return None


def _chunks(match: Match, readers: Sequence[ir.Node]) -> list[Match]:
    """The statistics of this chunk, and of the others that are cut from the same logits along the same axis."""
    found = {match.root: match}
    if (own := _run_of(match)) is not None:
        for node in filter(is_statistics, readers):
            other = next(PATTERN.matches(node.outputs[0]), None)
            if other and (run := _run_of(other)) and run[0] == own[0]:
                found.setdefault(other.root, other)
    return list(found.values())


def _follow_one_another(chunks: Sequence[Match]) -> bool:
    runs = [run for each in chunks if (run := _run_of(each))]
    starts, ends = {start for _, start, _ in runs}, {end for _, _, end in runs}
    return len(starts) == len(ends) == len(chunks) and len(ends - starts) == 1


def _side_readers(match: Match, readers: Sequence[ir.Node]) -> Iterator[tuple[Match, Pick | None]]:
    """The logits of the same product that give only one class of each row, or only their shape."""
    for node in readers:
        if (pick := pick_of(node)) is not None:
            logits = pick.rows if pick.is_plain and node.graph is match.root.graph else None
        else:
            logits = Rows.of(graphs.operand(node, 0), -1) if graphs.is_op(node, "Shape") else None
        if logits and (side := head_of(logits)) and equality.same(side["product"], match["product"]):
            yield side, pick


def _statistics(b: Builder, match: Match, head: Head, weight: ir.Value) -> Replacement | Declined:
    request, classes = Request.of(match.root), match.rows("logits").classes
    if declined := head.follow(match, request.cap):
        return declined
    request = dataclasses.replace(request, cap=head.cap)
    if declined := request.decline_for_chip(b):
        return declined
    if request.end == WHOLE_VOCABULARY:
        if not isinstance(classes, int):
            return Declined("the vocabulary size is not fixed", "fix it with --dim")
        request = dataclasses.replace(request, end=classes, target=checked_labels(b, request.target, classes))
    statistics = request.of_head(b, b.as_matrix(head.hidden), weight, head.bias)
    return dict(zip(match.root.outputs, statistics, strict=False))


def _fuse_all(b: Builder, chunks: Sequence[Match], readers: Sequence[ir.Node]) -> Replacement | Declined:
    product, hidden, weight = chunks[0].nodes[-1], chunks[0]["hidden"], chunks[0]["weight"]
    if len(chunks) > 1 and not _follow_one_another(chunks):
        return Declined("the logits are needed in full anyway: their chunks may overlap")
    by_rows = b.Transpose(hidden, perm=[1, 0]) if product.attributes.get_int("transA") else hidden
    table = by_classes(b, weight, product)
    selected: Selected = {}
    heads = [Head(b, by_rows, selected) for _ in chunks]
    replacement: dict[ir.Value, ir.Value] = {}
    for chunk, head in zip(chunks, heads, strict=True):
        if isinstance(answer := _statistics(b, chunk, head, table), Declined):
            return answer
        replacement |= answer
    nodes = [node for chunk in chunks for node in chunk.nodes[1:]]
    for side, pick in _side_readers(chunks[0], readers):
        head = Head(b, by_rows, selected)
        if head.follow(side, Cap()):
            continue
        heads.append(head)
        nodes += side.nodes
        if pick is not None:
            logit = head.logit(table, as_vector(b, pick.labels))
            vectors = dict.fromkeys(views.aliases(pick.result, views.widened), logit)
            labels = [each for each in views.trail(pick.labels, views.reshaped) if shape_of(each)]
            if isinstance(picked := in_place_of(b, Ruler(b, *labels, head.hidden), vectors), Declined):
                return picked
            replacement |= picked
    logits = list(dict.fromkeys(value for node in nodes for value in node.outputs))
    # A weight that stays for other readers can go on being measured.
    leaving = [] if other_reader(weight, [product]) else [weight]
    ruler = Ruler(b, hidden, *(head.hidden for head in heads), weight, *views.trail(hidden, views.reshaped))
    reason = "the logits are needed in full anyway: they are also {}"
    return without(logits, reason, replacement, ruler, leaving)


def _alike(root: ir.Node, readers: Sequence[ir.Node]) -> list[ir.Node]:
    """The same statistics of the same logits. While the root stays, so do the logits."""
    call = root.op_identifier(), root.inputs[0], root.attributes
    return [node for node in readers if (node.op_identifier(), node.inputs[0], node.attributes) == call]


@rule("lm-head", PATTERN)
def fuse_head(match: Match, b: Builder) -> Replacement | Declined:
    """A MatMul or Gemm whose logits feed only statistics becomes FusedLinearOnlineMaxSum or LinearRowStatistics."""
    if declined := decline_unless_linear(match, match.root):
        return declined
    readers = list(dict.fromkeys(node for each in downstream(match["product"]) for node in each.consumers()))
    chunks = _chunks(match, readers)
    answer = _fuse_all(b, chunks, readers)
    if isinstance(answer, Declined):
        alike = _alike(match.root, readers) if answer.hint == WITHOUT_THAT_READER else []
        return dataclasses.replace(answer, also_at=[*(each.root for each in chunks), *alike])
    return answer
