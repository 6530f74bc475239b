"""The MatMul or Gemm whose logits feed only OnlineMaxSum.

What lies between the two is moved in front of the head: a choice of rows, a bias, or a temperature.
"""

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building import weights
from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import FLOAT32, dtype_of, facts_of, known_shape, shape_of
from opfuse.core.inference import stored_tensor
from opfuse.core.inference.call import Call
from opfuse.core.operators.operator import FusedNode
from opfuse.core.patterns import Match, Rows, views
from opfuse.core.rules import Declined, Replacement, other_reader, rule, without
from opfuse.custom_ops._statistics.labels import checked_labels
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM
from opfuse.custom_ops.online_max_sum import WHOLE_VOCABULARY
from opfuse.passes.support.heads import PRODUCT, STEP, decline_if_quantised, statistics_of
from opfuse.passes.support.picks import pick_of
from opfuse.passes.support.shaping import as_vector, in_place_of

PATTERN = statistics_of(PRODUCT)

# Beyond this, a factor could overflow or underflow in its new place.
_MAX_FACTOR = 2.0**20


class _Head:
    """`hidden @ weight.T + bias`, with the steps behind it taken in one by one."""

    def __init__(self, b: Builder, hidden: ir.Value, selected: dict[ir.Node, Sequence[ir.Value]]) -> None:
        # The heads of one product share each choice of rows, such as a Split.
        self._b, self._selected = b, selected
        self.hidden = hidden
        self.bias: ir.Value | None = None

    def add(self, bias: ir.Value, rows: Rows) -> bool:
        per_class = tuple(dim if axis == rows.axis else 1 for axis, dim in enumerate(rows.shape))
        if rows.padded(bias) != per_class or dtype_of(views.origin(bias, views.widened)) != dtype_of(
            self.hidden
        ):
            return False
        vector = self._b.as_vector(views.origin(bias, views.widened))
        self.bias = vector if self.bias is None else self._b.Add(self.bias, vector)
        return True

    def scale(self, op_type: str, number: float | None, source: ir.Value | None = None) -> bool:
        # In 16 bits the scaled hidden state would round.
        if (
            number is None
            or dtype_of(self.hidden) != FLOAT32
            or not 1 / _MAX_FACTOR < abs(number) < _MAX_FACTOR
        ):
            return False
        apply, factor = getattr(self._b, op_type), self._b.like(number, self.hidden)
        if source is not None and dtype_of(source) == FLOAT32:  # a temperature may be learnt
            factor = self._b.squeeze(source, range(len(known_shape(source))))
        self.hidden, self.bias = apply(self.hidden, factor), self.bias and apply(self.bias, factor)
        return True

    def take(self, step: Match) -> bool:
        node, rows = step.root, step.rows("before")
        if "bias" in step:
            return self.add(step["bias"], rows)
        if "factor" in step:
            return self.scale(node.op_type, views.scalar(step["factor"]), step["factor"])
        ruler, shape = Ruler(self._b, self.hidden), (*rows.shape[:-1], known_shape(self.hidden)[-1])
        if not rows.chosen_by(node) or not ruler.knows(shape):
            return False
        if node not in self._selected:
            operands = ruler.reshape(self.hidden, shape), *node.inputs[1:]
            attributes = {name: each.value for name, each in node.attributes.items()}
            self._selected[node] = self._b.node(
                "", node.op_type, operands, attributes, len(node.outputs)
            ).outputs
        self.hidden = self._selected[node][step["after"].index() or 0]
        return True

    def logit(self, weight: ir.Value, labels: ir.Value) -> ir.Value:
        """One class's float32 logit in each row."""
        b = self._b
        terms = b.Mul(b.cast(b.as_matrix(self.hidden), FLOAT32), b.cast(b.Gather(weight, labels), FLOAT32))
        total = b.reduce("ReduceSum", terms, [1])
        return total if self.bias is None else b.Add(total, b.cast(b.Gather(self.bias, labels), FLOAT32))


def _by_classes(b: Builder, weight: ir.Value, product: ir.Node) -> ir.Value:
    """The weight as [classes, hidden], sharing any copy that the model already stores."""
    flipped = not product.attributes.get_int("transB", 0)
    readers = [product, *(node for each in views.trail(weight, views.copied) if (node := each.producer()))]
    weight = views.origin(weight, views.copied)
    if (transpose := graphs.producer(weight, "Transpose")) and facts_of(
        graphs.operand(transpose, 0)
    ).rank == 2:
        weight, flipped = graphs.operand(transpose, 0), flipped == (views.permutation(transpose) == [0, 1])
    stored = stored_tensor(weight)
    if stored is None or weight.graph is None:
        return b.Transpose(weight, perm=[1, 0]) if flipped else weight
    if tied := b.catalogue.copy_of(weight, flipped):
        return b.instead_of(weight, tied, transposed=flipped)
    if not flipped:
        return weight
    if other_reader(weight, readers):
        return b.Transpose(weight, perm=[1, 0])  # a second stored copy would make the file grow
    return b.instead_of(
        weight, b.stored(weights.transposed(stored), f"{weight.name}/transposed"), transposed=True
    )


