"""Turns symbolic dimensions back into run-time values, by measuring tensors that have them."""

import functools
from collections.abc import Iterable

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import known_shape, shape_of


class Ruler:
    """Builds shapes from the dimensions of `sources`, and from products of neighbouring ones."""

    def __init__(self, b: Builder, *sources: ir.Value) -> None:
        self._b = b
        self._sources = [source for source in sources if shape_of(source) is not None]
        self._measured: dict[ir.Value, ir.Value] = {}
        self._built: dict[Shape, ir.Value] = {}

    @functools.cached_property
    def _places(self) -> dict[Dim, tuple[ir.Value, range]]:
        places: dict[Dim, tuple[ir.Value, range]] = {}
        for length in range(1, 1 + max((len(known_shape(each)) for each in self._sources), default=0)):
            for source in self._sources:
                shape = known_shape(source)
                for start in range(len(shape) - length + 1):
                    run = range(start, start + length)
                    places.setdefault(dims.product(shape[run.start : run.stop]), (source, run))
        return places

    def knows(self, shape: Shape | None) -> bool:
        return shape is not None and all(isinstance(dim, int) or dim in self._places for dim in shape)

    def _shape(self, source: ir.Value) -> ir.Value:
        if source not in self._measured:
            self._measured[source] = self._b.Shape(source)
        return self._measured[source]

    def _size(self, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return self._b.constant([dim])
        source, run = self._places[dim]
        factors = self._b.Gather(self._shape(source), self._b.constant(run))
        return factors if len(run) == 1 else self._b.reduce("ReduceProd", factors, [0], keep=True)

    def sizes(self, shape: Shape) -> ir.Value:
        """The shape as an int64 vector."""
        if (ints := dims.as_ints(shape)) is not None:
            return self._b.constant(ints)
        if model := next((each for each in self._sources if shape_of(each) == shape), None):
            return self._shape(model)
        if shape not in self._built:
            parts = [self._size(dim) for dim in shape]
            self._built[shape] = parts[0] if len(parts) == 1 else self._b.Concat(*parts, axis=0)
        return self._built[shape]

    def reshape(self, x: ir.Value, shape: Shape) -> ir.Value:
        if shape_of(x) == shape:
            return x
        if shape and shape[-1] == 1 and len(shape) > 1:
            return self._b.unsqueeze(self.reshape(x, shape[:-1]), [len(shape) - 1])
        return self._b.reshape(x, self.sizes(shape), shape)

    def for_shape_readers(self, values: Iterable[ir.Value]) -> dict[ir.Value, ir.Value]:
        """Replacements for the Shape nodes that would keep these values alive."""
        replacement = {}
        for value in values:
            for reader in value.consumers():
                if graphs.is_op(reader, "Shape") and reader.graph is value.graph and shape_of(value):
                    span = slice(reader.attributes.get_int("start"), reader.attributes.get_int("end"))
                    if self.knows(wanted := known_shape(value)[span]):
                        replacement[reader.outputs[0]] = self.sizes(wanted)
        return replacement
