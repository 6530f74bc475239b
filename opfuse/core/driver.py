"""Runs rules over a model and keeps the record of what each decided."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from opfuse.core import graphs, progress
from opfuse.core.builder import Builder
from opfuse.core.editing import Edit, Editor
from opfuse.core.names import Names
from opfuse.core.operator import DOMAIN, FusedNode
from opfuse.core.recording import record
from opfuse.core.report import Fusion, Miss
from opfuse.core.rules import Declined, Rule

# A target's say on each fused node that a rule proposes.
Gate = Callable[[FusedNode], Declined | None]

# From this IR version on, an initializer need not be a graph input.
_IR_WITH_FREE_INITIALIZERS = 4


class Driver:
    """The model must be sorted and have its facts. Both stay true as it is rewritten."""

    def __init__(self, model: ir.Model, gate: Gate = lambda _: None) -> None:
        self._model = model
        self._gate = gate
        self._names = Names(model)
        self._declined: dict[ir.Node, tuple[Rule, Declined]] = {}
        self._reshapes: dict[ir.Node, None] = {}
        self.fusions: list[Fusion] = []

    @property
    def misses(self) -> list[Miss]:
        """The declined sites that no other rule took."""
        return [
            Miss(
                rule.name, node.op_type, graphs.label(node), why.reason, why.hint, why.lookalike, why.refused
            )
            for node, (rule, why) in self._declined.items()
            if node.graph is not None
        ]

    def run(self, rules: Sequence[Rule], include_dead: bool = False) -> None:
        """One sweep per rule. Nodes whose results nobody reads are passed over, unless `include_dead`."""
        for rule in rules:
            progress.step(f"Running the pass {rule.name}")
            root_types = rule.pattern.root_types
            for graph in graphs.graphs_within(self._model.graph):
                roots = [node for node in graph if node.op_type in root_types and node.outputs]
                if not roots:
                    continue
                editor = Editor(graph, self._names)
                for root in roots:
                    if root.graph is graph and (include_dead or any(map(graphs.is_used, root.outputs))):
                        self._try(rule, root, editor)
                editor.finish()
        for graph in {node.graph: None for node in self._reshapes if node.graph is not None}:
            editor = Editor(graph, self._names)
            for node in [each for each in graph if each in self._reshapes]:
                if node.graph is not None:
                    editor.skip_round_trip(node)

    def _try(self, rule: Rule, root: ir.Node, editor: Editor) -> None:
        site = graphs.label(root)
        # The matches are listed first: a rewrite changes what a lazy search would find.
        for match in list(rule.pattern.matches(root.outputs[0])):
            builder = Builder(self._model.opset_imports.get("", 1))
            outcome: Edit | Declined
            answer = rule.rewrite(match, builder)
            if isinstance(answer, Declined):
                outcome = answer
            else:
                outcome = self._objection(builder) or editor.apply(root, answer, builder)
            if isinstance(outcome, Edit):
                self._model.ir_version = max(self._model.ir_version, _IR_WITH_FREE_INITIALIZERS)
                self._reshapes.update((node, None) for node in outcome.added if graphs.is_op(node, "Reshape"))
                self.fusions.append(record(rule.name, site, outcome))
                return
            builder.discard()
            earlier = self._declined.get(root)
            if earlier is None or (earlier[1].lookalike and not outcome.lookalike):
                self._declined[root] = rule, outcome

    def _objection(self, builder: Builder) -> Declined | None:
        for fused in (FusedNode.of(node) for node in builder.nodes if node.domain == DOMAIN):
            needed = fused.operator.min_opset
            if builder.opset < needed:
                return Declined(
                    f"{fused.operator.name} cannot be written in opset {builder.opset}",
                    f"export with opset {needed} or newer",
                )
            if objection := self._gate(fused):
                return objection
        return None
