"""Patterns that read like the formula: `x * scale + bias`, or `op.ReduceMean(x**2, axes=-1)`.

`op.Mul` names one operator, where `*` stands for every spelling of a product. Commutative operators match in
either order, and nodes that change nothing are looked through.
"""

from __future__ import annotations

import abc
import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from opfuse.core.graph.facts import FLOATING, dtype_of, facts_of
from opfuse.core.operators.operator import DOMAIN, Operator
from opfuse.core.patterns import equality, views
from opfuse.core.patterns.match import Match
from opfuse.core.patterns.settings import has_setting, only_axis, setting

_COMMUTATIVE = {"Add", "Sum", "Mul", "Max", "Min", "And", "Or", "Equal"}
_serials = itertools.count()

# A number or a list stands for a constant that holds it.
PatternLike: TypeAlias = "Pattern | float | Sequence[float]"


class Axes(enum.Enum):
    ROW = "any one axis, which `rows` and `column` below it then follow"


ROW = Axes.ROW


class Pattern(abc.ABC):
    @abc.abstractmethod
    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        """Every way in which `value` fits the pattern, given what is bound so far."""

    @property
    def root_types(self) -> frozenset[str]:
        """The op types that the pattern's last node can have."""
        return frozenset()

    @property
    def is_open(self) -> bool:
        """Whether it may also end in a node of another type, or in none."""
        return not self.root_types

    @property
    def size(self) -> int:
        """How many nodes the formula has. Larger patterns are tried first."""
        return 0

    def may_bind(self, value: ir.Value) -> bool:
        """A quick look at the value's producer, which spares most searches."""
        node = value.producer()
        return self.is_open or (node is not None and node.op_type in self.root_types)

    def matches(self, value: ir.Value) -> Iterator[Match]:
        return self.bind(value, Match())

    def first(self, value: ir.Value) -> Match | None:
        """The first match, looking through copies at the root too."""
        pattern = self._past_copies
        return next(pattern.matches(value), None) if pattern.may_bind(value) else None

    @functools.cached_property
    def _past_copies(self) -> Pattern:
        return past_copies(self)

    def named(self, name: str) -> Pattern:
        """Also bind the matched value."""
        return Refined(self, Var(name).bind)

    def where(self, condition: Callable[[Match], object]) -> Pattern:
        """Drop matches that are no candidates at all. Real candidates are for the rule to decline."""
        return Refined(self, lambda _, match: iter([match] if condition(match) else []))

    def only(self, condition: Callable[[ir.Value], object]) -> Pattern:
        """Like `where`, for a condition on the value, which is asked before any search."""
        return Refined(self, lambda _, match: iter([match]), admits=condition)

    def having(self, name: str, find: Callable[[Match], object], size: int = 0) -> Pattern:
        """Keep what `find` gives as `match.found[name]`, and drop the match if that is None.

        `size` is the number of nodes that it stands for.
        """

        def refine(_: ir.Value, match: Match) -> Iterator[Match]:
            if (thing := find(match)) is not None:
                yield match.with_found(name, thing)

        return Refined(self, refine, size)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either((self, other), max(self.size, other.size))

    # Each spelling of arithmetic is listed here, and nowhere else.

    def __neg__(self) -> Pattern:
        return _spelled(op.Neg(self), op.Mul(self, -1))

    def __add__(self, other: PatternLike) -> Pattern:
        return _spelled(op.Add(self, other), op.Sum(self, other))

    def __sub__(self, other: PatternLike) -> Pattern:
        negated = -other if isinstance(other, int | float) else -_as_pattern(other)
        return _spelled(op.Sub(self, other), op.Add(self, negated), op.Sum(self, negated))

    def __mul__(self, other: PatternLike) -> Pattern:
        pairs = (self, other), (other, self)
        quotients = [
            op.Div(left, divisor) for left, right in pairs if (divisor := _inverse(right)) is not None
        ]
        return _spelled(op.Mul(self, other), *(each.only(_is_float) for each in quotients))

    def __truediv__(self, other: PatternLike) -> Pattern:
        inverse = _inverse(other) if isinstance(other, int | float) else _as_pattern(other) ** -1
        return _spelled(op.Div(self, other), op.Mul(self, inverse))

    def __pow__(self, exponent: float) -> Pattern:
        return self if exponent == 1 else _Power(self, exponent)

    def __radd__(self, other: float) -> Pattern:
        return self + other

    def __rmul__(self, other: float) -> Pattern:
        return self * other

    def __rsub__(self, other: float) -> Pattern:
        return _as_pattern(other) - self

    def __rtruediv__(self, other: float) -> Pattern:
        return self**-1 if other == 1 else _as_pattern(other) / self


def _is_float(value: ir.Value) -> bool:
    return dtype_of(value) in FLOATING


