"""The operator definition that `msopgen gen` turns into a project."""

from typing import Any

from opfuse.ascend.singleop import type_name
from opfuse.core.operators.operator import Operand, Operator
from opfuse.hardware.chips import Chip


def _warning(operator: Operator) -> dict[str, str]:
    """JSON has no comments, and msopgen passes over a key that it does not know."""
    if not operator.is_huaweis:
        return {}
    return {
        "warning": f"For reference only. Do not install a project generated from this file. {operator.name} is "
        "built into CANN, and the empty kernel of such a project would replace it for every model."
    }


def definition(operator: Operator, chip: Chip) -> list[dict[str, Any]]:
    """Position i of every `type` and `format` list is one combination that the chip supports."""
    combinations = chip.combinations(operator)

    def tensor(slot: Operand) -> dict[str, Any]:
        return {
            "name": slot.name,
            "param_type": "optional" if slot.optional else "required",
            "format": [each[slot][1] for each in combinations],
            "type": [type_name(each[slot][0]) for each in combinations],
        }

    attributes = [
        {
            "name": each.name,
            "param_type": "required" if each.required else "optional",
            "type": each.kind,
            **({} if each.required else {"default_value": each.default}),
        }
        for each in operator.attributes
    ]
    return [
        {
            **_warning(operator),
            "op": operator.name,
            "input_desc": [tensor(slot) for slot in operator.inputs if not slot.cpu_only],
            "output_desc": [tensor(slot) for slot in operator.outputs if not slot.cpu_only],
            "attr": attributes,
        }
    ]
