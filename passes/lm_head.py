"""The MatMul or Gemm whose logits feed only OnlineMaxSum.

What lies between the two is moved in front of the head: a choice of rows, a bias, or a temperature.
"""

from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.building import weights
from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of, facts_of, known_shape, shape_of
from opfuse.core.inference import stored_tensor
from opfuse.core.inference.call import Call
from opfuse.core.operators.operator import DOMAIN, FusedNode
from opfuse.core.patterns import Match, Op, Var, views
from opfuse.core.rules import WITHOUT_THAT_READER, Declined, Replacement, other_reader, rule, surviving_reader
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM, checked_labels
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM, WHOLE_VOCABULARY
from opfuse.passes.support.rows import Rows

_SELECTIONS = ("Slice", "Split", "Gather", "GatherND")
_BETWEEN = (*_SELECTIONS, "Add", "Sub", "Mul", "Div", "Transpose", "Cast", "Tanh", "Clip", "Where")
_MAX_STEPS = 8
# Beyond this, a factor could overflow or underflow in its new place.
_MAX_FACTOR = 2.0**20


@dataclass(frozen=True)
class _Path:
    product: ir.Node
    logits: Rows
    # The nodes behind the product that do more than view the logits, each with the rows that it reads.
    steps: list[tuple[ir.Node, Rows]]
    values: list[ir.Value]


def _trace(logits: ir.Value) -> _Path | None:
    rows = Rows.of(logits, 1)
    steps: list[tuple[ir.Node, Rows]] = []
    values: list[ir.Value] = []
    while rows is not None and len(steps) <= _MAX_STEPS:
        values.extend(each.value for each in rows.trail())
        last = rows.origin()
        if product := graphs.producer(last.value, "MatMul", "Gemm"):
            return _Path(product, last, steps[::-1], values)
        node = graphs.producer(last.value, *_BETWEEN)
        if node is None:
            return None
        if node.op_type == "Transpose" and shape_of(graphs.operand(node, 0)) is not None:
            rows = Rows(graphs.operand(node, 0), views.permutation(node)[last.axis])
        elif node.op_type in _SELECTIONS:
            rows = Rows.of(graphs.operand(node, 0), last.axis - len(last.shape))
        else:
            full = [found for each in node.inputs if each and (found := last.operand(each))]
            rows = min(full, key=lambda each: facts_of(each.value).constant, default=None)
        if rows is not None:
            steps.append((node, rows))
    return None


class _Head:
    """`hidden @ weight.T + bias`, with the steps behind it taken in one by one."""

    def __init__(self, b: Builder, hidden: ir.Value) -> None:
        self._b = b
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

    def take(self, node: ir.Node, rows: Rows) -> bool:
        others = [each for each in node.inputs if each is not rows.value]
        if node.op_type == "Add" and others and others[0]:
            return self.add(others[0], rows)
        if node.op_type == "Mul" or (node.op_type == "Div" and node.inputs[0] is rows.value):
            return bool(others) and self.scale(node.op_type, views.scalar(others[0]), others[0])
        ruler, shape = Ruler(self._b, self.hidden), (*rows.shape[:-1], known_shape(self.hidden)[-1])
        if not rows.chosen_by(node) or not ruler.knows(shape):
            return False
        self.hidden = self._b.replay(node, ruler.reshape(self.hidden, shape))
        return True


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


def _rearranged(value: ir.Value) -> ir.Value | None:
    node = graphs.producer(value, "Transpose", "Cast")
    return node.inputs[0] if node else views.reshaped(value)


def _needed_in_full(reader: str) -> Declined:
    return Declined(f"the logits are needed in full anyway: they are also {reader}", WITHOUT_THAT_READER)


STATISTICS = Op(ONLINE_MAX_SUM.name, (Var("logits"), Var("target")), DOMAIN)


@rule("lm-head", STATISTICS.where(lambda match: _trace(match["logits"])), order=80)
def fuse_head(match: Match, b: Builder) -> Replacement | Declined:
    """A MatMul or Gemm whose logits feed only the loss becomes FusedLinearOnlineMaxSum."""
    path = _trace(match["logits"])
    assert path is not None
    product = path.product
    hidden, weight = graphs.operand(product, 0), graphs.operand(product, 1)
    if facts_of(weight).rank != 2 or not shape_of(hidden) or path.logits.axis != len(path.logits.shape) - 1:
        return Declined("the product is not of rows by one matrix of weights")
    if product.graph is not match.root.graph:
        return Declined("the head lies outside the subgraph that holds the loss")
    if any(graphs.producer(each, "DequantizeLinear") for each in views.trail(weight, _rearranged)):
        return Declined("the head is quantised, and a fused one would hold its weight as floats")

    gemm = Call.of(product)
    head = _Head(b, b.Transpose(hidden, perm=[1, 0]) if gemm.attribute("transA") else hidden)
    bias = graphs.optional_operand(product, 2)
    if (gemm.attribute("alpha", 1) != 1 and not head.scale("Mul", gemm.attribute("alpha"))) or (
        bias and (gemm.attribute("beta", 1) != 1 or not head.add(bias, path.logits))
    ):
        return Declined("the Gemm scales its terms, or adds more than one number per class")
    for node, rows in path.steps:
        if not head.take(node, rows):
            return Declined(f"the logits pass through {node.op_type} between the head and the loss")

    old = match.root.outputs
    statistics = {value: value for value in old}
    if reader := surviving_reader(path.values, statistics, ignore_shapes=True):
        return _needed_in_full(reader)
    # A weight that stays for other readers can go on being measured.
    leaving = path.values if other_reader(weight, [product]) else [*path.values, weight]
    replacement = Ruler(b, hidden, head.hidden, weight).for_shape_readers(leaving)
    if reader := surviving_reader(path.values, replacement | statistics):
        return _needed_in_full(reader)
    shard, target, classes = FusedNode.of(match.root).attributes, match["target"], path.logits.classes
    if shard["vocab_end_index"] == WHOLE_VOCABULARY:
        if not isinstance(classes, int):
            return Declined("the vocabulary size is not fixed", "fix it with --dim")
        shard, target = {**shard, "vocab_end_index": classes}, checked_labels(b, target, classes)
    operands = b.as_matrix(head.hidden), _by_classes(b, weight, product), target, head.bias
    return {**dict(zip(old, b.fused(LINEAR_ONLINE_MAX_SUM, *operands, **shard), strict=False)), **replacement}
