"""Reads an `NPU*` node as ATC's parser does, and collects the standard nodes that take its place."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opfuse.core.io import protos
from opfuse.errors import OpfuseError

FLOAT, FLOAT16, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT64
_KINDS = {int: onnx.AttributeProto.INT, float: onnx.AttributeProto.FLOAT, str: onnx.AttributeProto.STRING}
_Kind = TypeVar("_Kind", int, float, str)

# A value's name, or a constant: float32 or int64.
Term = str | float | int | list[int]


class Reading:
    def __init__(self, node: onnx.NodeProto, dtypes: Sequence[int], opset: int, names: Iterator[str]) -> None:
        self.node, self.dtypes, self.opset = node, dtypes, opset
        self._names = names
        self._nodes: list[onnx.NodeProto] = []
        self._checks: list[str] = []

    def require(self, condition: bool, reason: str) -> None:
        if not condition:
            raise OpfuseError(f"ATC would refuse {self.node.op_type} '{self.node.name}': {reason}")

    def attribute(self, name: str, kind: type[_Kind], default: _Kind | None = None) -> _Kind:
        """One of another type is ignored, and an integer is cut to 32 bits."""
        for each in self.node.attribute:
            if (each.name, each.type) == (name, _KINDS[kind]):
                value: Any = helper.get_attribute_value(each)
                if kind is int:
                    value = (value + 2**31) % 2**32 - 2**31
                return kind(value.decode() if kind is str else value)
        self.require(default is not None, f"it needs the {kind.__name__} attribute {name}")
        assert default is not None
        return default

    def _named(self, term: Term) -> str:
        if isinstance(term, str):
            return term
        array = np.array(term, np.float32 if isinstance(term, float) else np.int64)
        return self.op("Constant", value=numpy_helper.from_array(array))

    def op(self, op_type: str, *inputs: Term, **attributes: Any) -> str:
        names, output = [self._named(each) for each in inputs], next(self._names)
        self._nodes.append(helper.make_node(op_type, names, [output], output, **attributes))
        return output

    def wide(self, index: int) -> str:
        """That input, in float32."""
        return self.op("Cast", self.node.input[index], to=FLOAT)

    def size(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), axis)

    def rank(self, x: str) -> str:
        return self.op("Size", self.op("Shape", x))

    def reduce_last(self, op_type: str, x: str) -> str:
        return self.op(op_type, x, [-1]) if self.opset >= 18 else self.op(op_type, x, axes=[-1])

    def expect_all(self, conditions: str, reason: str) -> None:
        """Unless they all hold, the run fails at an index that is out of range."""
        faults = self.op("ReduceSum", self.op("Cast", self.op("Not", conditions), to=FLOAT), keepdims=0)
        self._checks.append(self.op("Gather", [0], self.op("Cast", faults, to=INT64)))
        self._nodes[-1].name += f": the chip would refuse {self.node.op_type} '{self.node.name}': {reason}"

    def expect_equal(self, first: Term, second: Term, reason: str) -> None:
        self.expect_all(self.op("Equal", self.op("Size", first), self.op("Size", second)), reason)
        self.expect_all(self.op("Equal", first, second), reason)

    def narrow(self, result: str) -> str:
        """In the first input's dtype. It depends on the checks so far, each a 0, so that none is dropped."""
        zero = self.op("Sum", 0.0, *(self.op("Cast", check, to=FLOAT) for check in self._checks))
        return self.op("Cast", self.op("Add", result, zero), to=self.dtypes[0])

    def nodes(self, results: Sequence[str]) -> list[onnx.NodeProto]:
        pairs = zip(results, self.node.output, strict=True)
        return [*self._nodes, *(helper.make_node("Identity", [new], [old]) for new, old in pairs)]


def _is_npu(node: onnx.NodeProto) -> bool:
    return node.domain == "" and node.op_type.startswith("NPU")


def _dtypes(model: onnx.ModelProto) -> dict[str, int]:
    found: dict[str, int] = {}
    for graph in protos.graphs(onnx.shape_inference.infer_shapes(model)):
        for value in (*graph.input, *graph.value_info, *graph.output):
            found[value.name] = value.type.tensor_type.elem_type
        found.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
    return found


def replace_nodes(model: onnx.ModelProto, meaning: Callable[[Reading], Sequence[str]]) -> None:
    """ONNX's inference stops at an `NPU*` node whose outputs are not declared, so this may take several rounds."""
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    taken = {name for node in protos.nodes(model) for name in (node.name, *node.input, *node.output)}
    names = (name for index in itertools.count() if (name := f"npu_meaning_{index}") not in taken)
    while waiting := [node for node in protos.nodes(model) if _is_npu(node)]:
        dtypes, is_stuck = _dtypes(model), True
        # Inner graphs first, since rewriting a graph copies those in it.
        for graph in reversed(protos.graphs(model)):
            nodes = []
            for node in graph.node:
                if not _is_npu(node) or not all(dtypes.get(name) for name in node.input if name):
                    nodes.append(node)
                    continue
                reading = Reading(node, [dtypes.get(name, 0) for name in node.input], opset, names)
                nodes += reading.nodes(meaning(reading))
                is_stuck = False
            graph.ClearField("node")
            graph.node.extend(nodes)
        if is_stuck:
            raise OpfuseError(f"{waiting[0].op_type} '{waiting[0].name}' has an input of unknown dtype")
