"""Where Attention best reads an operand or writes its result: beyond the most nodes that it makes needless."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import shape_of
from opfuse.core.patterns import views
from opfuse.core.patterns.axes import Axes
from opfuse.custom_ops.attention.settings import LAYOUTS, STANDARD
from opfuse.passes.support.attention.frames import Frame, UnprovenError
from opfuse.passes.support.attention.paths import Step
from opfuse.passes.support.attention.scores import constant_factor
from opfuse.passes.support.attention.site import Matrices, Site
from opfuse.passes.support.reshaper import Reshaper

# Bounds that keep the time linear in the graph.
_MOST_STEPS = 16
_MOST_READERS = 16
_ORDERS = (*LAYOUTS, *map("".join, itertools.permutations(STANDARD)))

# Gives a reshaper that measures these values.
Measuring = Callable[[Iterable[ir.Value]], Reshaper]


@dataclass(frozen=True)
class Place:
    """A value that holds an operand's or the result's numbers."""

    axes: Axes
    # The size of each of the four axes in the product.
    sizes: Mapping[str, Dim]
    # The values between the product and here.
    passed: tuple[ir.Value, ...] = ()
    # How many of the nodes between them go through the data.
    saved: int = 0
    # The scalings among those nodes.
    scalings: tuple[Step, ...] = ()

    @property
    def value(self) -> ir.Value:
        return self.axes.value

    @property
    def order(self) -> str:
        """The order of the four axes, or nothing if one of them is torn apart."""
        found = self.axes.order
        return next((each for each in _ORDERS if "".join(filter(found.count, each)) == found), "")

    @property
    def layout(self) -> str:
        """The operator's layout. Where that is not `order`, a Transpose is needed."""
        return self.order if self.order in LAYOUTS else STANDARD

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
        own = {piece.name: piece.size for piece in self.axes.pieces}
        return tuple(self.sizes[name] if self.repeats(name) == 1 else own.get(name, 1) for name in self.order)

    def moved(self, axes: Axes, is_free: bool) -> Place:
        return replace(self, axes=axes, passed=(*self.passed, self.value), saved=self.saved + (not is_free))

    def merit(self) -> tuple[int, bool, bool]:
        is_native = self.order in LAYOUTS
        plain = self.axes.nonzero.shape
        return self.saved + is_native, is_native, plain(shape_of(self.value) or ()) == plain(self.shape)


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


def _earlier_places(place: Place, takes_scale: bool) -> Iterator[Place]:
    for _ in range(_MOST_STEPS):
        yield place
        if axes := place.axes.earlier():
            place = place.moved(axes, is_free=views.reshaped(place.value) is not None)
        elif takes_scale and (step := _scaling(place.value)):
            place = replace(place.moved(place.axes.at(step.source), False), scalings=(*place.scalings, step))
        else:
            return


def _later_places(place: Place, ruler: Reshaper) -> Iterator[Place]:
    for _ in range(_MOST_STEPS):
        yield place
        value = place.value
        if value.is_graph_output() or graphs.use_count(value) > _MOST_READERS:
            return
        readers = [node for node in graphs.readers(value) if not graphs.is_op(node, "Shape")]
        if len(readers) != 1 or any(node.graph is not value.graph for node in graphs.readers(value)):
            return
        is_measured = graphs.use_count(value) > 1
        if (is_measured and not ruler.knows(shape_of(value))) or not (axes := place.axes.later(readers[0])):
            return
        place = place.moved(axes, is_free=views.reshaped(axes.value) is not None)


def frames(site: Site, frame: Frame) -> list[Frame]:
    """The frames to try. Where batch and heads share an axis, a Transpose goes only if they are taken apart."""
    if frame.shape[0] == 1 and list(site.query.axes) == [0, 1, 2]:
        sizes = dict(zip("NSD", site.query.shape, strict=True))
        for place in _earlier_places(Place(Axes.of(site.query.value, sizes, frame.filled), sizes), True):
            if place.axes.order == "NSND":
                batch, _, heads, _ = place.axes.pieces
                return [frame.resized(batch.size, heads.size, *frame.shape[2:]), frame]
    # The sizes that a Reshape gives empty scores may be ones that no operand can take.
    return [frame, frame.resized(*frame.filled.shape(frame.shape))]


def _at_product(matrices: Matrices, sizes: Shape, frame: Frame, stage: int) -> Place:
    """`sizes` are batch, heads, sequence and head size."""
    *leading, rows, columns = matrices.axes
    if len(leading) == 2 and stage == frame.own_stage:
        names = dict(zip(leading, "BN", strict=True))
    else:
        used = [axis for axis in leading if axis is not None]
        if used and used != list(range(used[0], used[0] + len(used))):
            raise UnprovenError
        names = dict.fromkeys(used[:1], "BN")
    names |= {rows: "S", columns: "D"}
    order = "".join(names.get(axis, "") for axis in range(len(matrices.axes)))
    named = dict(zip(STANDARD, sizes, strict=True))
    return Place(Axes.of(matrices.value, {name: named[name] for name in order}, frame.filled), named)


def _operand(matrices: Matrices, frame: Frame, stage: int, is_query: bool = False) -> Place:
    *leading, sequence, head_size = matrices.shape
    expanded, sizes = frame.fit((*leading, sequence, 1) if is_query else (*leading, 1, sequence), stage)
    if list(expanded[:-2]) != leading:
        raise UnprovenError
    return _at_product(matrices, (*sizes[:2], sizes[2 if is_query else 3], head_size), frame, stage)


def _best(places: Iterable[Place], measuring: Measuring, query: Place | None = None) -> dict[int, Place]:
    """The best place for each number of heads that share one. Only what the `query` has may be left out."""
    best: dict[int, Place] = {}
    for place in places:
        ruler, count = measuring([place.value]), place.repeats("N")
        spare = {name for name in "BN" if query and ruler.is_same([query.sizes[name]], [place.sizes[name]])}
        if "B" in place.axes.order:
            spare.discard("B")  # the batch broadcasts only as a whole
        is_whole = all(place.repeats(name) == 1 for name in STANDARD if name not in spare)
        if not place.order or not is_whole or not isinstance(count, int):
            continue
        is_better = count not in best or place.merit() > best[count].merit()
        if is_better and ruler.can_reshape(shape_of(place.value), place.shape):
            best[count] = place
    return best


def of_operands(site: Site, frame: Frame, measuring: Measuring) -> tuple[Place, Place, Place]:
    """The places of query, key and value. The last two have the same number of heads to a key."""
    query = _operand(site.query, frame, 0, is_query=True)
    key, value = _operand(site.key, frame, 0), _operand(site.value, frame, frame.last_stage)
    queries = _best(_earlier_places(query, takes_scale=True), measuring)
    keys = _best(_earlier_places(key, takes_scale=True), measuring, query)
    values = _best(_earlier_places(value, takes_scale=False), measuring, query)
    shared = keys.keys() & values.keys()
    if not queries or not shared:
        raise UnprovenError
    return queries[1], keys[max(shared)], values[max(shared)]


def of_result(site: Site, frame: Frame, sizes: Shape, ruler: Reshaper) -> Place:
    places = _later_places(_at_product(site.result, sizes, frame, frame.last_stage), ruler)
    usable = [each for each in places if each.order and ruler.can_reshape(each.shape, shape_of(each.value))]
    if not usable:
        raise UnprovenError
    return max(usable, key=Place.merit)
