"""The parts of an operator's signature."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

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


def require(condition: object, reason: str) -> None:
    if not condition:
        raise IllegalOperandsError(reason)


@dataclass(frozen=True)
class Operand:
    name: str
    # A fixed dtype, or the name of one of the operator's type variables.
    dtype: ir.DataType | str = "T"
    optional: bool = False
    # An addition to Ascend's operator. Such operands come last.
    cpu_only: bool = False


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
        is_list = isinstance(self.default, tuple)
        items = value if is_list else [value]
        require(
            isinstance(items, list | tuple)
            and all(isinstance(each, _ACCEPTED.get(self._element, ())) for each in items),
            f"{self.name} must be of type {self.kind}, not {value!r}",
        )
        return tuple(map(self._element, items)) if is_list else self._element(value)

    def stored(self, value: Any) -> ir.Attr:
        """ONNX stores a bool as an int."""
        kind = self.kind.replace("bool", "int").upper()
        name = f"{kind.removeprefix('LIST_')}S" if isinstance(self.default, tuple) else kind
        return ir.Attr(self.name, ir.AttributeType[name], int(value) if isinstance(value, bool) else value)