def _inverse(factor: PatternLike) -> PatternLike | None:
    """What a division would have in the place of this factor, if the factor is a number or a negative power."""
    if isinstance(factor, _Power) and factor.exponent < 0:
        return factor.base**-factor.exponent
    return 1 / factor if isinstance(factor, int | float) and factor else None


@dataclass(frozen=True)
class Var(Pattern):
    """Any value. A name that is used twice must meet equal values."""

    name: str

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        if self.name not in match.values:
            yield match.with_value(self.name, value)
        elif equality.same(match[self.name], value):
            yield match


@dataclass(frozen=True)
class Const(Var):
    """Any value that is the same in every run."""

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        if facts_of(value).constant:
            yield from super().bind(value, match)


class _Any(Pattern):
    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        yield match


ANY: Pattern = _Any()


@dataclass(frozen=True)
class _Literal(Pattern):
    wanted: float | Sequence[float]

    def may_bind(self, value: ir.Value) -> bool:
        return facts_of(value).elements is not None

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        facts = facts_of(value)
        if facts.elements is None or facts.elements.dtype == object:
            return
        wanted = np.ravel(self.wanted)
        if _is_float(value):
            with np.errstate(over="ignore"):
                wanted = wanted.astype(facts.elements.dtype)  # as the exporter rounded it
        if facts.elements.ravel().tolist() == wanted.tolist() and not self._adds_axes(value, match):
            yield match

    def _adds_axes(self, value: ir.Value, match: Match) -> bool:
        """A lone number of shape [1, 1, 1] can raise a result's rank, and is then more than that number."""
        rank, result = facts_of(value).rank, match.place[0]
        node = None if result is None else result.producer()
        if not rank or node is None or not isinstance(self.wanted, int | float):
            return False
        return all((facts_of(each).rank or 0) < rank for each in node.inputs if each and each is not value)


def _as_pattern(given: PatternLike) -> Pattern:
    return given if isinstance(given, Pattern) else _Literal(given)


@dataclass(frozen=True, eq=False)
class Op(Pattern):
    """An output of a node whose leading inputs fit `operands`, and whose settings are as given.

    A setting is an attribute, or the constant input that has its name. A `Var` there binds it in `match.found`.
    """

    op_type: str
    operands: tuple[Pattern, ...] = ()
    domain: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    # None for any output.
    output: int | None = 0

    def __getitem__(self, output: int | EllipsisType) -> Op:
        """Another output of the node, or with `...` any."""
        return replace(self, output=None if isinstance(output, EllipsisType) else output)

    @functools.cached_property
    def root_types(self) -> frozenset[str]:
        return frozenset([self.op_type])

    @property
    def size(self) -> int:
        return 1 + sum(each.size for each in self.operands)

    @functools.cached_property
    def _below(self) -> list[Pattern]:
        return [past_copies(each) for each in self.operands]

    @functools.cached_property
    def _choosy(self) -> list[tuple[int, Pattern]]:
        """The operands that a quick look can rule out."""
        return [
            (index, each) for index, each in enumerate(self._below) if isinstance(each, _Through | _Literal)
        ]

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        node = value.producer()
        if node is None or node.op_type != self.op_type or node.domain != self.domain:
            return
        if self.output is not None and node.outputs[self.output : self.output + 1] != (value,):
            return
        if not (orders := self._orders(node)):
            return
        start = self._bind_settings(
            node, Match(match.values, (*match.nodes, node), match.found, (value, match.place[1]))
        )
        if start is None:
            return
        for order in orders:
            for found in self._bind_operands(order, 0, start):
                yield found.at(match.place)

    def _orders(self, node: ir.Node) -> list[list[ir.Value]]:
        """The orders of the node's inputs in which each may fit its operand."""
        count = len(self.operands)
        inputs = list(filter(None, node.inputs[:count]))
        commutes = count == 2 and self.op_type in _COMMUTATIVE
        if len(inputs) < count or (commutes and len(node.inputs) != 2):
            return []
        orders = []
        for order in (inputs, inputs[::-1]) if commutes else (inputs,):
            for index, operand in self._choosy:
                if not operand.may_bind(order[index]):
                    break
            else:
                orders.append(order)
        return orders

    def _bind_settings(self, node: ir.Node, match: Match) -> Match | None:
        for name, wanted in self.settings.items():
            if wanted is ROW:
                if (axis := only_axis(node, name)) is None:
                    return None
                match = match.at((node.inputs[0], axis))
            elif isinstance(wanted, Var):
                actual = setting(node, name)
                if actual is None or match.found.get(wanted.name, actual) != actual:
                    return None
                match = match.with_found(wanted.name, actual)
            elif not has_setting(node, name, wanted):
                return None
        return match

    def _bind_operands(self, inputs: list[ir.Value], index: int, match: Match) -> Iterator[Match]:
        if index == len(inputs):
            yield match
            return
        for extended in self._below[index].bind(inputs[index], match):
            yield from self._bind_operands(inputs, index + 1, extended)


