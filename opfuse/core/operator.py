"""The record that defines a fused operator. Everything else is a generic walk over it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core import graphs
from opfuse.core.facts import Array, Facts, dtype_name, facts_of
from opfuse.errors import OpfuseError

DOMAIN = "ai.opfuse"
DOMAIN_VERSION = 1


class IllegalOperandsError(OpfuseError):
    """Operands or attributes that an operator does not accept."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise IllegalOperandsError(reason)


class Family(enum.StrEnum):
    """Ascend chips that run the same operators."""

    A2 = "Atlas A2"
    A3 = "Atlas A3"
    ASCEND_950 = "Ascend 950"
    INFERENCE = "Atlas inference series"
    EDGE = "Atlas 200I/500 A2"
    FIRST_GENERATION = "Atlas training series"


@dataclass(frozen=True)
class Operand:
    name: str
    # A fixed dtype, or the name of one of the operator's type variables.
    dtype: ir.DataType | str
    optional: bool = False
    # An addition to Ascend's operator. Such operands come last.
    cpu_only: bool = False


@dataclass(frozen=True)
class Attribute:
    name: str
    # Its Python type is the attribute's type on Ascend. ONNX stores a bool as an int.
    default: bool | int | float
    # The default then only gives the type.
    required: bool = False


@dataclass(frozen=True)
class Operator:
    """An operator of the `ai.opfuse` domain.

    `infer`, `body` and `compute` take the inputs in order, with None for an absent one, and the
    attributes by keyword. Each returns one result per output, leaving out those it cannot give.
    """

    name: str
    summary: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: tuple[Attribute, ...]
    # The dtypes that each type variable may take on a CPU.
    types: Mapping[str, tuple[ir.DataType, ...]]
    # The chips that have the operator, each with the type variables that it narrows.
    chips: Mapping[Family, Mapping[str, tuple[ir.DataType, ...]]]
    # Facts -> output shapes. Calls `require` for what is wrong in every run, and lets unknowns pass.
    infer: Callable[..., Sequence[Any]]
    # (Builder, values) -> values, in standard nodes. It may look at dtypes and ranks, but not at sizes.
    body: Callable[..., Sequence[ir.Value]]
    # Arrays -> arrays. Written apart from `body`, so that comparing the two proves something.
    compute: Callable[..., Sequence[Array]]
    # The oldest opset in which `body` can be written.
    min_opset: int = 7
    # Whether Huawei documents compiling it with `atc --singleop`, and not just calling it through aclnn.
    has_graph_prototype: bool = False
    # Like `infer`, for the further limits that the chips have. It returns nothing.
    chip_limits: Callable[..., None] | None = None
    # The aclnn call's arguments by name, where they are not the inputs, the attributes and the outputs.
    aclnn_order: tuple[str, ...] = ()
    # (Generator, random arrays, attributes) -> (arrays, attributes) that make a meaningful test case.
    example: Callable[..., tuple[Sequence[Array | None], Mapping[str, Any]]] | None = None

    def complete(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, with defaults filled in."""
        values = {attribute.name: attribute.default for attribute in self.attributes}
        for attribute in self.attributes:
            require(attribute.name in attributes or not attribute.required, f"{attribute.name} is required")
        for name, value in attributes.items():
            require(name in values, f"there is no attribute '{name}'; there are {', '.join(values)}")
            kind = type(values[name])
            accepted = (int, np.integer, np.bool_, *((float, np.floating) if kind is float else ()))
            require(isinstance(value, accepted), f"{name} must be of type {kind.__name__}, not {value!r}")
            values[name] = kind(value)
        return values

    def padded(self, inputs: Sequence[Any]) -> list[Any]:
        require(len(inputs) <= len(self.inputs), f"it takes {len(self.inputs)} inputs, not {len(inputs)}")
        return [*inputs, *[None] * (len(self.inputs) - len(inputs))]

    def bind_types(self, inputs: Sequence[Facts | None]) -> dict[str, ir.DataType]:
        """The dtype of each type variable that these inputs fix."""
        bound: dict[str, ir.DataType] = {}
        for slot, facts in zip(self.inputs, self.padded(inputs), strict=True):
            require(facts is not None or slot.optional, f"the input {slot.name} is required")
            if facts is None or facts.dtype is None:
                continue
            if isinstance(slot.dtype, str):
                allowed = (bound[slot.dtype],) if slot.dtype in bound else self.types[slot.dtype]
                bound[slot.dtype] = facts.dtype
            else:
                allowed = (slot.dtype,)
            if facts.dtype not in allowed:
                names = " or ".join(map(dtype_name, allowed))
                raise IllegalOperandsError(f"{slot.name} must be {names}, not {dtype_name(facts.dtype)}")
        return bound

    def check(self, inputs: Sequence[Facts | None], attributes: Mapping[str, Any]) -> list[Facts]:
        """The outputs' facts. Raises IllegalOperandsError if the call cannot be right."""
        bound = self.bind_types(inputs)
        shapes = self.infer(*self.padded(inputs), **self.complete(attributes))
        return [
            Facts(bound.get(slot.dtype) if isinstance(slot.dtype, str) else slot.dtype, shape)
            for slot, shape in zip(self.outputs, shapes, strict=False)
        ]

    def __call__(self, *inputs: Array | None, **attributes: Any) -> list[Array]:
        """Check the operands and run the NumPy implementation."""
        try:
            self.check([None if array is None else Facts.of_array(array) for array in inputs], attributes)
            with np.errstate(all="ignore"):
                return list(self.compute(*self.padded(inputs), **self.complete(attributes)))
        except IllegalOperandsError as error:
            raise IllegalOperandsError(f"{self.name}: {error}") from None


OPERATORS: dict[str, Operator] = {}


def register(operator: Operator) -> Operator:
    if OPERATORS.setdefault(operator.name, operator) is not operator:
        raise OpfuseError(f"an operator named {operator.name} is already registered")
    return operator


@dataclass(frozen=True)
class FusedNode:
    """A node of the `ai.opfuse` domain, read through its operator's record."""

    node: ir.Node
    operator: Operator
    inputs: list[ir.Value | None]
    attributes: dict[str, Any]

    @staticmethod
    def of(node: ir.Node) -> FusedNode:
        """Raises OpfuseError, naming the node, unless it is a legal use of a known operator."""
        try:
            require(node.op_type in OPERATORS, f"this opfuse has no such operator in {DOMAIN}; upgrade it")
            operator = OPERATORS[node.op_type]
            attributes = operator.complete({name: given.value for name, given in node.attributes.items()})
            fused = FusedNode(node, operator, operator.padded(node.inputs), attributes)
            available = len(operator.check(fused.input_facts, attributes))
            require(
                all(value.name == "" for value in node.outputs[available:]),
                f"these inputs give only {available} of the {len(node.outputs)} outputs",
            )
        except IllegalOperandsError as error:
            raise OpfuseError(f"{graphs.describe(node)}: {error}") from None
        return fused

    @property
    def input_facts(self) -> list[Facts | None]:
        return [None if value is None else facts_of(value) for value in self.inputs]

    @property
    def is_typed(self) -> bool:
        """Whether every input's dtype and rank are known, as building the body needs."""
        return all(facts is None or None not in (facts.dtype, facts.rank) for facts in self.input_facts)


def fused_nodes(graph: ir.Graph) -> list[FusedNode]:
    return [FusedNode.of(node) for node in graphs.all_nodes(graph) if node.domain == DOMAIN]
