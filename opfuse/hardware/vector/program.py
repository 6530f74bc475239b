"""Vector calls in running order, and the place of each value in the unified buffer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opfuse.core.expressions import Expression

# What a tensor holds: one of Ascend C's types, or the packed bits that a comparison gives.
FLOAT, HALF, BFLOAT, BYTE, MASK = "float", "half", "bfloat16_t", "uint8_t", "mask"
# Where a tensor lies. These are the accessors of the kernel's `Tile`.
SCRATCH, MASKS, OUTPUT = "Scratch", "Mask", "Output"
# Not a call of Huawei's: it gives an input as floats in the tile's shape.
INPUT = "Input"

Place = tuple[str, int]


@dataclass(frozen=True, eq=False)
class Value:
    holds: str = FLOAT


@dataclass(frozen=True)
class Call:
    function: str
    result: Value
    operands: tuple[Value | float, ...]
    # The input, step or output that it is part of.
    part: str
    # The argument that follows the operands, such as RoundMode::CAST_RINT.
    mode: str = ""
    # For a library call: the tensors of temporary space that it can use.
    tmp: int | None = None
    # For an INPUT: a tensor that it may overwrite.
    spare: Value | None = None

    @property
    def reads(self) -> list[Value]:
        return [each for each in self.operands if isinstance(each, Value)]

    @property
    def may_overwrite_operand(self) -> bool:
        return self.tmp is None and self.function != "Cast"


@dataclass(frozen=True)
class Program:
    expression: Expression
    calls: Sequence[Call]
    places: dict[Value, Place]

    def count(self, pool: str) -> int:
        return len({place for place in self.places.values() if place[0] == pool})

    @property
    def tmp_count(self) -> int:
        """Broadcast needs some too."""
        return max(1, *(call.tmp or 0 for call in self.calls))

    @property
    def bits_per_element(self) -> int:
        """Of the unified buffer. Inputs and outputs are double-buffered."""
        ports = *self.expression.inputs, *self.expression.outputs
        queued = 2 * sum(8 * port.dtype.numpy().itemsize for port in ports)
        return queued + 32 * (self.count(SCRATCH) + self.tmp_count) + self.count(MASKS)


def _needed(calls: Sequence[Call], outputs: Sequence[Value]) -> list[Call]:
    needed, kept = set(outputs), []
    for call in reversed(calls):
        if call.result in needed:
            needed.update(call.reads)
            kept.append(call)
    return kept[::-1]


def allocate(expression: Expression, calls: Sequence[Call], outputs: Sequence[Value]) -> Program:
    """A tensor is used again once its value is dead, by the very call that reads it last if that may."""
    calls = [
        replace(call, spare=Value()) if call.function == INPUT else call for call in _needed(calls, outputs)
    ]
    last_reader = {value: index for index, call in enumerate(calls) for value in call.reads}
    places: dict[Value, Place] = {value: (OUTPUT, index) for index, value in enumerate(outputs)}
    free: dict[str, list[Place]] = {SCRATCH: [], MASKS: [], OUTPUT: []}
    counts = {SCRATCH: 0, MASKS: 0}

    def take(value: Value) -> None:
        pool = MASKS if value.holds == MASK else SCRATCH
        if value not in places and not free[pool]:
            free[pool].append((pool, counts[pool]))
            counts[pool] += 1
        if value not in places:
            places[value] = free[pool].pop()

    def release(values: Sequence[Value]) -> None:
        for value in reversed(values):
            free[places[value][0]].append(places[value])

    for index, call in enumerate(calls):
        dying = [value for value in dict.fromkeys(call.reads) if last_reader[value] == index]
        if call.may_overwrite_operand:
            release(dying)
        take(call.result)
        if not call.may_overwrite_operand:
            release(dying)
        if call.spare:
            take(call.spare)
            release([call.spare])
    return Program(expression, calls, places)
