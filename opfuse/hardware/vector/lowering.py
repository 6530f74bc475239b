"""A whole expression in vector calls, from its inputs to its outputs."""

import functools

from opfuse.core.expressions import Expression, Port, Step
from opfuse.core.expressions.expression import ROUNDINGS
from opfuse.core.graph.facts import BFLOAT16, BOOL, FLOAT16, INT64
from opfuse.core.operators.operands import require
from opfuse.hardware.vector.arithmetic import Arithmetic, Truth
from opfuse.hardware.vector.functions import LOWERINGS, to_bfloat16
from opfuse.hardware.vector.program import BYTE, HALF, INPUT, Program, Value, allocate
from opfuse.hardware.vector.units import Unit


class _Lowering:
    def __init__(self, expression: Expression, unit: Unit) -> None:
        self._a = Arithmetic(unit)
        self._expression = expression
        self._steps = {step.name: step for step in expression.steps}
        self._values: dict[str, Value | Truth] = {}
        self._outputs: list[Value] = []

    def _value(self, name: str) -> Value | Truth:
        """An input is read as late as possible, so that it takes a tensor for the shortest time."""
        if name not in self._values:
            [port] = [each for each in self._expression.inputs if each.name == name]
            require(port.dtype != INT64, "opfuse knows no vector call that reads int64")
            require(port.dtype != BFLOAT16 or self._a.unit.has_bfloat16, "Ascend C has no bfloat16")
            self._a.part = name
            floats = self._a.call(INPUT)
            self._values[name] = Truth(number=floats) if port.dtype == BOOL else floats
        return self._values[name]

    def _step(self, step: Step) -> None:
        operands = [self._value(each) if isinstance(each, str) else each for each in step.operands]
        self._a.part = step.name
        self._values[step.name] = LOWERINGS[step.function](self._a, *operands)

    def _output(self, index: int, port: Port) -> Value:
        step = self._steps.get(port.name)
        is_rounded_alike = step is not None and step.function == ROUNDINGS.get(port.dtype)
        value = self._value(step.reads[0] if step and is_rounded_alike else port.name)
        a = self._a
        a.part = f"output {index}"
        if isinstance(value, Truth):
            return a.cast(a.cast(a.number(value), HALF), BYTE)
        if port.dtype in ROUNDINGS:
            return a.cast(value, HALF) if port.dtype == FLOAT16 else to_bfloat16(a, value)
        # The call that computes a float writes it straight into the output, if it has such a call to itself.
        is_input = any(call.result is value and call.function == INPUT for call in a.calls)
        return a.mul(value, 1.0) if is_input or value in self._outputs else value

    def program(self) -> Program:
        needed = self._expression.needed_for(port.name for port in self._expression.outputs)
        for step in self._expression.steps:
            if step.name in needed:
                self._step(step)
        for index, port in enumerate(self._expression.outputs):
            self._outputs.append(self._output(index, port))
        return allocate(self._expression, self._a.calls, self._outputs)


@functools.lru_cache(maxsize=256)
def _lowered(text: str, expression: Expression, unit: Unit) -> Program:
    return _Lowering(expression, unit).program()


def lower(expression: Expression, unit: Unit) -> Program:
    """Raises IllegalOperandsError if the unit lacks a call or a dtype."""
    return _lowered(str(expression), expression, unit)  # only the text tells the literals 0 and -0 apart
