"""The operator definition that `msopgen gen` turns into a project."""

import itertools
from typing import Any

from opfuse.ascend.chips import Chip
from opfuse.ascend.singleop import type_name
from opfuse.core.operator import Operand, Operator


def definition(operator: Operator, chip: Chip) -> list[dict[str, Any]]:
    """Position i of every `type` list is one combination that the chip supports."""
    allowed = chip.dtypes(operator)
    combinations = [
        dict(zip(allowed, choice, strict=True)) for choice in itertools.product(*allowed.values())
    ]

    def tensor(slot: Operand) -> dict[str, Any]:
        dtypes = [types[slot.dtype] if isinstance(slot.dtype, str) else slot.dtype for types in combinations]
        return {
            "name": slot.name,
            "param_type": "optional" if slot.optional else "required",
            "format": ["ND"] * len(dtypes),
            "type": [type_name(dtype) for dtype in dtypes],
        }

    attributes = [
        {
            "name": each.name,
            "param_type": "required" if each.required else "optional",
            "type": type(each.default).__name__,
            **({} if each.required else {"default_value": each.default}),
        }
        for each in operator.attributes
    ]
    return [
        {
            "op": operator.name,
            "input_desc": [tensor(slot) for slot in operator.inputs if not slot.cpu_only],
            "output_desc": [tensor(slot) for slot in operator.outputs],
            "attr": attributes,
        }
    ]
