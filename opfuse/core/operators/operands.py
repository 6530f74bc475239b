"""The parts of an operator's signature, and what a record says about its operands."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.graph.dims import Dim
from opfuse.errors import OpfuseError

_INTEGERS = (int, np.integer, np.bool_)
_ACCEPTED: dict[type, tuple[type, ...]] = {
    bool: _INTEGERS,
    int: _INTEGERS,
    float: (*_INTEGERS, float, np.floating),
    str: (str,),
}


class IllegalOperandsError(OpfuseError):
    """Operands or attributes that an operator does not accept."""

    # What the user could change.
    hint = ""


def require(condition: object, reason: str, hint: str = "") -> None:
    if not condition:
        error = IllegalOperandsError(reason)
        error.hint = hint
        raise error


@dataclass(frozen=True)
class Operand:
    name: str
    # A fixed dtype, or the name of one of the operator's type variables.
    dtype: ir.DataType | str = "T"
    optional: bool = False
    # An addition to Ascend's operator. Such operands come last.
    cpu_only: bool = False
    # An optional float32 input that is in Ascend's signature, but that nothing reads.
    placeholder: bool = False
    # An optional input of Ascend's operator whose meaning opfuse does not implement. A node leaves it out.
    chip_only: bool = False


@dataclass(frozen=True)
class Attribute:
    name: str
    # Its Python type is the attribute's type on Ascend. An empty tuple is one of ints.
    default: bool | int | float | str | tuple[int, ...] | tuple[float, ...]
    # The default then only gives the type.
    required: bool = False

    @property
    def _element(self) -> type:
        if not isinstance(self.default, tuple):
            return type(self.default)
        return float if any(isinstance(each, float) for each in self.default) else int

    @property
    def kind(self) -> str:
        """The type, as ATC spells it."""
        element = "string" if self._element is str else self._element.__name__
        return f"list_{element}" if isinstance(self.default, tuple) else element

    def convert(self, value: Any) -> Any:
        """The value in the attribute's own type."""
        if type(value) is type(self.default) and type(value) in _ACCEPTED:
            return value
        is_list = isinstance(self.default, tuple)
        items = value if is_list else [value]
        require(
            isinstance(items, list | tuple)
            and all(isinstance(each, _ACCEPTED.get(self._element, ())) for each in items),
            f"{self.name} must be of type {self.kind}, not {value!r}",
        )
        return tuple(map(self._element, items)) if is_list else self._element(value)

    @functools.cached_property
    def _stored_type(self) -> ir.AttributeType:
        kind = self.kind.replace("bool", "int").upper()
        name = f"{kind.removeprefix('LIST_')}S" if isinstance(self.default, tuple) else kind
        return ir.AttributeType[name]

    def stored(self, value: Any) -> ir.Attr:
        """ONNX stores a bool as an int."""
        return ir.Attr(self.name, self._stored_type, int(value) if isinstance(value, bool) else value)


@dataclass(frozen=True)
class Indices:
    """What an integer input means to an operator."""

    # The size of the table that it indexes, if an index beyond that is an error.
    table_size: Dim | None = None
    # The values that the operator treats differently from all others, such as a shard's labels.
    owned: range | None = None


@dataclass(frozen=True)
class Case:
    """A small call to test an operator with, in every dtype combination."""

    # Each input's shape, or None for an absent one. Those at the end may be left out.
    shapes: Sequence[tuple[int, ...] | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
