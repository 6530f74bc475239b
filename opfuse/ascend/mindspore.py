"""The op-info that MindSpore's `op_info_register` takes for an AKG operator."""

from typing import Any

from opfuse.core.graph.facts import dtype_name
from opfuse.core.operators.operator import Operator
from opfuse.hardware.chips import Chip

_ATTRIBUTE_TYPES = {"string": "str", "list_int": "listInt", "list_float": "listFloat"}


def op_info(operator: Operator, chip: Chip) -> dict[str, Any]:
    inputs, outputs = (
        [slot for slot in slots if not slot.cpu_only] for slots in (operator.inputs, operator.outputs)
    )
    return {
        "op_name": operator.name,
        "imply_type": "AKG",
        "processor": "AiCore",
        "fusion_type": operator.fusion_type,
        "inputs": [
            {"index": index, "name": slot.name, "paramType": "optional" if slot.optional else "required"}
            for index, slot in enumerate(inputs)
        ],
        "outputs": [{"index": index, "name": slot.name} for index, slot in enumerate(outputs)],
        "attr": [
            {
                "name": each.name,
                "paramType": "required" if each.required else "optional",
                "type": _ATTRIBUTE_TYPES.get(each.kind, each.kind),
            }
            for each in operator.attributes
        ],
        "dtype_format": [
            [
                [dtype_name(dtype), "DefaultFormat" if layout == "ND" else layout]
                for dtype, layout in each.values()
            ]
            for each in chip.combinations(operator)
        ],
    }
