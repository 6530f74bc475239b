"""The chips that ATC's `--soc_version` can name, and what each runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.graph.facts import FLOAT16, FLOAT32, Facts, dtype_name
from opfuse.core.operators.operator import FusedNode, IllegalOperandsError, Operand, Operator
from opfuse.core.rules import Declined
from opfuse.errors import OpfuseError, did_you_mean
from opfuse.hardware import cpu_inputs
from opfuse.hardware.forms import ChipForm


@dataclass(frozen=True)
class Chip:
    name: str
    family: Family
    cube_cores: int
    vector_cores: int
    # The size of each core's unified buffer.
    ub_bytes: int

    @property
    def usable_ub_bytes(self) -> int:
        """What tiling code sees: on A2 and A3 the platform holds back 256 bytes."""
        return self.ub_bytes - 256 * (self.family in (Family.A2, Family.A3))

    @property
    def advice(self) -> str:
        if self.family is not Family.FIRST_GENERATION:
            return ""
        return (
            f"{self.name} is a first-generation chip; for an Atlas A2, name the variant, such as Ascend910B1"
        )

    def dtypes(self, operator: Operator) -> Mapping[str, tuple[ir.DataType, ...]]:
        """The dtypes that each of the operator's type variables may take here."""
        return {**operator.types, **operator.chips[self.family]}

    def combinations(self, operator: Operator) -> list[dict[Operand, tuple[ir.DataType, str]]]:
        """Each way to give the operands a dtype and a format here."""
        slots = operator.operands
        layouts = [[each] * len(slots) if isinstance(each, str) else each for each in operator.formats]
        return [
            {slot: (dtypes[index], layout[index]) for index, slot in enumerate(slots) if not slot.cpu_only}
            for layout in layouts
            for dtypes in operator.combinations(self.dtypes(operator))
            if not operator.dtype_clash(self.family, dtypes[: len(operator.inputs)])
        ]

    def lacks(self, operator: Operator) -> str | None:
        if self.family in operator.chips:
            return None
        if operator.built_in and operator.chips and not (operator.is_huaweis or operator.chip_nodes):
            return f"opfuse generates no {operator.name} kernels for {self.name} ({self.family})"
        return f"{self.name} ({self.family}) has no {operator.name} operator"

    def refusal(
        self, operator: Operator, inputs: Sequence[Facts | None], attributes: Mapping[str, Any]
    ) -> Declined | None:
        """Why the chip cannot run this call, if it cannot."""
        if reason := self.lacks(operator):
            return Declined(reason, self.advice)
        for variable, dtype in operator.bind_types(inputs).items():
            if dtype not in (allowed := self.dtypes(operator)[variable]):
                hint = f"export the model in {' or '.join(map(dtype_name, allowed))}"
                if dtype == FLOAT32 and FLOAT16 in allowed:
                    hint += ", or pass --precision fp16 to `opfuse atc`"
                return Declined(f"{self.name} has no {operator.name} for {dtype_name(dtype)}", hint)
        if cpu_inputs.can_go(operator, inputs):
            inputs = cpu_inputs.facts_without(operator, inputs, attributes)
        for slot, value in zip(operator.inputs, inputs, strict=True):
            if slot.cpu_only and value is not None:
                return Declined(f"{operator.name} takes no {slot.name} on {self.name}")
        try:
            operator.check_limits(self.family, inputs, attributes)
            if operator.chip_nodes is None:
                return None
            call = ChipForm(operator, self.family, inputs, attributes).call
        except IllegalOperandsError as error:
            return Declined(f"on {self.name}, {error}", error.hint)
        return self.refusal(call.operator, call.input_facts, call.attributes)

    def objection(self, fused: FusedNode) -> str | None:
        return self.objection_to_call(fused.operator, fused.input_facts, fused.attributes)

    def objection_to_call(
        self, operator: Operator, inputs: Sequence[Facts | None], attributes: Mapping[str, Any]
    ) -> str | None:
        refusal = self.refusal(operator, inputs, attributes)
        return None if refusal is None else refusal.reason


_TABLE = (
    (Family.A2, 24, 48, 196608, "910B1 910B2 910B2C"),
    (Family.A2, 20, 40, 196608, "910B3 910B4 910B4-1"),
    (Family.A3, 24, 48, 196608, "910_9381 910_9382 910_9391 910_9392"),
    (Family.A3, 20, 40, 196608, "910_9362 910_9363 910_9372"),
    (Family.INFERENCE, 10, 8, 262144, "310P1"),
    (Family.INFERENCE, 8, 7, 262144, "310P3 310P5 310P7"),
    (Family.ASCEND_950, 28, 56, 253952, "950PR_9579"),
    (Family.ASCEND_950, 32, 64, 253952, "950PR_9589"),
    (Family.ASCEND_950, 36, 72, 253952, "950PR_9599"),
    (Family.EDGE, 1, 1, 253952, "310B1 310B2 310B3 310B4"),
    (Family.FIRST_GENERATION, 32, 0, 262144, "910A 910ProA 910PremiumA"),
    (Family.FIRST_GENERATION, 30, 0, 262144, "910B 910ProB"),
)

CHIPS = {
    f"Ascend{model}": Chip(f"Ascend{model}", family, cube, vector, ub)
    for family, cube, vector, ub, models in _TABLE
    for model in models.split()
}


def find_chip(name: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if chip.name.lower() == name.strip().lower()), None)


def nearest_chips(name: str) -> str:
    """A suggestion for an unknown name, which may lack its prefix."""
    return did_you_mean("Ascend" + name.strip().lower().removeprefix("ascend").strip(" -_"), CHIPS, 3)


def require_chip(name: str) -> Chip:
    if chip := find_chip(name):
        return chip
    raise OpfuseError(f"there is no chip '{name}'{nearest_chips(name)}; `opfuse info` lists them")
