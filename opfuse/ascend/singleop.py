"""The JSON that `atc --singleop` compiles: one entry for each distinct signature."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opfuse.ascend.tensors import NodeSpec, TensorSpec
from opfuse.core.graph.facts import FLOAT32
from opfuse.core.operators.operator import FusedNode, Operand, Operator

Entry = dict[str, Any]

ABSENT_INPUT = {"format": "RESERVED", "type": "UNDEFINED", "shape": []}


def type_name(dtype: ir.DataType) -> str:
    """ATC rejects the short spellings fp16, bf16 and fp32."""
    return dtype.name.lower()


def _tensor(slot: Operand, spec: TensorSpec) -> dict[str, Any]:
    ranges = {"shape_range": [list(pair) for pair in spec.ranges]} if spec.ranges else {}
    return {
        "name": slot.name,
        "format": "ND",
        "type": type_name(spec.dtype),
        "shape": list(spec.shape),
        **ranges,
    }


def _unused_output(slot: Operand, fused: FusedNode) -> TensorSpec:
    """An output cannot be left out, so it becomes an empty tensor."""
    types = fused.operator.bind_types(fused.input_facts)
    return TensorSpec(types.get(slot.dtype, FLOAT32) if isinstance(slot.dtype, str) else slot.dtype, (0,))


def attribute_entries(attributes: Mapping[str, Any], operator: Operator) -> list[dict[str, Any]]:
    kinds = {each.name: each.kind for each in operator.attributes}
    return [{"name": name, "type": kinds[name], "value": value} for name, value in attributes.items()]


def entry_for(spec: NodeSpec, name: str) -> Entry:
    operator = spec.fused.operator
    return {
        "op": operator.name,
        "name": name,
        "input_desc": [
            dict(ABSENT_INPUT) if tensor is None else _tensor(slot, tensor)
            for slot, tensor in zip(operator.inputs, spec.inputs, strict=True)
            if not slot.cpu_only
        ],
        "output_desc": [
            _tensor(slot, tensor or _unused_output(slot, spec.fused))
            for slot, tensor in zip(operator.outputs, spec.outputs, strict=True)
            if not slot.cpu_only
        ],
        "attr": attribute_entries(spec.fused.attributes, operator),
    }


def signature(spec: NodeSpec) -> Hashable:
    return spec.fused.operator.name, spec.inputs, spec.outputs, tuple(spec.fused.attributes.values())


def entries(specs: Sequence[NodeSpec]) -> dict[Hashable, Entry]:
    """Entries by signature. An entry's name becomes a file name, so it takes nothing from the model."""
    found: dict[Hashable, Entry] = {}
    for spec in specs:
        if signature(spec) not in found:
            found[signature(spec)] = entry_for(spec, f"{len(found)}_{spec.fused.operator.name}")
    return found
