"""Inlines local functions while the rules run, since what can be proven differs from call to call."""

import functools
import graphlib
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from opfuse.core.graph import graphs, limits
from opfuse.core.graph.names import Names
from opfuse.core.inference.declarations import declare
from opfuse.core.io import stash
from opfuse.core.operators.operator import DOMAIN
from opfuse.core.rules.bodies import require_same_authors
from opfuse.core.rules.calls import OpenCall, address, body_for, with_inner_nodes

# A runtime prefers its own kernel to a function of the same name, and the two need not agree.
_RUNTIME_DOMAINS = "ai.onnx", "com.microsoft", "com.ms.", "org.pytorch", "trt"


def has_local_functions(model: ir.Model) -> bool:
    return any(function.domain != DOMAIN for function in model.functions.values())


@functools.cache
def _means_the_same(op_type: str, opsets: tuple[int, int]) -> bool:
    if max(opsets) > onnx.defs.onnx_opset_version() or not onnx.defs.has(op_type, min(opsets)):
        return False
    return len({onnx.defs.get_schema(op_type, opset).since_version for opset in opsets}) == 1


def _nesting(graph: ir.Graph) -> int:
    return max((1 + _nesting(inner) for node in graph for inner in graphs.subgraphs(node)), default=0)


def _fits(call: ir.Node, function: ir.Function) -> bool:
    return (
        len(call.inputs) <= len(function.inputs)
        and len(call.outputs) <= len(function.outputs)
        and all(name in function.attributes for name in call.attributes)
    )


def _takes_a_graph(call: ir.Node, function: ir.Function) -> bool:
    attributes = *call.attributes.values(), *function.attributes.values()
    return any(each.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS) for each in attributes)


def _has_loose_output(graph: ir.Graph) -> bool:
    return not set(graphs.defined_values(graph)).issuperset(graph.outputs)


def _nodes_on_a_cycle(graph: ir.Graph) -> list[ir.Node]:
    sources = {node: [value.producer() for value in graphs.values_read(node)] for node in graph}
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        return list(dict.fromkeys(error.args[1]))
    return []


class Inlining:
    """Opens every call that can be opened. The model's facts must be inferred afterwards."""

    def __init__(self, model: ir.Model) -> None:
        require_same_authors(model)
        self._model = model
        self._imports = set(model.opset_imports)
        # Each call comes before the calls in its body.
        self._calls: list[OpenCall] = []
        # The reason for each function that has a call which stays shut.
        self.left: dict[ir.Function, str] = {}
        if has_local_functions(model):
            self._open_all(model.graph)

    def _open_all(self, nodes: Iterable[ir.Node]) -> None:
        # A node may share its name with a value, so each kind has its own supply.
        self._names = Names(self._model), Names(self._model)
        self._open(nodes, depth=0)

    def _open(self, nodes: Iterable[ir.Node], depth: int) -> None:
        for node in list(nodes):
            function = self._model.functions.get(node.op_identifier())
            if function is None or function.domain == DOMAIN:
                for graph in graphs.subgraphs(node):
                    self._open(graph, depth + 1)
            elif reason := self._reason_to_leave(node, function, depth):
                self.left.setdefault(function, reason)
            elif function.outputs:
                for domain, version in function.opset_imports.items():
                    self._model.opset_imports.setdefault(domain, version)
                call = OpenCall(node, body_for(node, function, *self._names))
                self._calls.append(call)
                self._open(call.nodes, depth)

    def _reason_to_leave(self, call: ir.Node, function: ir.Function, depth: int) -> str | None:
        nodes = list(graphs.all_nodes(function.graph))
        if not function.domain or function.domain.startswith(_RUNTIME_DOMAINS):
            return f"a runtime may have its own kernel for it in the domain '{function.domain or 'ai.onnx'}'"
        if not _fits(call, function):
            return "a call has an input, output or attribute that the function does not take"
        if _takes_a_graph(call, function) or call.device_configurations:
            return "a call is given a graph or a device configuration"
        if any(map(stash.is_holder, nodes)):
            return "it holds a sparse initializer"
        if any(map(_has_loose_output, graphs.graphs_within(function.graph))):
            return "one of its subgraphs returns a value that it does not compute"
        if depth + _nesting(function.graph) > limits.MAX_NESTING:
            return limits.TOO_DEEP
        return self._opset_conflict(function, nodes)

    def _opset_conflict(self, function: ir.Function, nodes: Iterable[ir.Node]) -> str | None:
        for node in nodes:
            own = function.opset_imports.get(node.domain)
            if own is None:
                return f"it imports no opset for {graphs.describe(node)}"
            outer = self._model.opset_imports.get(node.domain, own)
            is_call = node.domain != "" and node.op_identifier() in self._model.functions
            if (
                own != outer
                and not is_call
                and (node.domain or not _means_the_same(node.op_type, (own, outer)))
            ):
                return (
                    f"its {node.op_type} of opset {own} may mean something else in the model's opset {outer}"
                )
        return None

    def close(self, is_edited: bool) -> None:
        """Put back each call in which nothing was rewritten, and drop the functions that lost their last call."""
        if not self._calls:
            return
        every_graph = graphs.graphs_within(self._model.graph)
        values = {address(value): value for graph in every_graph for value in graphs.defined_values(graph)}
        # Inference does not follow a call with an absent input, but a fused node after it must have types.
        opaque: set[ir.Node] = set()
        for call in reversed(self._calls):
            if call.close(values) and is_edited:
                function = self._model.functions[call.node.op_identifier()]
                given = sum(value is not None for value in call.node.inputs)
                if given < len(function.inputs) or not opaque.isdisjoint(with_inner_nodes(call.nodes)):
                    opaque.add(call.node)
        for value in (value for node in opaque for value in node.outputs if value.name):
            declare(value)
        if is_edited:
            self._restore_order()
            self.drop_uncalled()
        else:
            for domain in self._model.opset_imports.keys() - self._imports:
                del self._model.opset_imports[domain]

    def _restore_order(self) -> None:
        """A fused node may read one output of a call and feed one of its inputs. Such a call is opened again."""
        for graph in graphs.graphs_within(self._model.graph):
            while cycle := _nodes_on_a_cycle(graph):
                opened = len(self._calls)
                self._open_all(cycle)
                assert len(self._calls) > opened, "only a closed call can be the cause of a cycle"
        graphs.sort(self._model.graph)

    def drop_uncalled(self) -> None:
        """Remove the functions that were inlined and that nothing calls any more."""
        functions = self._model.functions
        uncalled = {call.node.op_identifier() for call in self._calls}
        if not uncalled:
            return
        callers = [self._model.graph, *(each.graph for key, each in functions.items() if key not in uncalled)]
        for graph in callers:
            for node in graphs.all_nodes(graph):
                if (key := node.op_identifier()) in uncalled:
                    uncalled.remove(key)
                    callers.append(functions[key].graph)
        for key in uncalled:
            del functions[key]
