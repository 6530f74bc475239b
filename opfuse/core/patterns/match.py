"""What a pattern has bound."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from opfuse.core.patterns.layouts import Rows


@dataclass(slots=True)
class Match:
    """It is never changed: each step of a search makes a new one."""

    values: Mapping[str, ir.Value] = field(default_factory=dict)
    # The nodes matched or looked through, root first.
    nodes: tuple[ir.Node, ...] = ()
    # What is bound besides values: settings, rows, the steps of a chain, and other matches.
    found: Mapping[str, Any] = field(default_factory=dict)
    # During the search: the result whose operand is being matched, and the axis that its rows run along.
    place: tuple[ir.Value | None, int] = (None, -1)

    def __getitem__(self, name: str) -> ir.Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    @property
    def root(self) -> ir.Node:
        return self.nodes[0]

    @property
    def result(self) -> ir.Value:
        """The root's first output."""
        return self.nodes[0].outputs[0]

    def rows(self, name: str) -> Rows:
        """What `rows(name)` met, as its reader sees it."""
        found: Rows = self.found[name]
        return found

    def with_node(self, node: ir.Node | None) -> Match:
        return self if node is None else Match(self.values, (*self.nodes, node), self.found, self.place)

    def with_value(self, name: str, value: ir.Value) -> Match:
        return Match({**self.values, name: value}, self.nodes, self.found, self.place)

    def with_found(self, name: str, thing: object) -> Match:
        return Match(self.values, self.nodes, {**self.found, name: thing}, self.place)

    def at(self, place: tuple[ir.Value | None, int]) -> Match:
        return Match(self.values, self.nodes, self.found, place)
