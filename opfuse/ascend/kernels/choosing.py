"""Which fused nodes get a generated operator, and under which type."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.ascend.kernels import naming
from opfuse.ascend.kernels.records import Kernel, Kernels, Shapes, Variant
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
from opfuse.hardware import vector
from opfuse.hardware.chips import Chip

_EXPRESSION = "expression"


def holds_expression(operator: Operator) -> bool:
    return operator.built_in and any(each.name == _EXPRESSION for each in operator.attributes)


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


def _own_variant(fused: FusedNode, expression: Expression) -> Variant:
    operator = fused.operator
    # A prototype gives an absent input a dtype too.
    types = {name: dtypes[0] for name, dtypes in operator.types.items()} | operator.bind_types(
        fused.input_facts
    )
    slots = [slot for slot in operator.inputs if not slot.cpu_only]
    return Variant(
        expression,
        tuple(types[slot.dtype] if isinstance(slot.dtype, str) else slot.dtype for slot in slots),
        tuple(index for index in range(len(slots)) if fused.inputs[index] is None),
        {each.name: fused.attributes[each.name] for each in operator.attributes},
    )


def _can_be_told_apart(calls: Sequence[tuple[FusedNode, Expression]]) -> bool:
    """A body may look at ranks, which the tiling function does not choose by."""
    pairs = {(_own_variant(fused, expression).selector, str(expression)) for fused, expression in calls}
    return len(pairs) == len(dict(pairs))


def _has_every_output(fused: FusedNode) -> bool:
    names = dict(enumerate(value.name for value in fused.node.outputs))
    return all(
        not slot.cpu_only and (names.get(index) or not slot.optional)
        for index, slot in enumerate(fused.operator.outputs)
    )


def _reason_to_rename(operator: Operator, stems: set[str]) -> str | None:
    if reason := naming.objection_to_type(operator.name):
        return reason
    if naming.stem(operator.name) in stems:
        return "another operator's files have the same names"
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
            self._by_type[name] = Kernel(record, is_renamed)
        kernel = self.kernels.by_node[fused.node] = self._by_type[name]
        if kernel.is_renamed:
            new = Variant(expression, tuple(port.dtype for port in expression.inputs))
        else:
            new = _own_variant(fused, expression)
        variant = next((each for each in kernel.variants if each.selector == new.selector), new)
        if variant is new:
            kernel.variants.append(new)
        if (shapes := _shapes(fused)) not in variant.calls:
            variant.calls.append(shapes)

    def add_plugin(self, calls: Sequence[tuple[FusedNode, int]]) -> None:
        operator, notes = calls[0][0].operator, self.kernels.notes
        reason = _reason_to_rename(operator, {each.stem for each in self._by_type.values()})
        found: list[tuple[FusedNode, Expression]] = []
        for fused, opset in calls:
            try:
                require(reason or _has_every_output(fused), "a call leaves out an output")
                found.append((fused, _read_plugin(fused, self._chip, opset)))
            except IllegalOperandsError as error:
                notes.append(f"No kernel is generated for {operator.name}: {error}.")
        if not reason and not _can_be_told_apart(found):
            notes.append(f"No kernel is generated for {operator.name}: its body differs between ranks.")
            return
        types = [naming.generated_type(each, operator.name) if reason else operator.name for _, each in found]
        for (fused, expression), name in zip(found, types, strict=True):
            self.add(fused, expression, name)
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
