"""Traces the sites that lack a dtype or a rank back to where inference lost it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import INT64, Facts, facts_of
from opfuse.core.inference.declarations import declared
from opfuse.core.inference.shapes import LIKE_FIRST_INPUT
from opfuse.core.operators.operator import DOMAIN
from opfuse.errors import counted
from opfuse.report.findings import Miss

# For each value, those that lost what it lacks.
_Origins = dict[ir.Value | None, Sequence[ir.Value]]

_ABOUT_A_MISSING_FACT = re.compile(r"\b(dtype|rank)\b.* unknown")
# These bounds keep the time linear in the graph.
_MOST_ORIGINS, _NEARBY_VALUES = 16, 64


def _lacks(facts: Facts) -> str:
    if facts.container is not None:
        return ""
    return " and ".join(name for name in ("dtype", "rank") if getattr(facts, name) is None)


def _is_list_of_unknown_length(facts: Facts) -> bool:
    """As is the Shape of a tensor of unknown rank. A Reshape to it is not to blame."""
    return facts.dtype == INT64 and facts.rank == 1 and dims.static_size(facts.shape) is None


def _is_foreign(node: ir.Node, model: ir.Model) -> bool:
    """Whether inference could not follow it even if its inputs were known."""
    return not (
        node.domain in ("", DOMAIN)
        or (node.domain, node.op_type) in LIKE_FIRST_INPUT
        or node.op_identifier() in model.functions
    )


def _merged(origins: _Origins, values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return list(dict.fromkeys(each for value in values for each in origins.get(value, ())))[-_MOST_ORIGINS:]


def _trace(model: ir.Model) -> _Origins:
    origins: _Origins = {}

    def note(values: Iterable[ir.Value], inherited: Sequence[ir.Value]) -> None:
        for value in values:
            if _lacks(facts_of(value)):
                origins[value] = inherited or [value]
            elif _is_list_of_unknown_length(facts_of(value)):
                origins[value] = inherited

    def walk(graph: ir.Graph, given: Sequence[ir.Value]) -> None:
        note(graph.inputs, given)
        for node in graph:
            inherited = _merged(origins, node.inputs)
            for body in graphs.subgraphs(node):
                walk(body, inherited)
            results = [value for body in graphs.subgraphs(node) for value in body.outputs]
            note(node.outputs, [] if _is_foreign(node, model) else _merged(origins, [*node.inputs, *results]))

    walk(model.graph, [])
    return origins


def _behind(site: ir.Node, origins: _Origins) -> list[ir.Value]:
    """A site may end in a node that knows its shapes again, so the search goes a little way back."""
    front, looked_at = [*site.inputs, *site.outputs], 0
    while front and looked_at < _NEARBY_VALUES:
        if found := _merged(origins, front):
            return found
        looked_at += len(front)
        makers = dict.fromkeys(value.producer() for value in front if value is not None)
        front = [value for node in makers if node is not None for value in node.inputs[:_NEARBY_VALUES]]
    return []


def _declaration(value: ir.Value) -> str:
    place = "inputs" if value.is_graph_input() else "outputs" if value.is_graph_output() else "value_info"
    return f"declare the {_lacks(declared(value)).replace('rank', 'shape')} of '{value.name}' in its graph's {place}"


def _cure(values: Sequence[ir.Value], stale: Sequence[ir.Value], model: ir.Model) -> str:
    steps = [_declaration(value) for value in values if _lacks(declared(value))]
    # One wrong declaration discredits all but those of the model's inputs.
    if stale and not (values[0].is_graph_input() and values[0].graph is model.graph):
        others = f" and {len(stale) - 1} more" if len(stale) > 1 else ""
        steps.append(f"delete the wrong value_info of '{stale[0].name}'{others}, which discredits the rest")
    return ", and ".join(steps) or "correct the model's value_info, which contradicts itself"


def _loss(values: Sequence[ir.Value]) -> str:
    node, facts = values[0].producer(), _lacks(facts_of(values[0]))
    if node is None:
        return f"The input '{values[0].name}' comes without its {facts}"
    return f"Inference loses the {facts} at {graphs.describe(node)}"


def notes(model: ir.Model, declined: Mapping[ir.Node, Miss], stale: Sequence[ir.Value]) -> list[str]:
    """A line for each node or input that cost some sites. `stale` has the values that are declared wrongly."""
    sites = [node for node, miss in declined.items() if _ABOUT_A_MISSING_FACT.search(miss.reason)]
    origins = _trace(model) if sites else {}
    counts: Counter[ir.Node | ir.Value] = Counter()
    lost: dict[ir.Node | ir.Value, dict[ir.Value, None]] = {}
    for site in sites:
        found = {value: value.producer() or value for value in _behind(site, origins)}
        counts.update(dict.fromkeys(found.values(), 1))
        for value, culprit in found.items():
            lost.setdefault(culprit, {})[value] = None
    lines = []
    for culprit, count in counts.most_common():
        values = list(lost[culprit])
        cure = _cure(values, stale, model)
        lines.append(f"{_loss(values)}, which leaves {counted(count, 'site')} alone. To fuse: {cure}.")
    return lines
