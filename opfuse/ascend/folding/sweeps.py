"""Visits the nodes in order, so that each is simplified after all that it reads."""

import contextlib
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from opfuse.ascend.folding import chains
from opfuse.ascend.folding.constants import Constants
from opfuse.ascend.folding.edits import Edits, can_become_output, is_pure
from opfuse.core.building.builder import WIDENED
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import facts_of, set_facts
from opfuse.core.inference import infer, infer_new_node
from opfuse.core.inference.call import GIVE_UP
from opfuse.core.inference.engine import RANDOM_OPS

# One sweep does nearly everything. The next finds what only its removals made possible.
_MAX_SWEEPS = 6


def _is_static(value: ir.Value) -> bool:
    return dims.as_ints(facts_of(value).shape) is not None


def _is_known(value: ir.Value) -> bool:
    elements = facts_of(value).elements
    return elements is not None and elements.dtype != object


def _widens_a_product(node: ir.Node) -> bool:
    """`fixups` needs these Casts as they are, to multiply in 16 bits again."""
    return node.op_type == "Cast" and any(each.meta.get(WIDENED) for each in graphs.readers(node.outputs[0]))


def _signature(node: ir.Node) -> Hashable:
    """Equal for nodes that give the same results. None for one that must stay by itself."""
    if node.op_type in (*RANDOM_OPS, "Constant") or list(graphs.subgraphs(node)) or not is_pure(node):
        return None
    if not node.inputs:
        return None
    attributes = (ir.serde.serialize_attribute(each).SerializeToString() for each in node.attributes.values())
    outputs = tuple(bool(value.name) for value in node.outputs)
    return node.op_identifier(), node.inputs, frozenset(attributes), outputs


class _Folder:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.edits = Edits(model)
        self._constants = Constants(model)

    def sweep(self) -> None:
        self._constants.new_sweep()
        self._graph(self._model.graph)

    def _graph(self, graph: ir.Graph) -> None:
        self._remove_dead(graph)
        self.edits.merge_initializers(graph)
        seen: dict[Hashable, ir.Node] = {}
        for node in list(graph):
            self._node(node, seen)
        self._remove_dead(graph)

    def _remove_dead(self, graph: ir.Graph) -> None:
        self.edits.remove_dead(
            [*graph.initializers.values(), *(each for node in graph for each in node.outputs)]
        )

    def _node(self, node: ir.Node, seen: dict[Hashable, ir.Node]) -> None:
        if node.graph is None:
            return
        if graphs.is_op(node, "If") and _is_known(condition := graphs.operand(node, 0)):
            taken = "then_branch" if np.all(facts_of(condition).elements) else "else_branch"
            for inner in self.edits.inline(node, node.attributes[taken].as_graph()):
                self._node(inner, seen)
            return
        if bodies := list(graphs.subgraphs(node)):
            for body in bodies:
                self._graph(body)
            return
        self._learn(node)
        if node.domain == "" and not _widens_a_product(node):
            self._simplify(node)
        if node.graph is not None and (signature := _signature(node)) is not None:
            first = seen.get(signature)
            if first is None or first.graph is None:
                seen[signature] = node
            elif not any(value.is_graph_output() for value in node.outputs):
                self.edits.replace(node, first.outputs)

    def _learn(self, node: ir.Node) -> None:
        """An input that was just folded may settle a shape. Other facts stay, since later ones refer to them."""
        unsettled = not all(map(_is_static, node.outputs))
        symbolic = any(
            facts_of(value).elements is not None and not _is_known(value) for value in node.outputs
        )
        if not (unsettled or symbolic) or not all(
            _is_static(each) for each in node.inputs if each is not None
        ):
            return
        before = list(map(facts_of, node.outputs))
        infer_new_node(node, self._model.opset_imports)
        for value, facts in zip(node.outputs, before, strict=True):
            if not _is_known(value) and not (unsettled and _is_static(value)):
                set_facts(value, facts)

    def _simplify(self, node: ir.Node) -> None:
        if self._bypass(node):
            return
        if node.op_type in chains.MERGERS:
            with contextlib.suppress(*GIVE_UP):
                chains.MERGERS[node.op_type](node, self.edits)
            if self._bypass(node):
                return
        if (results := self._constants.results(node)) is not None:
            self.edits.replace(node, results)

    def _bypass(self, node: ir.Node) -> bool:
        try:
            if not chains.changes_nothing(node):
                return False
        except GIVE_UP:
            return False
        source = graphs.operand(node, 0)
        assert node.graph is not None
        is_needed = node.outputs[0].is_graph_output() and not can_become_output(source, node.graph)
        if node.op_type == "Identity" and is_needed:
            return False
        self.edits.replace(node, [source])
        return True


def _forget_declared_shapes(model: ir.Model) -> None:
    """Inference would believe stale declarations again, once those that it can disprove are folded away."""
    for node in graphs.all_nodes(model.graph):
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def fold(model: ir.Model) -> None:
    """Leaves the model with its facts. Its inputs and outputs keep their names."""
    model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
    if infer(model):
        _forget_declared_shapes(model)
    folder = _Folder(model)
    for _ in range(_MAX_SWEEPS):
        before = folder.edits.count
        folder.sweep()
        if folder.edits.count == before:
            return
        infer(model)
