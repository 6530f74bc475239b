"""Which constant nodes become stored tensors: those that do not make the model noticeably larger."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from opfuse.ascend.folding import evaluating
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import MAX_TRACKED_ELEMENTS, facts_of
from opfuse.core.inference import stored_tensor
from opfuse.core.inference.call import GIVE_UP

# A model may grow by the larger of these two.
_GROWTH_BYTES = 64 << 10
_GROWTH_SHARE = 0.01
# Computed tensors wait in memory until the model is saved. A node that reads more than this stays, too.
_MAX_BYTES_READ = 8 << 20
_MAX_BYTES_HELD = 64 << 20
# ATC has to see these, so that the weights stay quantised.
_QUANTISATION = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


def _bytes(value: ir.Value, size: int | None) -> float:
    dtype = facts_of(value).dtype
    return math.inf if size is None or dtype is None or dtype.is_string() else size * dtype.itemsize


def _static_bytes(value: ir.Value) -> float:
    return _bytes(value, dims.static_size(facts_of(value).shape))


def _known_contents(node: ir.Node) -> list[ir.TensorProtocol] | None:
    """What a Constant holds, or what inference has worked out, as it does for shape arithmetic."""
    tensors: list[ir.TensorProtocol] = []
    for value in node.outputs:
        facts = facts_of(value)
        if node.op_type == "Constant" and (tensor := stored_tensor(value)) is not None:
            tensors.append(tensor)
        elif facts.elements is not None and facts.elements.dtype != object:
            tensors.append(ir.Tensor(facts.elements.copy(), facts.dtype))
        else:
            return None
    return tensors


class Constants:
    def __init__(self, model: ir.Model) -> None:
        self._opset = model.opset_imports.get("", 1)
        values = [
            value for graph in graphs.graphs_within(model.graph) for value in graphs.defined_values(graph)
        ]
        stored = {value: tensor for value in values if (tensor := stored_tensor(value)) is not None}
        sizes = [tensor.nbytes for tensor in stored.values() if not tensor.dtype.is_string()]
        self._allowance = self._spare = max(_GROWTH_BYTES, _GROWTH_SHARE * sum(sizes))
        self._held = 0.0
        # Results too large to store, from which a smaller one may still follow.
        self._passing: dict[ir.Value, ir.TensorProtocol] = {}
        self._passing_bytes = 0.0
        # Tensors are kept by identity, since a Constant's moves into an initializer.
        self._weights = {id(each): each for each in stored.values() if each.size > MAX_TRACKED_ELEMENTS}
        self._divided: dict[ir.Value, bool] = {}

    def new_sweep(self) -> None:
        self._divided.clear()

    def results(self, node: ir.Node) -> list[ir.TensorProtocol] | None:
        """The tensors to store in place of the node, if it should go."""
        if node.domain or list(graphs.subgraphs(node)) or node.op_type in _QUANTISATION:
            return None
        if node.op_type == "Constant" and node.outputs[0].is_graph_output():
            return None
        if (known := _known_contents(node)) is not None:
            return known
        if not node.inputs or not all(facts_of(value).constant for value in node.inputs if value is not None):
            return None
        inputs = [
            None if value is None else self._passing.get(value, stored_tensor(value)) for value in node.inputs
        ]
        if inputs.count(None) > node.inputs.count(None):
            return None
        sizes = [evaluating.result_size(value, inputs) for value in node.outputs]
        written = sum(map(_bytes, node.outputs, sizes))
        is_tiny = all(size is not None and size <= MAX_TRACKED_ELEMENTS for size in sizes)
        growth = 0 if is_tiny else self._growth(node, written)
        if growth > self._spare:
            self._keep_in_passing(node, inputs, written)
            return None
        if (results := self._work_out(node, inputs, written)) is not None:
            self._spare = min(self._spare - growth, self._allowance)
        return results

    def _keep_in_passing(
        self, node: ir.Node, inputs: Sequence[ir.TensorProtocol | None], written: float
    ) -> None:
        if node.outputs[0] in self._passing or any(id(tensor) in self._weights for tensor in inputs):
            return
        if written > _MAX_BYTES_READ or self._passing_bytes + written > _MAX_BYTES_HELD:
            return
        if results := evaluating.computed(node, inputs, self._opset):
            self._passing.update(zip(node.outputs, results, strict=True))
            self._passing_bytes += written

    def _work_out(
        self, node: ir.Node, inputs: Sequence[ir.TensorProtocol | None], written: float
    ) -> list[ir.TensorProtocol] | None:
        with contextlib.suppress(*GIVE_UP):
            if (results := evaluating.rearranged(node, inputs)) is not None:
                return results
        read = sum(_static_bytes(value) for value in node.inputs if value is not None)
        if read > _MAX_BYTES_READ or self._held + written > _MAX_BYTES_HELD:
            return None
        if (results := evaluating.computed(node, inputs, self._opset)) is not None:
            self._held += written
        return results

    def _growth(self, node: ir.Node, written: float) -> float:
        """How many more bytes the model stores without the node. Infinite if it would store a weight twice."""
        freed = 0.0
        for value, uses in Counter(value for value in node.inputs if value is not None).items():
            size = 0 if value in self._passing else _static_bytes(value)
            if self._divided.get(value):
                return 0
            if graphs.use_count(value) == uses and not value.is_graph_output():
                freed += size
            elif id(stored_tensor(value)) in self._weights:
                if self._is_divided(value):
                    return 0
                if written >= size:
                    return math.inf
        return written - freed if math.isfinite(written) else math.inf

    def _is_divided(self, weight: ir.Value) -> bool:
        """Whether the weight's readers only take parts of it, which together are no larger than it is."""
        if weight not in self._divided:
            parts = [value for node in set(graphs.readers(weight)) for value in node.outputs]
            self._divided[weight] = (
                not weight.is_graph_output()
                and all(
                    graphs.producer(part, "Slice", "Gather") and facts_of(part).constant for part in parts
                )
                and sum(map(_static_bytes, parts)) <= _static_bytes(weight)
            )
        return self._divided[weight]
