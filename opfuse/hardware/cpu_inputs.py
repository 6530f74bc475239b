"""Calls with a `cpu_only` input, rewritten with the record's `chip_inputs` so that a chip can run them."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import Facts, facts_of, set_facts
from opfuse.core.operators.operator import DOMAIN, FusedNode, Operator
from opfuse.hardware.forms import OPSET


def can_go(operator: Operator, inputs: Sequence[object]) -> bool:
    """Whether the call has such an input, and the record a way to do without it."""
    given = (slot for slot, each in zip(operator.inputs, inputs, strict=True) if each is not None)
    return operator.chip_inputs is not None and any(slot.cpu_only for slot in given)


def facts_without(
    operator: Operator, inputs: Sequence[Facts | None], attributes: Mapping[str, Any]
) -> list[Facts | None]:
    values = [None if facts is None else ir.Value() for facts in inputs]
    for value, facts in zip(values, inputs, strict=True):
        if value is not None and facts is not None:
            set_facts(value, facts)
    results = operator.padded(operator.call("chip_inputs", Builder(OPSET), *values, **attributes))
    return [None if value is None else facts_of(value) for value in results]


def call_without(b: Builder, fused: FusedNode) -> Sequence[ir.Value]:
    inputs = fused.operator.call("chip_inputs", b, *fused.inputs, **fused.attributes)
    node = fused.node
    return b.node(DOMAIN, node.op_type, inputs, dict(node.attributes), len(node.outputs)).outputs
