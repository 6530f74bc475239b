"""Runs rules over a model and keeps the record of what each decided."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opfuse.core import progress
from opfuse.core.building.builder import Builder
from opfuse.core.building.provenance import Origin
from opfuse.core.building.weights import Catalogue
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.graph.names import Names
from opfuse.core.operators.operator import (
    DOMAIN,
    OPERATORS,
    FusedNode,
    IllegalOperandsError,
    Operator,
    require,
)
from opfuse.core.patterns import Match
from opfuse.core.rules import Declined, Replacement, Rule
from opfuse.core.rules.definition import Gate as Gate
from opfuse.core.rules.editing import Edit, Editor
from opfuse.core.rules.readers import dying_nodes
from opfuse.errors import OpfuseError

# Hears of each edit as it is made, with the rule's name and the site's.
Listener = Callable[[str, str, Edit], object]

# From this IR version on, an initializer need not be a graph input.
_IR_WITH_FREE_INITIALIZERS = 4
# How far from an edit the rules are tried again. A bound keeps the time linear in the graph.
_STEPS_BACK, _STEPS_ON = 6, 24


class _RuleBuilder(Builder):
    def fused(self, operator: Operator, *inputs: ir.Value | None, **attributes: Any) -> Sequence[ir.Value]:
        """A node has only its name to say what it means, so it cannot be of an operator that lost its name."""
        require(
            self._in_body or not operator.built_in or OPERATORS.get(operator.name, operator).built_in,
            f"a plugin has taken the name {operator.name} for an operator of its own",
            "rename the plugin's operator, or leave the plugin out",
        )
        return super().fused(operator, *inputs, **attributes)


def _is_plugins(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in OPERATORS and not OPERATORS[node.op_type].built_in


def _ask(rule: Rule, match: Match, builder: Builder) -> Replacement | Declined:
    """The rule's answer. A rule may be a user's, so whatever is wrong with it is put down to it."""

    def fault(what: str) -> OpfuseError:
        return OpfuseError(f"the pass {rule.name}, at {graphs.describe(match.root)}, {what}")

    try:
        answer = rule.rewrite(match, builder)
    except IllegalOperandsError as error:
        return Declined(str(error), error.hint)
    except OpfuseError:
        raise
    except Exception as error:
        raise fault(f"raised {type(error).__name__}: {error}") from error
    if isinstance(answer, Declined):
        return answer
    pairs = list(answer.items()) if isinstance(answer, Mapping) else []
    if not pairs or not all(isinstance(value, ir.Value) for pair in pairs for value in pair):
        raise fault(f"must return {{old value: new value}} or Declined, not {type(answer).__name__}")
    for old, new in pairs:
        if facts_of(new).contradicts(facts_of(old)):
            raise fault(f"would replace {facts_of(old)} with {facts_of(new)}")
    return answer


def _shrinks(replacement: Replacement, builder: Builder) -> bool:
    builder.keep_only(replacement.values())
    built = {value for node in builder.nodes for value in node.outputs}
    identities = sum(value not in built for value in replacement.values())
    return len(builder.nodes) + identities < len(dying_nodes(replacement))


def _near(edits: Sequence[Edit]) -> set[ir.Node]:
    """The nodes at which a rule may now answer differently: those a little before the edits, and behind them."""
    found = {node for edit in edits for node in edit.added if node.graph is not None}
    touched = {value for edit in edits for read in edit.removed.values() for value in read}
    touched.update(value for node in found for value in graphs.values_read(node))
    sources = {value for value in touched if value.graph is not None and not facts_of(value).constant}
    front = sources
    for _ in range(_STEPS_BACK):
        earlier = (each for value in front if (node := value.producer()) for each in node.inputs)
        front = {each for each in earlier if each and each not in sources and not facts_of(each).constant}
        sources = sources | front
    front = sources | {value for node in found for value in node.outputs}
    for _ in range(_STEPS_ON):
        readers = {node for value in front for node in graphs.readers(value)} - found
        found |= readers
        front = {value for node in readers for value in node.outputs}
    return found


class Driver:
    """The model must be sorted and have its facts. Both stay true as it is rewritten."""

    def __init__(
        self,
        model: ir.Model,
        gate: Gate = lambda _: None,
        listener: Listener = lambda *_: None,
        for_chip: bool = False,
    ) -> None:
        self._for_chip = for_chip
        self._model = model
        self._gate = gate
        self._listener = listener
        self._names = Names(model)
        self._catalogue = Catalogue()
        self._declined: dict[ir.Node, dict[str, tuple[Rule, Declined]]] = {}
        # The rules that made each node, or an earlier form of it.
        self._makers: dict[ir.Node, frozenset[str]] = {}
        self._reshapes: set[ir.Node] = set()
        self.edit_count = 0
        self.origins: list[Origin] = []

    @property
    def declined(self) -> list[tuple[ir.Node, Rule, Declined]]:
        """The declined sites that no other rule took."""
        return [
            (node, *min(answers.values(), key=lambda answer: answer[1].lookalike))
            for node, answers in self._declined.items()
            if answers and node.graph is not None
        ]

    def run(self, rules: Sequence[Rule], include_dead: bool = False) -> None:
        """Apply the rules until none applies. A rule runs only when no earlier one has anything to do.

        Nodes whose results nobody reads are passed over, unless `include_dead`.
        """
        rules = [rule for rule in rules if not rule.sites]
        while True:
            before, inner_first = self.edit_count, list(graphs.graphs_within(self._model.graph))[::-1]
            for graph in inner_first:
                self._settle(graph, rules, include_dead)
            # An edit in one graph can free a site in another.
            if self.edit_count == before or len(inner_first) == 1:
                break
        self._skip_round_trips()

    def survey(self, rules: Sequence[Rule]) -> None:
        """Apply the rules that find their own sites. From then on, `declined` has only their answers."""
        self._declined.clear()
        for rule in rules:
            if rule.sites is None:
                continue
            for graph in list(graphs.graphs_within(self._model.graph))[::-1]:
                if matches := list(rule.sites(graph, self._gate)):
                    progress.step(f"Running the pass {rule.name}")
                    editor = Editor(graph, self._names)
                    for match in matches:
                        self._try(rule, match.root, editor, set(), [match])
                    editor.finish()

    def _skip_round_trips(self) -> None:
        for graph in graphs.graphs_within(self._model.graph) if self._reshapes else ():
            editor = Editor(graph, self._names)
            for node in [each for each in graph if each in self._reshapes]:
                if node.graph is not None:
                    editor.skip_round_trip(node)

    def _settle(self, graph: ir.Graph, rules: Sequence[Rule], include_dead: bool) -> None:
        waiting: list[set[ir.Node]] = [set() for _ in rules]
        queues: dict[str, list[set[ir.Node]]] = {}
        for rule, queue in zip(rules, waiting, strict=True):
            for op_type in rule.pattern.root_types:
                queues.setdefault(op_type, []).append(queue)

        def enqueue(nodes: Iterable[ir.Node]) -> None:
            for node in nodes:
                for queue in queues.get(node.op_type, ()) if node.graph is graph else ():
                    queue.add(node)

        enqueue(graph)
        if not any(waiting):
            return
        editor = Editor(graph, self._names)
        while any(waiting):
            rule, queue = next(pair for pair in zip(rules, waiting, strict=True) if pair[1])
            progress.step(f"Running the pass {rule.name}")
            edits = []
            for root in editor.in_order(queue):
                is_wanted = root.graph is graph and (include_dead or any(map(graphs.is_used, root.outputs)))
                matches = itertools.chain.from_iterable(map(rule.pattern.matches, root.outputs))
                if is_wanted and root in queue and (edit := self._try(rule, root, editor, queue, matches)):
                    edits.append(edit)
            queue.clear()
            enqueue(_near(edits))
        editor.finish()

    def _try(
        self, rule: Rule, root: ir.Node, editor: Editor, queue: set[ir.Node], matches: Iterable[Match]
    ) -> Edit | None:
        if root in self._declined:
            self._declined[root].pop(rule.name, None)
        for match in matches:
            site, makers = graphs.label(root), self._makers.get(root, frozenset())
            if rule.built_in and any(map(_is_plugins, match.nodes)):
                continue  # its pattern means opfuse's operator of that name
            builder = _RuleBuilder(self._model.opset_imports.get("", 1), self._catalogue, self._for_chip)
            answer = _ask(rule, match, builder)
            if not isinstance(answer, Declined) and rule.name in makers and not _shrinks(answer, builder):
                builder.discard()  # it could go on for ever
                continue
            outcome = (
                answer
                if isinstance(answer, Declined)
                else self._objection(builder) or editor.apply(root, answer, builder)
            )
            if isinstance(outcome, Edit):
                self._makers.update(dict.fromkeys([root, *outcome.added], makers | {rule.name}))
                self._note(rule, site, outcome)
                return outcome
            builder.discard()
            if outcome.lookalike and makers:
                continue  # a rule's own arithmetic is none of the user's concern
            answers = self._declined.setdefault(root, {})
            if rule.name not in answers or (answers[rule.name][1].lookalike and not outcome.lookalike):
                answers[rule.name] = rule, outcome
            for other in (each for each in outcome.also_at if each in queue):
                queue.remove(other)
                self._declined.setdefault(other, {})[rule.name] = rule, outcome
        return None

    def _note(self, rule: Rule, site: str, edit: Edit) -> None:
        self._model.ir_version = max(self._model.ir_version, _IR_WITH_FREE_INITIALIZERS)
        self._reshapes.update(node for node in edit.added if graphs.is_op(node, "Reshape"))
        self.edit_count += 1
        self.origins += [*edit.origins, *(Origin(name, folded_by=rule.name) for name in edit.dropped)]
        self._listener(rule.name, site, edit)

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
