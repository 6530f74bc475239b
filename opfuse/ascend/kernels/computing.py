"""The body of a kernel's Compute function: each step under its formula, with a name for each tensor."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from opfuse.ascend.kernels import formulas
from opfuse.core.graph.facts import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, UINT8
from opfuse.hardware.vector import Call, Program, Value
from opfuse.hardware.vector.program import BFLOAT, BYTE, FLOAT, HALF, INPUT, MASK, OUTPUT, Place

# A bool is a byte that holds 0 or 1.
C_TYPES = {FLOAT32: FLOAT, FLOAT16: HALF, BFLOAT16: BFLOAT, BOOL: BYTE, UINT8: BYTE, INT32: "int32_t"}
_TMP: Place = "Tmp", 0


def literal(number: float) -> str:
    if math.isnan(number):
        return '__builtin_nanf("")'
    return f"{'-' * (number < 0)}__builtin_inff()" if math.isinf(number) else f"{np.float32(number)!s}f"


class _Body:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._names: dict[Value, str] = {}
        # The places that calls have used since the last barrier.
        self._read: set[Place] = set()
        self._written: set[Place] = set()
        self.lines: list[str] = []

    def _tensor(self, value: Value) -> str:
        pool, index = self._program.places[value]
        return f"tile.{pool}{'' if value.holds in (FLOAT, MASK) else f'<{value.holds}>'}({index})"

    def input(self, call: Call) -> None:
        """`Input` has a barrier at each end."""
        inputs = self._program.expression.inputs
        [index] = [index for index, port in enumerate(inputs) if port.name == call.part]
        assert call.spare is not None
        arguments = f"{index}, {self._tensor(call.result)}, {self._tensor(call.spare)}"
        self.lines.append(
            f"const Floats {call.part} = tile.Input<{C_TYPES[inputs[index].dtype]}>({arguments});"
        )
        self._names[call.result] = call.part
        self._read, self._written = set(), set()

    def _declare(self, name: str, calls: Sequence[Call]) -> None:
        """The tensor that ends up with the result has the step's name throughout."""
        places = self._program.places
        names = {(places[calls[-1].result], calls[-1].result.holds): name}
        declared = set()
        for value in (call.result for call in calls):
            key = places[value], value.holds
            kind = "mask" if value.holds == MASK else "part"
            self._names[value] = names.setdefault(key, f"{name}_{kind}{len(names)}")
            if key not in declared:
                declared.add(key)
                c_type = "Floats" if value.holds == FLOAT else "auto"
                self.lines.append(f"const {c_type} {names[key]} = {self._tensor(value)};")

    def _call(self, call: Call) -> None:
        places = self._program.places
        read = {places[value] for value in call.reads}
        written = {places[call.result], *[_TMP] * (call.tmp is not None)}
        if read & self._written or written & (self._read | self._written):
            self.lines.append("PipeBarrier<PIPE_V>();")
            self._read, self._written = set(), set()
        self._read |= read
        self._written |= written
        arguments = [
            *(
                self._names[each] if isinstance(each, Value) else literal(each)
                for each in (call.result, *call.operands)
            ),
            *filter(None, [call.mode, "" if call.tmp is None else "tile.Tmp()"]),
        ]
        self.lines.append(f"{call.function}({', '.join(arguments)}, n);")

    def part(self, name: str, comment: str, calls: Sequence[Call]) -> None:
        self.lines += ["", f"// {comment}"]
        self._declare(name, calls)
        for call in calls:
            self._call(call)


def body(program: Program) -> str:
    expression, writer = program.expression, _Body(program)
    steps = {step.name: step for step in expression.steps}
    was_input = True
    for part, group in itertools.groupby(program.calls, lambda call: call.part):
        calls = list(group)
        if calls[0].function == INPUT:
            writer.lines += [""] * (not was_input)
            writer.input(calls[0])
        elif part in steps:
            pool, index = program.places[calls[-1].result]
            writer.part(part, f"y{index} = " * (pool == OUTPUT) + formulas.of_step(steps[part]), calls)
        else:
            index = int(part.removeprefix("output "))
            writer.part(f"y{index}", f"y{index} = {expression.outputs[index].name}", calls)
        was_input = calls[0].function == INPUT
    return "\n".join(f"    {line}" if line else "" for line in writer.lines)
