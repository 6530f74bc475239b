"""The sizes at which a chip's limits must hold."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from opfuse.ascend.tensors import DYNAMIC, Size
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import Facts
from opfuse.core.inference import interface

# Stands for a size that nothing bounds. It is beyond every chip's limits.
UNBOUNDED = 2**40

# A number for each named or unknown size.
Point = dict[Dim, int]


def _free_sizes(dim: Dim) -> Iterator[Dim]:
    kind, operands = dims.parts(dim)
    if not operands and kind != "number":
        yield dim
    for operand in operands:
        yield from _free_sizes(operand)


def facts_at(point: Point, facts: Facts | None) -> Facts | None:
    if facts is None or facts.shape is None:
        return facts
    return Facts(facts.dtype, tuple(dims.evaluate(dim, point.__getitem__) for dim in facts.shape))


class Extents:
    """Every gear is tried, and both ends of a range."""

    def __init__(self, model: ir.Model, sizes: Mapping[str, Size]) -> None:
        self._sizes = {name: sizes.get(name, (1, DYNAMIC)) for name in interface.dimension_names(model)}

    def _choices(self, free: Dim) -> Sequence[int]:
        size = self._sizes.get(dims.handle_of(free) or "", (0, DYNAMIC))
        if isinstance(size, int):
            return [size]
        return [UNBOUNDED if each == DYNAMIC else each for each in size]

    def points(self, dimensions: Iterable[Dim]) -> Iterator[Point]:
        """Each combination of the sizes that these dimensions depend on."""
        free = sorted({each for dim in dimensions for each in _free_sizes(dim)}, key=repr)
        for chosen in itertools.product(*map(self._choices, free)):
            yield dict(zip(free, chosen, strict=True))

    def bounds(self, dim: Dim) -> tuple[int, int]:
        values = [dims.evaluate(dim, point.__getitem__) for point in self.points([dim])]
        return min(values), max(values)

    def describe(self, point: Point) -> str:
        """As the start of a sentence about a limit that does not hold there."""
        named = {dims.handle_of(free) or "": size for free, size in point.items()}
        if not named.keys() <= self._sizes.keys():
            return "with a size that only a run tells"
        if unbounded := sorted(name for name, size in named.items() if size == UNBOUNDED):
            return f"without an upper bound on {' and '.join(unbounded)} from --dim"
        return "at " + ", ".join(f"{name}={size}" for name, size in sorted(named.items()))
