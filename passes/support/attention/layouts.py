"""Where Attention best reads an operand or writes its result: beyond the most nodes that it makes needless."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import shape_of
from opfuse.core.patterns import views
from opfuse.core.patterns.axes import Axes
from opfuse.custom_ops.attention.settings import LAYOUTS, STANDARD
from opfuse.passes.support.attention.paths import Step
from opfuse.passes.support.attention.scores import constant_factor
from opfuse.passes.support.reshaper import Reshaper

# Bounds that keep the time linear in the graph.
_MOST_STEPS = 16
_MOST_READERS = 16


@dataclass(frozen=True)
class Place:
    axes: Axes
    # The size of each of the four axes in the product.
    sizes: Mapping[str, Dim]
    # The values between the product and here.
    passed: tuple[ir.Value, ...] = ()
    # How many of their nodes go through the data.
    saved: int = 0
    # The scalings among those nodes.
    scalings: tuple[Step, ...] = ()

    @property
    def value(self) -> ir.Value:
        return self.axes.value

    @property
    def layout(self) -> str:
        """The order of the four axes. It is one of the operator's, if one fits."""
        orders = itertools.chain(LAYOUTS, map("".join, itertools.permutations(STANDARD)))
        found = self.axes.order
        return next((each for each in orders if "".join(name for name in each if name in found) == found), "")

    def repeats(self, name: str) -> Dim | None:
        """How often in a row the product sees each entry of this axis. None if it sees them in another order."""
        whole = self.axes.nonzero.size(self.sizes[name])
        match [piece for piece in self.axes.pieces if piece.name == name]:
            case []:
                return whole
            case [piece] if piece.size * piece.stride == whole:
                return piece.stride
        return None

    @property
    def shape(self) -> Shape:
        sizes = dict(self.sizes)
        for name in sizes:
            if (count := self.repeats(name)) != 1:
                sizes[name] = dims.divide(sizes[name], count or 1) if name in self.axes.order else 1
        return tuple(sizes[name] for name in self.layout)

    def moved(self, axes: Axes, is_free: bool) -> Place:
        return replace(self, axes=axes, passed=(*self.passed, self.value), saved=self.saved + (not is_free))

    def merit(self, reshaper: Reshaper) -> tuple[int, bool, bool]:
        is_native = self.layout in LAYOUTS
        return (
            self.saved - (not is_native),
            is_native,
            reshaper.is_same(shape_of(self.value) or (), self.shape),
        )


def _scaling(value: ir.Value) -> Step | None:
    """The step that made the value from another and one number."""
    node = graphs.producer(value, "Mul", "Div")
    if node is None:
        return None
    for index in (0,) if node.op_type == "Div" else (0, 1):
        step = Step(node, graphs.operand(node, index))
        is_one_number = dims.static_size(shape_of(step.other)) == 1
        if is_one_number and (constant_factor(step) is not None or views.scalar(step.other) is None):
            return step
    return None


def earlier_places(place: Place, takes_scale: bool) -> Iterator[Place]:
    for _ in range(_MOST_STEPS):
        yield place
        if axes := place.axes.earlier():
            place = place.moved(axes, is_free=views.reshaped(place.value) is not None)
        elif takes_scale and (step := _scaling(place.value)):
            place = replace(place.moved(place.axes.at(step.source), False), scalings=(*place.scalings, step))
        else:
            return


def later_places(place: Place) -> Iterator[Place]:
    for _ in range(_MOST_STEPS):
        yield place
        if place.value.is_graph_output() or graphs.use_count(place.value) > _MOST_READERS:
            return
        readers = [node for node in graphs.readers(place.value) if not graphs.is_op(node, "Shape")]
        if len(readers) != 1 or readers[0].graph is not place.value.graph:
            return
        if (axes := place.axes.later(readers[0])) is None:
            return
        place = place.moved(axes, is_free=views.reshaped(axes.value) is not None)
