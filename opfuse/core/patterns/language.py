"""Patterns that read like the formula: `op.Add(op.Mul(x, scale), bias)`.

Commutative operators match in either order, and nodes that change nothing are looked through.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from opfuse.core.patterns import views

_COMMUTATIVE = {"Add", "Mul", "Max", "Min", "And", "Or", "Equal"}


@dataclass(frozen=True)
class Match:
    values: Mapping[str, ir.Value] = field(default_factory=dict)
    # The nodes matched or looked through, root first.
    nodes: tuple[ir.Node, ...] = ()

    def __getitem__(self, name: str) -> ir.Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    @property
    def root(self) -> ir.Node:
        return self.nodes[0]

    def with_node(self, node: ir.Node | None) -> Match:
        return self if node is None else Match(self.values, (*self.nodes, node))


class Pattern(abc.ABC):
    @abc.abstractmethod
    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        """Every way in which `value` fits the pattern, given what is bound so far."""

    @property
    def root_types(self) -> frozenset[str]:
        """The op types that the pattern's last node can have."""
        return frozenset()

    def may_bind(self, value: ir.Value) -> bool:
        """A quick look at the value's producer. False only if `bind` would find nothing."""
        return True

    @property
    def crosses_copies(self) -> bool:
        """Whether the pattern looks through the copies at its root by itself."""
        return False

    def matches(self, value: ir.Value) -> Iterator[Match]:
        return self.bind(value, Match())

    def first(self, value: ir.Value) -> Match | None:
        """The first match, looking through copies at the root too."""
        return next(through(views.copied, self).matches(value), None)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def named(self, name: str) -> Pattern:
        """Also bind the matched value."""
        return _Refined(self, Var(name).bind)

    def where(self, condition: Callable[[Match], object]) -> Pattern:
        """Drop matches that are no candidates at all. Real candidates are for the rule to decline."""
        return _Refined(self, lambda _, match: iter([match] if condition(match) else []))


@dataclass(frozen=True)
class Var(Pattern):
    """Any value. A name that is used twice must meet the same value."""

    name: str

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        if self.name not in match:
            yield Match({**match.values, self.name: value}, match.nodes)
        elif views.origin(match[self.name], views.copied) is views.origin(value, views.copied):
            yield match


@dataclass(frozen=True)
class Op(Pattern):
    """The first output of a node whose leading inputs fit `operands`."""

    op_type: str
    operands: tuple[Pattern, ...] = ()
    domain: str = ""

    @property
    def root_types(self) -> frozenset[str]:
        return frozenset([self.op_type])

    def may_bind(self, value: ir.Value) -> bool:
        node = value.producer()
        return node is not None and node.op_type == self.op_type

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        node = value.producer()
        if node is None or (node.domain, node.op_type, value.index()) != (self.domain, self.op_type, 0):
            return
        inputs = [each for each in node.inputs[: len(self.operands)] if each is not None]
        commutes = self.op_type in _COMMUTATIVE and len(self.operands) == 2
        if len(inputs) < len(self.operands) or (commutes and len(node.inputs) != 2):
            return
        for order in (inputs, inputs[::-1]) if commutes else (inputs,):
            yield from self._bind_operands(order, 0, match.with_node(node))

    def _bind_operands(self, inputs: list[ir.Value], index: int, match: Match) -> Iterator[Match]:
        if index == len(inputs):
            yield match
            return
        pattern = self.operands[index]
        if not isinstance(pattern, Var | _Through) and not pattern.crosses_copies:
            pattern = through(views.copied, pattern)
        for extended in pattern.bind(inputs[index], match):
            yield from self._bind_operands(inputs, index + 1, extended)


@dataclass(frozen=True)
class _Either(Pattern):
    left: Pattern
    right: Pattern

    @property
    def root_types(self) -> frozenset[str]:
        return self.left.root_types | self.right.root_types

    def may_bind(self, value: ir.Value) -> bool:
        return self.left.may_bind(value) or self.right.may_bind(value)

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        yield from self.left.bind(value, match)
        yield from self.right.bind(value, match)


@dataclass(frozen=True)
class _Refined(Pattern):
    inner: Pattern
    refine: Callable[[ir.Value, Match], Iterator[Match]]

    @property
    def root_types(self) -> frozenset[str]:
        return self.inner.root_types

    def may_bind(self, value: ir.Value) -> bool:
        return self.inner.may_bind(value)

    @property
    def crosses_copies(self) -> bool:
        return self.inner.crosses_copies

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        for found in self.inner.bind(value, match):
            yield from self.refine(value, found)


@dataclass(frozen=True)
class _Through(Pattern):
    step: views.Step
    inner: Pattern

    @property
    def crosses_copies(self) -> bool:
        return self.step in (views.copied, views.reshaped, views.widened, views.carried)

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        nodes = list(match.nodes)
        for each in views.trail(value, self.step):
            if self.inner.may_bind(each):
                yield from self.inner.bind(each, Match(match.values, tuple(nodes)))
            if (node := each.producer()) is not None:
                nodes.append(node)


def through(step: views.Step, pattern: Pattern) -> Pattern:
    """The pattern, behind any number of nodes that `step` can cross."""
    return _Through(step, pattern)


class _Ops:
    def __getattr__(self, op_type: str) -> Callable[..., Pattern]:
        return lambda *operands: Op(op_type, operands)


op = _Ops()
