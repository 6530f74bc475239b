"""Which nodes stay float32."""

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of, facts_of, shape_of
from opfuse.core.inference import stored_tensor
from opfuse.precision import kinds
from opfuse.precision.needs import SUMS, Needs

_SHORT_SUM = 16
_NO_CASTS = "it lies between float32 values, and float16 would only add Casts"


def _is_long_sum(node: ir.Node) -> bool:
    if not graphs.is_op(node, *SUMS):
        return False
    terms, sums = (dims.static_size(shape_of(each)) for each in (graphs.operand(node, 0), node.outputs[0]))
    return node.op_type == "CumSum" or terms is None or sums is None or terms > _SHORT_SUM * sums


def _reason_of_cast(node: ir.Node) -> str:
    source = dtype_of(graphs.operand(node, 0)) if graphs.is_op(node, "Cast", "CastLike") else None
    if source is None or source == FLOAT32 or source.itemsize <= 1:
        return ""
    if source.is_floating_point():
        return "the model casts to float32 here"
    return "it works on integers, which float16 holds only up to 2048"


class Choice:
    def __init__(self, model: ir.Model, needs: Needs, kept: dict[ir.Node, str]) -> None:
        self._graph, self._needs = model.graph, needs
        opset = model.opset_imports.get("", 1)
        self.slots = {
            node: kinds.slots(node, opset) for node in model.graph if not graphs.is_op(node, "Constant")
        }
        # The reason for each node that stays.
        self.kept = dict(kept)
        self._keep_what_needs_it()
        self._spare_casts()
        for node in list(filter(self._only_feeds_float16, self.kept)):
            del self.kept[node]

    def is_narrow(self, node: ir.Node) -> bool:
        return node in self.slots and node not in self.kept

    def is_made_narrow(self, value: ir.Value) -> bool:
        node = value.producer()
        return node is not None and self.is_narrow(node) and value.index() in self.slots[node].outputs

    def reads_narrow(self, node: ir.Node, index: int) -> bool:
        return self.is_narrow(node) and index in self.slots[node].inputs

    def _keep_what_needs_it(self) -> None:
        # Integers and statistics, and what is computed from them alone.
        exact: Needs = {}
        for node, slots in self.slots.items():
            inherited = _reason_of_cast(node)
            operands = [
                value for value in kinds.float_inputs(node) if value in exact or not _is_setting(value)
            ]
            if operands and all(value in exact for value in operands) and not kinds.is_layer(node):
                inherited = exact[operands[0]]
            needed = next((self._needs[value] for value in slots.values(node) if value in self._needs), "")
            summed = "it is a long sum" if _is_long_sum(node) else ""
            # The readers of a node that only moves numbers decide for it.
            computed = "" if graphs.is_op(node, *kinds.MOVES) else inherited
            if reason := slots.obstacle or needed or computed or summed:
                self.kept.setdefault(node, reason)
            for value in kinds.float_outputs(node):
                if inherited:
                    exact[value] = inherited
                elif node.domain and value.index() not in slots.outputs:
                    exact[value] = "it works on results that an operator gives in float32"

    def _is_wanted_wide(self, value: ir.Value) -> list[bool]:
        """For each reader that cares, whether it reads float32."""
        uses = [use for use in value.uses() if not graphs.is_op(use.node, "Shape", "Size")]
        return [not self.reads_narrow(*use) for use in uses]

    def _only_feeds_float16(self, node: ir.Node) -> bool:
        """Whether it is a Cast to float32 that a Cast to float16 would follow."""
        if not graphs.is_op(node, "Cast") or not self.slots[node].outputs:
            return False
        [result] = node.outputs
        return not (result in self._needs or result.is_graph_output() or any(self._is_wanted_wide(result)))

    def _spare_casts(self) -> None:
        """Keep cheap nodes that have float32 on both sides."""
        at_hand: set[ir.Value] = set()

        def is_wide(value: ir.Value) -> bool:
            if stored_tensor(value) is not None:
                return _is_setting(value)
            return value in at_hand or not self.is_made_narrow(value)

        def exists_wide(value: ir.Value) -> bool:
            return is_wide(value) or any(self._is_wanted_wide(value))

        candidates = []
        for node in filter(self.is_narrow, self.slots):
            inputs = kinds.float_inputs(node)
            if graphs.is_op(node, *kinds.MOVES, "Cast", "ConstantOfShape") and all(map(is_wide, inputs)):
                at_hand.update(node.outputs)
                candidates.append(node)
            elif graphs.is_op(node, *kinds.ARITHMETIC) and all(map(exists_wide, inputs)):
                candidates.append(node)
        for node in reversed(candidates):
            wishes = [wish for value in node.outputs for wish in self._is_wanted_wide(value)]
            if graphs.is_op(node, *kinds.ARITHMETIC):
                stays = bool(wishes) and all(wishes)
            else:
                stays = any(wishes) or any(value.is_graph_output() for value in node.outputs)
            if stays:
                self.kept[node] = _NO_CASTS


def _is_setting(value: ir.Value) -> bool:
    """Whether it is a constant whose bytes hardly count."""
    return facts_of(value).constant and not kinds.is_large(value)
