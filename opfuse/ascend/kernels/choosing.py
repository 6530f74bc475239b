"""Which fused nodes get a generated operator, and under which type."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opfuse.ascend.kernels import naming
from opfuse.core.expressions import Expression, parse, reading
from opfuse.core.graph import dims
from opfuse.core.graph.facts import Array, facts_of
from opfuse.core.operators.operator import (
    FusedNode,
    IllegalOperandsError,
    Operand,
    Operator,
    fused_nodes,
    require,
)
from opfuse.core.rules import bodies
from opfuse.hardware import vector
from opfuse.hardware.chips import Chip

FOLDER = "kernels"
_EXPRESSION = "expression"

# One shape for each input. Equal strings are equal dynamic sizes.
Shapes = list[list[int | str]]


@dataclass
class Kernel:
    # The record that the folder's files describe. It is a plugin's own where that keeps its name.
    operator: Operator
    expression: Expression
    is_renamed: bool
    calls: list[Shapes] = field(default_factory=list)

    @property
    def type(self) -> str:
        return self.operator.name

    @property
    def stem(self) -> str:
        return naming.stem(self.type)

    @property
    def source(self) -> str:
        return f"{FOLDER}/op_kernel/{self.stem}.cpp"

    def call_for(self, fused: FusedNode) -> FusedNode:
        """The node, as a call of this operator."""
        return FusedNode(fused.node, self.operator, [each for each in fused.inputs if each is not None], {})

    def rename(self, node: onnx.NodeProto) -> None:
        node.op_type = self.type
        node.ClearField("attribute")
        node.input[:] = [name for name in node.input if name]


@dataclass
class Kernels:
    by_node: dict[ir.Node, Kernel] = field(default_factory=dict)
    # The plugins' operators that have other types on the chip.
    renamed: list[Operator] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def distinct(self) -> list[Kernel]:
        return list({kernel.type: kernel for kernel in self.by_node.values()}.values())


def holds_expression(operator: Operator) -> bool:
    return operator.built_in and any(each.name == _EXPRESSION for each in operator.attributes)


def expand_expressions(model: ir.Model) -> None:
    """A group that was made for a CPU may hide a site of one of the chip's own operators."""
    if any(holds_expression(fused.operator) for fused in fused_nodes(model.graph)):
        bodies.expand(
            model, lambda b, fused: bodies.body(b, fused) if holds_expression(fused.operator) else None
        )


def _is_users_to_build(operator: Operator) -> bool:
    return not (
        operator.built_in or operator.is_huaweis or operator.has_graph_prototype or operator.chip_nodes
    )


def _read_plugin(fused: FusedNode, chip: Chip, opset: int) -> Expression:
    """Raises IllegalOperandsError with the reason why there is no kernel."""
    operator = fused.operator
    require(operator.body, "it has no body")
    require(operator.tiling is None, "its record has the tiling of a kernel of your own")
    require("ND" in operator.formats, "its record does not take the format ND")
    expression = reading.read_body(operator, fused.input_facts, fused.attributes, opset)
    if expression is None:
        raise IllegalOperandsError("its body is not elementwise")
    try:
        vector.require_kernel(chip.family, expression, [each for each in fused.input_facts if each])
    except IllegalOperandsError as error:
        raise IllegalOperandsError(f"on {chip.name}, {error}") from None
    return naming.readable(expression)


def _record(name: str, expression: Expression, chip: Chip) -> Operator:
    def infer(*inputs: Any) -> list[dims.Shape]:
        return [dims.broadcast(*(inputs[index].shape for index in each)) for each in expression.sources]

    def example(_: np.random.Generator, *arrays: Array) -> tuple[Sequence[Array], dict[str, Any]]:
        """Positive inputs, if others take a Log or a Sqrt out of its domain."""
        if all(np.isfinite(each).all() for each in expression.evaluate(arrays)):
            return arrays, {}
        return [np.asarray(np.abs(each) + 0.5 * (each.dtype.kind in "fV"), each.dtype) for each in arrays], {}

    return Operator(
        name,
        "generated from an expression",
        tuple(Operand(f"x{index}", port.dtype) for index, port in enumerate(expression.inputs)),
        tuple(Operand(f"y{index}", port.dtype) for index, port in enumerate(expression.outputs)),
        types={},
        chips={chip.family: {}},
        infer=infer,
        compute=lambda *arrays: expression.evaluate(arrays),
        example=example,
        fusion_type="ELEMWISE",
    )


def _shapes(call: FusedNode) -> Shapes:
    labels: dict[dims.Dim, str] = {}
    return [
        [size if isinstance(size, int) else labels.setdefault(size, f"n{len(labels)}") for size in shape]
        for shape in (facts_of(value).shape or () for value in call.inputs if value is not None)
    ]


def _reason_to_rename(operator: Operator, found: Sequence[Expression | None], stems: set[str]) -> str | None:
    if reason := naming.objection_to_type(operator.name):
        return reason
    if naming.stem(operator.name) in stems:
        return "another operator's files have the same names"
    if operator.attributes or any(slot.optional or slot.cpu_only for slot in operator.operands):
        return "a generated kernel has no attributes and no optional operands"
    if len({str(each) for each in found}) > 1:
        return "its calls need different kernels"
    return None


class _Choice:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._by_type: dict[str, Kernel] = {}
        self.kernels = Kernels()

    def add(self, fused: FusedNode, expression: Expression, name: str) -> None:
        if name not in self._by_type:
            is_renamed = name != fused.operator.name
            record = _record(name, expression, self._chip) if is_renamed else fused.operator
            self._by_type[name] = Kernel(record, expression, is_renamed)
        kernel = self.kernels.by_node[fused.node] = self._by_type[name]
        if (shapes := _shapes(fused)) not in kernel.calls:
            kernel.calls.append(shapes)

    def add_plugin(self, calls: Sequence[tuple[FusedNode, int]]) -> None:
        operator, notes = calls[0][0].operator, self.kernels.notes
        found: list[Expression | None] = []
        for fused, opset in calls:
            try:
                found.append(_read_plugin(fused, self._chip, opset))
            except IllegalOperandsError as error:
                found.append(None)
                notes.append(f"No kernel is generated for {operator.name}: {error}.")
        reason = _reason_to_rename(operator, found, {each.stem for each in self._by_type.values()})
        types = []
        for (fused, _), expression in zip(calls, found, strict=True):
            if expression is not None:
                types.append(naming.generated_type(expression, operator.name) if reason else operator.name)
                self.add(fused, expression, types[-1])
        if types and reason:
            self.kernels.renamed.append(operator)
            notes.append(f"{operator.name} is {' or '.join(dict.fromkeys(types))} on the chip: {reason}.")


def choose(models: Iterable[ir.Model], chip: Chip) -> Kernels:
    """The models must have been rewritten for the chip, so that it can compute each expression in them."""
    choice = _Choice(chip)
    plugins: dict[str, list[tuple[FusedNode, int]]] = {}
    for model in models:
        for fused in fused_nodes(model.graph):
            if holds_expression(fused.operator):
                expression = naming.readable(parse(fused.attributes[_EXPRESSION]))
                choice.add(fused, expression, naming.generated_type(expression))
            elif _is_users_to_build(fused.operator):
                plugins.setdefault(fused.operator.name, []).append((fused, model.opset_imports.get("", 1)))
    for calls in plugins.values():
        choice.add_plugin(calls)
    return dataclasses.replace(choice.kernels, notes=list(dict.fromkeys(choice.kernels.notes)))
