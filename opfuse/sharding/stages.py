"""Cuts a rank's model at its exchanges, into models that each run in one go."""

import dataclasses
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from opfuse.core import io
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.inference.declarations import declare
from opfuse.errors import OpfuseError
from opfuse.sharding.layout import Layout


@dataclasses.dataclass
class _Stage:
    nodes: set[ir.Node] = dataclasses.field(default_factory=set)
    # What it reads from outside: inputs, weights, and results of earlier stages.
    reads: set[ir.Value] = dataclasses.field(default_factory=set)
    gives: set[ir.Value] = dataclasses.field(default_factory=set)


def _plan(graph: ir.Graph, goals: Iterable[Iterable[ir.Value]]) -> list[_Stage]:
    """Each node goes into the first stage that needs it. Constants are cheaper to repeat than to pass on."""
    stages: list[_Stage] = []
    homes: dict[ir.Node, _Stage] = {}
    for goal in map(list, goals):
        stages.append(stage := _Stage())
        pending = list(goal)
        while pending:
            node = (value := pending.pop()).producer()
            if value.graph is not graph or node in stage.nodes:
                continue
            if node is None or node in homes:
                stage.reads.add(value)
                if node is not None:
                    homes[node].gives.add(value)
                continue
            stage.nodes.add(node)
            pending.extend(graphs.values_read(node))
        homes.update(
            {node: stage for node in stage.nodes if not all(facts_of(each).constant for each in node.outputs)}
        )
        stage.gives.update(
            value for value in goal if value.producer() in stage.nodes or value.is_initializer()
        )
    return stages


def _extract(whole: onnx.ModelProto, stage: _Stage) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(whole)
    source, graph = whole.graph, model.graph
    infos = {each.name: each for each in (*source.value_info, *source.output, *source.input)}
    made = {value.name for node in stage.nodes for value in node.outputs if value.name}
    read, given = {value.name for value in stage.reads}, {value.name for value in stage.gives}
    fed = {value.name for value in stage.reads if value.is_graph_input() or not value.is_initializer()}
    for field in "node", "initializer", "input", "output", "value_info":
        graph.ClearField(field)
    graph.node.extend(node for node in source.node if not made.isdisjoint(node.output))
    graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in read)
    for entries, names in (graph.input, fed), (graph.output, given), (graph.value_info, made - given):
        entries.extend(info for name, info in infos.items() if name in names)
    return model


def of(model: ir.Model, layout: Layout) -> list[io.Serialized]:
    """One stage that ends in each exchange, and a last one. The model must have its facts."""
    outputs = {value.name: value for value in model.graph.outputs}
    goals = [[outputs.pop(each.send)] for each in layout.exchanges]
    stages = _plan(model.graph, [*goals, outputs.values()])
    for value in {value for stage in stages for value in stage.gives}:
        declare(value)
        if value.type is None:
            raise OpfuseError(f"the dtype of '{value.name}' is unknown; declare it in the model's value_info")
    whole = io.serialize(model)
    return [dataclasses.replace(whole, skeleton=_extract(whole.skeleton, stage)) for stage in stages]
