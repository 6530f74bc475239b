"""Runs rules over a model and keeps the record of what each decided."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from opfuse.core import progress
from opfuse.core.building.builder import Builder
from opfuse.core.building.provenance import Origin
from opfuse.core.building.weights import Catalogue
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.graph.names import Names
from opfuse.core.operators.operator import DOMAIN, FusedNode, IllegalOperandsError
from opfuse.core.patterns import Match
from opfuse.core.rules import Declined, Replacement, Rule
from opfuse.core.rules.editing import Edit, Editor
from opfuse.errors import OpfuseError

# A target's say on each fused node that a rule proposes.
Gate = Callable[[FusedNode], Declined | None]
# Hears of each edit as it is made, with the rule's name and the site's.
Listener = Callable[[str, str, Edit], object]

# From this IR version on, an initializer need not be a graph input.
_IR_WITH_FREE_INITIALIZERS = 4


def _ask(rule: Rule, match: Match, builder: Builder) -> Replacement | Declined:
    """The rule's answer. A rule may be a user's, so whatever is wrong with it is put down to it."""
    who = f"the pass {rule.name}, at {graphs.describe(match.root)},"
    try:
        answer = rule.rewrite(match, builder)
    except IllegalOperandsError as error:
        return Declined(str(error))
    except OpfuseError:
        raise
    except Exception as error:
        raise OpfuseError(f"{who} raised {type(error).__name__}: {error}") from error
    if isinstance(answer, Declined):
        return answer
    pairs = list(answer.items()) if isinstance(answer, Mapping) else []
    if not pairs or not all(isinstance(value, ir.Value) for pair in pairs for value in pair):
        raise OpfuseError(
            f"{who} must return {{old value: new value}} or Declined, not {type(answer).__name__}"
        )
    for old, new in pairs:
        if facts_of(new).contradicts(facts_of(old)):
            raise OpfuseError(f"{who} would replace {facts_of(old)} with {facts_of(new)}")
    return answer


class Driver:
    """The model must be sorted and have its facts. Both stay true as it is rewritten."""

    def __init__(
        self, model: ir.Model, gate: Gate = lambda _: None, listener: Listener = lambda *_: None
    ) -> None:
        self._model = model
        self._gate = gate
        self._listener = listener
        self._names = Names(model)
        self._catalogue = Catalogue()
        self._declined: dict[ir.Node, tuple[Rule, Declined]] = {}
        self._reshapes: dict[ir.Node, None] = {}
        self.edit_count = 0
        self.origins: list[Origin] = []

    @property
    def declined(self) -> list[tuple[ir.Node, Rule, Declined]]:
        """The declined sites that no other rule took."""
        return [(node, *answer) for node, answer in self._declined.items() if node.graph is not None]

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
            builder = Builder(self._model.opset_imports.get("", 1), self._catalogue)
            outcome: Edit | Declined
            answer = _ask(rule, match, builder)
            if isinstance(answer, Declined):
                outcome = answer
            else:
                outcome = self._objection(builder) or editor.apply(root, answer, builder)
            if isinstance(outcome, Edit):
                self._model.ir_version = max(self._model.ir_version, _IR_WITH_FREE_INITIALIZERS)
                self._reshapes.update((node, None) for node in outcome.added if graphs.is_op(node, "Reshape"))
                self.edit_count += 1
                self._listener(rule.name, site, outcome)
                self.origins += [
                    *outcome.origins,
                    *(Origin(name, folded_by=rule.name) for name in outcome.dropped),
                ]
                return
            builder.discard()
            earlier = self._declined.get(root)
            if earlier is None or (earlier[1].lookalike and not outcome.lookalike):
                self._declined[root] = rule, outcome

    def _objection(self, builder: Builder) -> Declined | None:
        for fused in (FusedNode.of(node) for node in builder.nodes if node.domain == DOMAIN):
            if not fused.is_typed:
                return Declined(
                    f"the dtype or rank of an input of {fused.operator.name} is unknown",
                    "declare it in the model's value_info",
                )
            needed = fused.operator.min_opset
            if builder.opset < needed:
                return Declined(
                    f"{fused.operator.name} cannot be written in opset {builder.opset}",
                    f"export with opset {needed} or newer",
                )
            if objection := self._gate(fused):
                return objection
        return None
