"""An expression and its text: `input x float16; t0 = Sin x; t1 = Mul t0 0.5; output t1 float16`.

Every step computes in float32 and rounds once. custom_ops/elementwise/program.h reads the same text.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from opfuse.core.expressions.functions import FUNCTIONS, NUMBER, SETTING, TRUTH
from opfuse.core.graph.facts import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT_TYPES,
    INT32,
    INT64,
    UINT8,
    Array,
    dtype_name,
)
from opfuse.core.operators.operands import IllegalOperandsError, require

MAX_INPUTS, MAX_STEPS, MAX_OUTPUTS = 32, 256, 16
# Integers become float32 as they are read.
INPUT_TYPES = (*FLOAT_TYPES, BOOL, UINT8, INT32, INT64)
OUTPUT_TYPES = (*FLOAT_TYPES, BOOL)
# The function that rounds to each narrow dtype.
ROUNDINGS = {FLOAT16: "ToFloat16", BFLOAT16: "ToBFloat16"}

_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")
_LITERAL = re.compile(r"-?(inf|[0-9]{1,40}(\.[0-9]{1,40})?(e[-+]?[0-9]{1,3})?)|nan")
_KEYWORDS = "input", "output", "inf", "nan"

# The name of an input or of an earlier step, or a float32 literal.
Term = str | float


@dataclass(frozen=True)
class Port:
    """An input, or the step that an output stores."""

    name: str
    dtype: ir.DataType


@dataclass(frozen=True)
class Step:
    name: str
    function: str
    operands: tuple[Term, ...]

    @property
    def reads(self) -> list[str]:
        return [each for each in self.operands if isinstance(each, str)]


def spelled(term: Term) -> str:
    """A literal gets the fewest digits that give the same float32."""
    return term if isinstance(term, str) else str(np.float32(term)).removesuffix(".0")


@dataclass(frozen=True)
class Expression:
    """Made by `parse`, which checks it."""

    inputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Port, ...]

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        return "; ".join(
            [
                *(f"input {each.name} {dtype_name(each.dtype)}" for each in self.inputs),
                *(
                    " ".join([each.name, "=", each.function, *map(spelled, each.operands)])
                    for each in self.steps
                ),
                *(f"output {each.name} {dtype_name(each.dtype)}" for each in self.outputs),
            ]
        )

    def needed_for(self, names: Iterable[str]) -> set[str]:
        """These values, and all that they are computed from."""
        needed = set(names)
        for step in reversed(self.steps):
            if step.name in needed:
                needed.update(step.reads)
        return needed

    @functools.cached_property
    def sources(self) -> list[list[int]]:
        """For each output, the inputs that it depends on. Its shape is their shapes, broadcast."""
        needs = (self.needed_for([output.name]) for output in self.outputs)
        return [[index for index, each in enumerate(self.inputs) if each.name in needed] for needed in needs]

    def evaluate(self, arrays: Sequence[Array]) -> list[Array]:
        """Each step is computed in float64 and then rounded, so it is the nearest float32.

        Float64 inputs give the formula itself, in float64, as finite differences need it.
        """
        is_wide = any(array.dtype == np.float64 for array in arrays)
        carried = np.float64 if is_wide else np.float32
        values = {port.name: _as(array, carried) for port, array in zip(self.inputs, arrays, strict=True)}
        with np.errstate(all="ignore"):
            for step in self.steps:
                terms = (
                    values[each] if isinstance(each, str) else np.float32(each) for each in step.operands
                )
                result = FUNCTIONS[step.function].compute(*(_as(each, np.float64) for each in terms))
                values[step.name] = _as(result, carried)
            return [
                _as(values[each.name], carried if is_wide else each.dtype.numpy()).copy()
                for each in self.outputs
            ]


def _as(array: Array | np.float32, dtype: npt.DTypeLike) -> Array:
    """Truths stay what they are."""
    return np.asarray(array, None if array.dtype == np.bool_ else dtype)


def _kind(dtype: ir.DataType) -> str:
    return TRUTH if dtype == BOOL else NUMBER


def _port(name: str, dtype: str, allowed: Sequence[ir.DataType]) -> Port:
    by_name = {dtype_name(each): each for each in allowed}
    require(dtype in by_name, f"the dtype must be one of {', '.join(by_name)}")
    return Port(name, by_name[dtype])


def _term(word: str, wanted: str, kinds: dict[str, str]) -> Term:
    if _LITERAL.fullmatch(word):
        require(wanted != TRUTH, f"{word} is not a {TRUTH}")
        with np.errstate(over="ignore"):
            return float(np.float32(word))
    require(word in kinds, f"{word} is not defined")
    require(kinds[word] == wanted, f"{word} is not a {'literal' if wanted == SETTING else wanted}")
    return word


def _step(name: str, function: str, words: Sequence[str], kinds: dict[str, str]) -> Step:
    require(function in FUNCTIONS, f"there is no function {function}; a newer opfuse may have it")
    wanted = FUNCTIONS[function].kinds
    require(len(words) == len(wanted), f"{function} takes {len(wanted)} operands")
    step = Step(name, function, tuple(_term(*pair, kinds) for pair in zip(words, wanted, strict=True)))
    require(step.reads, "a step must read a value")
    return step


def _define(name: str, kind: str, kinds: dict[str, str]) -> None:
    require(_NAME.fullmatch(name) and name not in _KEYWORDS, f"{name} is not a name")
    require(name not in kinds, f"{name} is defined twice")
    kinds[name] = kind


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    """Raises IllegalOperandsError unless the text is a whole and valid expression."""
    inputs: list[Port] = []
    steps: list[Step] = []
    outputs: list[Port] = []
    kinds: dict[str, str] = {}
    for statement in text.split(";"):
        try:
            match re.findall(r"[^ \t\r\n]+", statement):
                case [name, "=", function, *words] if not outputs:
                    steps.append(_step(name, function, words, kinds))
                    _define(name, FUNCTIONS[function].gives, kinds)
                case ["input", name, dtype] if not steps and not outputs:
                    inputs.append(_port(name, dtype, INPUT_TYPES))
                    _define(name, _kind(inputs[-1].dtype), kinds)
                case ["output", name, dtype]:
                    outputs.append(_port(name, dtype, OUTPUT_TYPES))
                    require(
                        kinds.get(name) == _kind(outputs[-1].dtype), f"{name} is not a value of that kind"
                    )
                case _:
                    raise IllegalOperandsError("there must be inputs, then steps, then outputs")
        except IllegalOperandsError as error:
            raise IllegalOperandsError(
                f"the expression is damaged at {statement.strip()[:60]!r}: {ascii(str(error))[1:-1][:120]}"
            ) from None
    require(outputs, "the expression is damaged: it has no output")
    for what, parts, limit in (
        ("inputs", inputs, MAX_INPUTS),
        ("steps", steps, MAX_STEPS),
        ("outputs", outputs, MAX_OUTPUTS),
    ):
        require(len(parts) <= limit, f"the expression has more than {limit} {what}")
    return Expression(tuple(inputs), tuple(steps), tuple(outputs))
