"""Connected elementwise nodes become one Elementwise, which holds them as an expression."""

from collections.abc import Container, Hashable, Iterable, Iterator

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.expressions import reading
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Facts, facts_of, set_facts
from opfuse.core.operators.operator import OPERATORS, FusedNode
from opfuse.core.patterns import ANY, Match
from opfuse.core.rules import Declined, Replacement, Rule
from opfuse.core.rules.definition import Gate
from opfuse.custom_ops.elementwise import ELEMENTWISE
from opfuse.passes.support.chains import claims, grouping, rounding, savings

# A longer Sum is not read, since an expression could not name all its inputs.
_MAX_OPERANDS = 16
# These make a tensor of any length from sizes.
_MAKE_TENSORS = "Range", "ConstantOfShape", "Expand", "Tile"
_LAST_BIT = "its result is rounded to a whole number, which another last bit could change"


def _alive(graph: ir.Graph) -> set[ir.Node]:
    alive: set[ir.Node] = set()
    for node in reversed(graph):
        readers = (reader for value in node.outputs for reader in graphs.readers(value))
        is_read = any(reader in alive or reader.graph is not graph for reader in readers)
        if is_read or any(value.is_graph_output() for value in node.outputs):
            alive.add(node)
    return alive


def _sizes(graph: ir.Graph) -> set[ir.Value]:
    """The numbers and lists that are computed from shapes alone."""
    sizes: set[ir.Value] = set()
    for node in graph:
        varying = [each for each in node.inputs if each is not None and not facts_of(each).constant]
        if graphs.is_op(node, "Shape", "Size"):
            sizes.update(node.outputs)
        elif varying and sizes.issuperset(varying) and not graphs.is_op(node, *_MAKE_TENSORS):
            sizes.update(each for each in node.outputs if (facts_of(each).rank or 0) <= 1)
    return sizes


def _candidates(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that an expression can hold, and that compute a tensor in each run."""
    readable = [node for node in graph if len(node.inputs) <= _MAX_OPERANDS and reading.is_readable(node)]
    if len(readable) < 2:
        return []
    alive, sizes = _alive(graph), _sizes(graph)

    def computes_a_tensor(value: ir.Value) -> bool:
        facts = facts_of(value)
        return not facts.constant and value not in sizes and dims.static_size(facts.shape) not in (0, 1)

    return [node for node in readable if node in alive and computes_a_tensor(node.outputs[0])]


def _unknown_rank(node: ir.Node) -> Declined | None:
    if any(facts_of(each).shape is None for each in (*reading.operands(node), *node.outputs)):
        return Declined("the rank of an input is unknown", "declare it in the model's value_info")
    return None


def _refusals(nodes: Iterable[ir.Node], gate: Gate) -> Iterator[tuple[ir.Node, Declined]]:
    """The nodes that the target takes in no expression. A chain then ends at each, and is not lost as a whole."""
    answers: dict[Hashable, Declined | None] = {}
    for node in nodes:
        kind = reading.kind_of(node)
        if kind not in answers:
            expression, _ = reading.read([node], node.outputs, lambda _: True)
            vectors = [ir.Value() for _ in expression.inputs]
            for vector, port in zip(vectors, expression.inputs, strict=True):
                set_facts(vector, Facts(port.dtype, (dims.named("n"),)))
            b = Builder(node.version or 1)
            b.fused(ELEMENTWISE, *vectors, expression=str(expression))
            answers[kind] = gate(FusedNode.of(b.nodes[0]))
        if refusal := answers[kind]:
            yield node, refusal


def _objections(graph: ir.Graph, candidates: list[ir.Node], gate: Gate) -> dict[ir.Node, Declined | None]:
    """Why each node can be in no chain, or None."""
    reasons = claims.claims(graph) | dict.fromkeys(rounding.deciding_nodes(graph), _LAST_BIT)
    objections = {
        node: Declined(reasons[node], lookalike=True) if node in reasons else _unknown_rank(node)
        for node in candidates
    }
    if not OPERATORS[ELEMENTWISE.name].built_in:
        return objections  # a plugin has the name, which the driver gives as the reason
    linked = (node for node in candidates if not objections[node] and _has_neighbour(node, objections))
    return objections | dict(_refusals(linked, gate))


def _has_neighbour(node: ir.Node, among: Container[ir.Node | None]) -> bool:
    sources = (each.producer() for each in reading.operands(node))
    return any(each in among for each in (*sources, *graphs.readers(node.outputs[0])))


def _sites(graph: ir.Graph, gate: Gate) -> Iterator[Match]:
    if not (candidates := _candidates(graph)):
        return
    objections, repeats = _objections(graph, candidates, gate), savings.repeats(graph)
    for nodes in grouping.groups(graph, objections):
        objection = objections[nodes[0]]
        # A node that is alone needs no excuse, unless it was cut out of a chain for its own sake.
        if len(nodes) == 1 and not (objection and (objection.refused or objection.reason == _LAST_BIT)):
            continue
        copies = (repeats.get(value, ()) for value in grouping.results(nodes))
        if all(any(each.producer() not in nodes for each in values) for values in copies):
            objection = Declined("the graph repeats this, and runtimes compute it once", lookalike=True)
        yield Match(nodes=tuple(reversed(nodes)), found={"objection": objection})


def _fuse(match: Match, b: Builder) -> Replacement | Declined:
    nodes = match.nodes[::-1]
    objection: Declined | None = match.found["objection"]
    if objection:
        return objection
    if reason := savings.objection(nodes, b.for_chip):
        return Declined(reason, lookalike=True)
    results = grouping.results(nodes)
    # A scalar weight stays an input, and so keeps its gradient. A chip's kernel is made for the number.
    expression, inputs = reading.read(nodes, results, lambda value: b.for_chip or not value.is_initializer())
    return dict(zip(results, b.fused(ELEMENTWISE, *inputs, expression=str(expression)), strict=True))


fuse_elementwise = Rule(
    "elementwise", "Connected elementwise nodes become one Elementwise.", ANY, _fuse, sites=_sites
)
