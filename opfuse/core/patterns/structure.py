"""Patterns for what is more than a fixed tree: rows in any shape, and chains of any length."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.graph.facts import shape_of
from opfuse.core.patterns.language import ANY, Pattern, past_copies
from opfuse.core.patterns.layouts import Rows
from opfuse.core.patterns.match import Match


@dataclass(frozen=True, eq=False)
class _Rows(Pattern):
    name: str
    inner: Pattern
    is_full: bool

    @property
    def size(self) -> int:
        return self.inner.size

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        result, axis = match.place
        seen = Rows.of(value, axis)
        if seen is None or (self.is_full and result is not None and shape_of(result) != seen.shape):
            return
        *crossed, origin = seen.trail()
        if self.name in match.found and not match.rows(self.name).is_same(origin):
            return
        nodes = (*match.nodes, *(node for each in crossed if (node := each.value.producer())))
        start = Match(match.values, nodes, match.found, (origin.value, origin.from_end))
        start = start.with_value(self.name, value).with_found(self.name, seen)
        for found in self.inner.bind(origin.value, start):
            yield found.at(match.place)


def rows(name: str, pattern: Pattern = ANY, *, full: bool = True) -> Pattern:
    """The pattern behind any reshapes, transposes and widening Casts that keep each row together.

    Rows run along the axis that a `ROW` above has chosen, or else along the last. `match.rows(name)` has them.
    If `full`, they must have the shape of the result that reads them.
    """
    return _Rows(name, pattern, full)


@dataclass(frozen=True, eq=False)
class _Column(Pattern):
    inner: Pattern

    # A negation or a reciprocal of the column must itself be a column of the result.
    def __neg__(self) -> Pattern:
        return column(-self.inner)

    def __pow__(self, exponent: float) -> Pattern:
        return column(self.inner**exponent)

    @property
    def size(self) -> int:
        return self.inner.size

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        result, axis = match.place
        around = None if result is None else Rows.of(result, axis)
        found = None if around is None else around.column(value)
        if found is not None:
            yield from self.inner.bind(found, match)


def column(pattern: Pattern) -> Pattern:
    """An operand with one number for each row of the result, also if it was expanded to full size."""
    return _Column(past_copies(pattern))


@dataclass(frozen=True, eq=False)
class _Chain(Pattern):
    start: Pattern
    step: Pattern

    @property
    def size(self) -> int:
        return self.start.size

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        steps: list[Match] = []
        nodes, place = list(match.nodes), match.place
        while step := next(self.step.bind(value, Match(place=place)), None):
            steps.append(step)
            nodes += step.nodes
            value = step["before"]
            if "before" in step.found:
                origin = step.rows("before").origin()
                value, place = origin.value, (origin.value, origin.from_end)
        start = Match(match.values, tuple(nodes), {**match.found, "steps": steps[::-1]}, place)
        for found in self.start.bind(value, start):
            yield found.at(match.place)


def chain(start: Pattern, step: Pattern) -> Pattern:
    """`start`, followed by as many steps as fit. Each reads the one before as "before", a `Var` or `rows`.

    `match.found["steps"]` lists the steps' own matches, in running order.
    """
    return _Chain(past_copies(start), past_copies(step))


def beside(pattern: Pattern, name: str, known: Rows) -> Iterator[Match]:
    """The pattern's matches among the readers of these rows, which it binds as `rows(name)`."""
    for node in known.readers():
        if node.op_type in pattern.root_types:
            yield from pattern.bind(node.outputs[0], Match(found={name: known}))
