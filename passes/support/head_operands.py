"""The operands of a fused head, with the steps behind the product taken in one by one."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building import weights
from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, Facts, dtype_of, facts_of, known_shape, set_facts, shape_of
from opfuse.core.inference import stored_tensor
from opfuse.core.inference.call import Call
from opfuse.core.patterns import Match, Rows, views
from opfuse.core.rules import Declined, other_reader
from opfuse.custom_ops._statistics.cap import Cap
from opfuse.passes.support.caps import Move, cap_of, is_moderate, moves_of

# The heads of one product share each choice of rows, such as a Split.
Selected = dict[ir.Node, Sequence[ir.Value]]


class Head:
    """`hidden @ weight.T + bias`, and then the cap."""

    def __init__(self, b: Builder, hidden: ir.Value, selected: Selected) -> None:
        self._b, self._selected = b, selected
        self.hidden = hidden
        self.bias: ir.Value | None = None
        self._moves: list[Move] = []

    @property
    def cap(self) -> Cap:
        cap = cap_of(self._moves, dtype_of(self.hidden))
        assert cap is not None
        return cap

    def follow(self, match: Match, last: Cap) -> Declined | None:
        """Takes in all that lies between the match's product and its logits, and then `last`."""
        steps, product = match.found["steps"], match.nodes[-1]
        made = (steps[0].rows("before") if steps else match.rows("logits")).origin()
        gemm, bias = Call.of(product), graphs.optional_operand(product, 2)
        if made.from_end != -1:
            return Declined("the product is not of rows by one matrix of weights")
        alpha = gemm.attribute("alpha", 1)
        if (alpha != 1 and not (is_moderate(alpha) and self._move([Move("Mul", alpha)]))) or (
            bias and (gemm.attribute("beta", 1) != 1 or not self._add(bias, made))
        ):
            return Declined("the Gemm scales its terms, or adds more than one number per class")
        for step in steps:
            if not self._take(step):
                return Declined(f"the logits pass through {step.root.op_type} between the head and the loss")
        if not last.softcap:
            self._scale_operands()
        return None if self._move(moves_of(last)) else Declined("the logits have two soft caps")

    def _move(self, moves: Sequence[Move]) -> bool:
        self._moves += moves
        return cap_of(self._moves, dtype_of(self.hidden)) is not None

    def _scale_operands(self) -> None:
        """Moves the factors in front of the product, where a learnt one keeps its gradient."""
        # In 16 bits the scaled hidden state would round.
        if dtype_of(self.hidden) != FLOAT32 or self.cap.softcap:
            return
        for op_type, number, source, _ in (each for each in self._moves if each.op_type != "Cast"):
            apply, factor = getattr(self._b, op_type), self._b.like(number, self.hidden)
            if source is not None and dtype_of(source) == FLOAT32:
                factor = self._b.squeeze(source, range(len(known_shape(source))))
            self.hidden, self.bias = apply(self.hidden, factor), self.bias and apply(self.bias, factor)
        self._moves = []

    def _add(self, bias: ir.Value, rows: Rows) -> bool:
        self._scale_operands()
        per_class = tuple(dim if axis == rows.axis else 1 for axis, dim in enumerate(rows.shape))
        narrow = views.origin(bias, views.widened)
        if self.cap != Cap() or rows.padded(bias) != per_class or dtype_of(narrow) != dtype_of(self.hidden):
            return False
        vector = self._b.as_vector(narrow)
        self.bias = vector if self.bias is None else self._b.Add(self.bias, vector)
        return True

    def _take(self, step: Match) -> bool:
        node, rows = step.root, step.rows("before")
        if "bias" in step:
            return self._add(step["bias"], rows)
        if "moves" in step.found:
            return self._move(step.found["moves"])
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
        if (chosen := shape_of(step["after"])) is not None:
            # An exporter may have names of its own for these sizes, such as "seq - 1".
            set_facts(self.hidden, Facts(dtype_of(self.hidden), (*chosen[:-1], shape[-1])))
        return True

    def logit(self, weight: ir.Value, labels: ir.Value) -> ir.Value:
        """One class's float32 logit in each row."""
        b = self._b
        terms = b.Mul(b.cast(b.as_matrix(self.hidden), FLOAT32), b.cast(b.Gather(weight, labels), FLOAT32))
        total = b.reduce("ReduceSum", terms, [1])
        raw = total if self.bias is None else b.Add(total, b.cast(b.Gather(self.bias, labels), FLOAT32))
        return self.cap.of_value(b, raw)


def by_classes(b: Builder, weight: ir.Value, product: ir.Node) -> ir.Value:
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