@dataclass(frozen=True, eq=False)
class _Either(Pattern):
    options: tuple[Pattern, ...]
    node_count: int

    @functools.cached_property
    def root_types(self) -> frozenset[str]:
        return frozenset().union(*(each.root_types for each in self.options))

    @functools.cached_property
    def is_open(self) -> bool:
        return any(each.is_open for each in self.options)

    @property
    def size(self) -> int:
        return self.node_count

    @functools.cached_property
    def _options_at(self) -> dict[str | None, list[Pattern]]:
        """The options that may fit, by the op type of a value's producer. None stands for any other."""
        return {
            op_type: [each for each in self.options if each.is_open or op_type in each.root_types]
            for op_type in (*self.root_types, None)
        }

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        node = value.producer()
        for option in self._options_at.get(node.op_type if node else None) or self._options_at[None]:
            yield from option.bind(value, match)


def _spelled(usual: Pattern, *others: Pattern) -> Pattern:
    return _Either((usual, *others), usual.size)


class _Power(_Either):
    base: Pattern
    exponent: float

    def __init__(self, base: Pattern, exponent: float) -> None:
        options: list[Pattern] = [op.Pow(base, exponent)]
        if exponent == 2:
            again = f"factor {next(_serials)}"
            options.append(op.Mul(base.named(again), Var(again)))
        elif exponent == 0.5:
            options.append(op.Sqrt(base))
        elif exponent < 0:
            options += [op.Reciprocal(base**-exponent), op.Div(1, base**-exponent).only(_is_float)]
        super().__init__(tuple(options), 1 + base.size)
        self.base, self.exponent = base, exponent

    def __pow__(self, exponent: float) -> Pattern:
        return self.base**-self.exponent if exponent == -1 else super().__pow__(exponent)


@dataclass(frozen=True, eq=False)
class Refined(Pattern):
    """`refine` may drop or extend each match of `inner`."""

    inner: Pattern
    refine: Callable[[ir.Value, Match], Iterator[Match]]
    more_nodes: int = 0
    admits: Callable[[ir.Value], object] | None = None

    @functools.cached_property
    def root_types(self) -> frozenset[str]:
        return self.inner.root_types

    @functools.cached_property
    def is_open(self) -> bool:
        return self.inner.is_open

    @property
    def size(self) -> int:
        return self.inner.size + self.more_nodes

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        if self.admits is not None and not self.admits(value):
            return
        for found in self.inner.bind(value, match):
            yield from self.refine(value, found)


@dataclass(frozen=True, eq=False)
class _Through(Pattern):
    steps: tuple[views.Step, ...]
    inner: Pattern

    @property
    def size(self) -> int:
        return self.inner.size

    def may_bind(self, value: ir.Value) -> bool:
        return self.inner.may_bind(value) or any(step(value) for step in self.steps)

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        nodes = list(match.nodes)
        for each in views.trail(value, *self.steps):
            if self.inner.may_bind(each):
                yield from self.inner.bind(each, Match(match.values, tuple(nodes), match.found, match.place))
            if (node := each.producer()) is not None:
                nodes.append(node)


def through(step: views.Step, pattern: Pattern) -> Pattern:
    """The pattern, behind any number of nodes that `step` can cross."""
    return _Through((step,) if step is views.copied else (step, views.copied), pattern)


def past_copies(pattern: Pattern) -> Pattern:
    """The pattern behind nodes that change nothing. A `Var` binds the copy itself."""
    is_condition = isinstance(pattern, Refined) and isinstance(pattern.inner, Var) and pattern.admits is None
    if is_condition or not pattern.is_open:
        return through(views.copied, pattern)
    if isinstance(pattern, _Either):
        return _Either(tuple(map(past_copies, pattern.options)), pattern.size)
    if isinstance(pattern, Refined):
        return replace(pattern, inner=past_copies(pattern.inner))
    return pattern


class _Ops:
    """`op.Add(a, b)` for a standard operator, and `op.fused(SCALE, x, scale)` for a fused one."""

    def __getattr__(self, op_type: str) -> Callable[..., Op]:
        return lambda *operands, **settings: Op(op_type, tuple(map(_as_pattern, operands)), "", settings)

    def fused(self, operator: Operator | str, /, *operands: PatternLike, **settings: Any) -> Op:
        name = operator if isinstance(operator, str) else operator.name
        return Op(name, tuple(map(_as_pattern, operands)), DOMAIN, settings)


op = _Ops()
