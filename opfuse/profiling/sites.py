"""The site that each of a model's nodes belongs to, and what `optimize` makes of it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.operators.operator import DOMAIN, fused_nodes
from opfuse.core.patterns import Match
from opfuse.core.rules import RULES
from opfuse.core.rules.editing import Edit
from opfuse.optimizer import rewrite
from opfuse.passes.attention import fuse_attention
from opfuse.passes.support.attention import paths
from opfuse.profiling import kinds
from opfuse.report.findings import Miss
from opfuse.report.shares import Status
from opfuse.runtime import policy


class Mark(NamedTuple):
    """What the sites of one block share."""

    kind: str
    status: Status
    reason: str = ""
    hint: str = ""
    handed_back: bool = False


@dataclass(eq=False)
class Site:
    mark: Mark


def _extent(rule: str, match: Match) -> list[ir.Node]:
    """The pattern of attention is its softmax alone, but a site reaches from one product to the other."""
    if rule != fuse_attention.name or "after" not in match.found:
        return list(match.nodes)
    product, before = next(iter(paths.from_products(match["scores"])))
    return [*match.nodes, product, *(step.node for step in (*before, *match.found["after"]))]


def _declined(model: ir.Model, misses: Iterable[Miss]) -> Iterator[tuple[Miss, list[ir.Node]]]:
    """Each site that is left in the rewritten model, with its nodes. Mere look-alikes of a pattern are none."""
    nodes = {node.name: node for node in graphs.all_nodes(model.graph)}
    surveyed = {
        (rule.name, match.root): match
        for rule in RULES.values()
        for graph in graphs.graphs_within(model.graph)
        for match in (rule.sites(graph, lambda _: None) if rule.sites and rule.default else ())
    }
    for miss in misses:
        root, rule = nodes.get(miss.node), RULES.get(miss.rule)
        if root is None or rule is None:
            continue
        if rule.sites:
            yield miss, list(surveyed.get((rule.name, root), Match(nodes=(root,))).nodes)
        elif not miss.lookalike:
            matches = (
                _extent(rule.name, each) for value in root.outputs for each in rule.pattern.matches(value)
            )
            yield miss, next(matches, [root])


def _marks(model: ir.Model, status: Status) -> Mapping[ir.Node, Mark]:
    """A session hands some fused nodes back as plain ones, so they gain nothing."""
    marks = {}
    for fused in fused_nodes(model.graph):
        kind, reason = (
            kinds.of_operator(fused.node.op_type, fused.node.op_type),
            policy.reason_to_expand(fused),
        )
        marks[fused.node] = Mark(kind, "declined", reason, handed_back=True) if reason else Mark(kind, status)
    return marks


def find_sites(model: ir.Model) -> dict[ir.Node, Site]:
    """The site of each node that has one. It uses up the model."""
    own = set(graphs.all_nodes(model.graph))
    found = {node: Site(mark) for node, mark in _marks(model, "fused").items()}
    # For the main node that each edit adds: the rule, and the model's own nodes that it stands for.
    made: dict[ir.Node, tuple[str, list[ir.Node]]] = {}

    def note(rule: str, _: str, edit: Edit) -> None:
        replaced = [node for node in edit.removed if node in own]
        replaced += [each for node in edit.removed if node in made for each in made.pop(node)[1]]
        for main in sorted(edit.added, key=lambda node: node.domain == DOMAIN)[-1:]:
            made[main] = rule, replaced

    report = rewrite(model, listener=note)
    marks = _marks(model, "fusable")
    for node, (rule, replaced) in made.items():
        found.update(dict.fromkeys(replaced, Site(marks.get(node) or Mark(kinds.of_rule(rule), "fusable"))))
    for miss, nodes in _declined(model, sorted(report.declined, key=lambda miss: miss.lookalike)):
        site = Site(Mark(kinds.of_rule(miss.rule), "declined", miss.reason, miss.hint))
        for node in own.intersection(nodes):
            found.setdefault(node, site)
    return found
