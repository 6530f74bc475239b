"""The sizes that a model's float32 values reach."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opfuse.core import io
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import stored_tensor
from opfuse.core.io.blobs import blob_of
from opfuse.precision import kinds
from opfuse.runtime.handover import FOLDER_SETTING
from opfuse.runtime.runner import quiet_options, translated
from opfuse.runtime.session import InferenceSession

# The input that each operator magnifies near 0.
_DIVISORS = {"Div": 1, "Reciprocal": 0, "Log": 0}

Feeds = Sequence[Mapping[str, Any]]


@dataclasses.dataclass
class Ranges:
    # Each value's largest absolute element.
    largest: dict[ir.Value, float] = dataclasses.field(default_factory=dict)
    # Each divisor's smallest one.
    smallest: dict[ir.Value, float] = dataclasses.field(default_factory=dict)


def _largest_stored(tensor: ir.TensorProtocol) -> float:
    chunks = (np.abs(np.frombuffer(chunk, "<f4")) for chunk in blob_of(tensor).chunks())
    return max((float(np.fmax.reduce(chunk, initial=0)) for chunk in chunks), default=0.0)


def _is_divisor(value: ir.Value) -> bool:
    return any(node.domain == "" and _DIVISORS.get(node.op_type) == index for node, index in value.uses())


def _runs(model: io.Serialized, names: list[str], feeds: Feeds) -> list[list[Any]]:
    options = quiet_options(0)
    # In the stored order, each value is reduced and freed before the next is computed.
    options.execution_order = type(options.execution_order).PRIORITY_BASED
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
    with translated("measure the model's ranges"), model.in_place() as (loadable, folder):
        if folder:
            options.add_session_config_entry(FOLDER_SETTING, folder)
        session = InferenceSession(loadable, options)
        return [session.run(names, dict(feed)) for feed in feeds]


def measure(model: ir.Model, feeds: Feeds) -> Ranges:
    """The ranges in the main graph. Reductions inside the graph take them, so no tensor leaves a run."""
    ranges, names, serialized = Ranges(), Names(model), io.serialize(model)
    graph = serialized.skeleton.graph
    nodes: list[onnx.NodeProto] = []
    probes: dict[str, tuple[ir.Value, str]] = {}

    def probe(value: ir.Value, source: str, op_type: str, meaning: str) -> None:
        name = names.fresh("range")
        nodes.append(onnx.helper.make_node(op_type, [source], [name], keepdims=0))
        graph.output.append(onnx.helper.make_tensor_value_info(name, FLOAT32, []))
        probes[name] = value, meaning

    def watch(value: ir.Value) -> None:
        if (tensor := stored_tensor(value)) is not None:
            ranges.largest[value] = _largest_stored(tensor)
        else:
            probe(value, f"{value.name}", "ReduceMax", "highest")
            probe(value, f"{value.name}", "ReduceMin", "lowest")
        if _is_divisor(value):
            sizes = names.fresh("sizes")
            nodes.append(onnx.helper.make_node("Abs", [f"{value.name}"], [sizes]))
            probe(value, sizes, "ReduceMin", "smallest")

    for value in graphs.defined_values(model.graph):
        if value.producer() is None and dtype_of(value) == FLOAT32:
            watch(value)
    made = {value.name: value for node in model.graph for value in kinds.float_outputs(node)}
    for stored in graph.node:
        nodes.append(stored)
        for name in stored.output:
            if name in made:
                watch(made[name])
    watched = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(watched.node)

    for results in _runs(serialized, list(probes), feeds) if probes else ():
        for (value, meaning), result in zip(probes.values(), map(float, results), strict=True):
            if meaning == "smallest":
                ranges.smallest[value] = min(ranges.smallest.get(value, np.inf), result)
            else:
                size = result if meaning == "highest" else -result
                ranges.largest[value] = max(ranges.largest.get(value, 0.0), size)
    return ranges