def _run_of(match: Match) -> tuple[tuple[ir.Value, int], Dim, Dim] | None:
    """If the logits are a chunk: the tensor and the axis that it is cut from, and where it starts and ends."""
    for step in reversed(match.found["steps"]):
        if graphs.is_op(step.root, "Slice", "Split", "Gather"):
            chunk = Rows.of(step["after"], -1)
            run = chunk.run_along(step.root) if chunk else None
            return ((step["before"], run[0]), run[1], run[2]) if run else None
    return None


def _chunks(match: Match) -> list[Match]:
    """The statistics of this chunk, and of the others that are cut from the same logits along the same axis."""
    if (own := _run_of(match)) is None:
        return [match]
    reached, found = [own[0][0]], {match.root: match}
    seen = set(reached)
    for value in reached:
        for result in (each for node in value.consumers() for each in node.outputs):
            if other := next(PATTERN.matches(result), None):
                if (run := _run_of(other)) and run[0] == own[0]:
                    found.setdefault(other.root, other)
            elif result not in seen and (views.moved(result) or any(STEP.matches(result))):
                reached.append(result)
                seen.add(result)
    return list(found.values())


def _follow_one_another(chunks: Sequence[Match]) -> bool:
    runs = [run for each in chunks if (run := _run_of(each))]
    starts, ends = {start for _, start, _ in runs}, {end for _, _, end in runs}
    return len(starts) == len(ends) == len(chunks) and len(ends - starts) == 1


def _fuse(b: Builder, match: Match, head: _Head, weight: ir.Value) -> Replacement | Declined:
    """Replaces the statistics, and any other class's logit that is taken from the same rows."""
    steps, product, logits = match.found["steps"], match.nodes[-1], match.rows("logits")
    made = (steps[0].rows("before") if steps else logits).origin()
    gemm, bias = Call.of(product), graphs.optional_operand(product, 2)
    if made.from_end != -1:
        return Declined("the product is not of rows by one matrix of weights")
    if (gemm.attribute("alpha", 1) != 1 and not head.scale("Mul", gemm.attribute("alpha"))) or (
        bias and (gemm.attribute("beta", 1) != 1 or not head.add(bias, made))
    ):
        return Declined("the Gemm scales its terms, or adds more than one number per class")
    for step in steps:
        if not head.take(step):
            return Declined(f"the logits pass through {step.root.op_type} between the head and the loss")

    shard, target = FusedNode.of(match.root).attributes, match["target"]
    if shard["vocab_end_index"] == WHOLE_VOCABULARY:
        if not isinstance(made.classes, int):
            return Declined("the vocabulary size is not fixed", "fix it with --dim")
        shard, target = {**shard, "vocab_end_index": made.classes}, checked_labels(b, target, made.classes)
    vectors: dict[ir.Value, ir.Value] = {}
    for pick in list(map(pick_of, logits.readers())):
        if pick and pick.is_plain and pick.rows.is_same(logits) and pick.result.graph is product.graph:
            logit = head.logit(weight, as_vector(b, pick.labels))
            vectors |= dict.fromkeys(views.aliases(pick.result, views.widened), logit)
    picked = in_place_of(b, Ruler(b, match["target"], head.hidden), vectors)
    if isinstance(picked, Declined):
        return picked
    statistics = b.fused(LINEAR_ONLINE_MAX_SUM, b.as_matrix(head.hidden), weight, target, head.bias, **shard)
    return {**dict(zip(match.root.outputs, statistics, strict=False)), **picked}


def _fuse_all(b: Builder, chunks: Sequence[Match]) -> Replacement | Declined:
    product, hidden, weight = chunks[0].nodes[-1], chunks[0]["hidden"], chunks[0]["weight"]
    if len(chunks) > 1 and not _follow_one_another(chunks):
        return Declined("the logits are needed in full anyway: their chunks may overlap")
    by_rows = b.Transpose(hidden, perm=[1, 0]) if product.attributes.get_int("transA") else hidden
    by_classes = _by_classes(b, weight, product)
    selected: dict[ir.Node, Sequence[ir.Value]] = {}
    heads = [_Head(b, by_rows, selected) for _ in chunks]
    replacement: dict[ir.Value, ir.Value] = {}
    for chunk, head in zip(chunks, heads, strict=True):
        if isinstance(answer := _fuse(b, chunk, head, by_classes), Declined):
            return answer
        replacement |= answer
    logits = list(
        dict.fromkeys(value for chunk in chunks for node in chunk.nodes[1:] for value in node.outputs)
    )
    # A weight that stays for other readers can go on being measured.
    leaving = [] if other_reader(weight, [product]) else [weight]
    ruler = Ruler(b, hidden, *(head.hidden for head in heads), weight)
    reason = "the logits are needed in full anyway: they are also {}"
    return without(logits, reason, replacement, ruler, leaving)


@rule("lm-head", PATTERN)
def fuse_head(match: Match, b: Builder) -> Replacement | Declined:
    """A MatMul or Gemm whose logits feed only the loss becomes FusedLinearOnlineMaxSum."""
    if facts_of(match["weight"]).rank != 2 or not shape_of(match["hidden"]):
        return Declined("the product is not of rows by one matrix of weights")
    if match.nodes[-1].graph is not match.root.graph:
        return Declined("the head lies outside the subgraph that holds the loss")
    if declined := decline_if_quantised(match["weight"]):
        return declined
    chunks = _chunks(match)
    answer = _fuse_all(b, chunks)
    if isinstance(answer, Declined):
        return dataclasses.replace(answer, also_at=[each.root for each in chunks])
    return answer
