"""Sizes that are known not to be 0, and what they say about other sizes.

A Reshape reads a computed 0 as "copy the input's size", so inference often knows only `dims.nonzero_or`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape

_OPERATIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "sum": operator.add,
    "product": operator.mul,
    "divide": lambda a, b: dims.divide(a, b) if b != 0 else dims.unknown(),
    "min": dims.minimum,
    "max": dims.maximum,
    "broadcast": lambda a, b: dims.unknown() if _clash(a, b) else dims.broadcast((a,), (b,))[0],
}


def _clash(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b)


class Nonzero:
    """The runs in which none of `sizes` is 0. `related` are further sizes of those runs, to learn from."""

    def __init__(self, sizes: Iterable[Dim] = (), related: Iterable[Dim] = ()) -> None:
        self._sizes: set[Dim] = {size for size in sizes if not isinstance(size, int)}
        self._related = set(related)
        self._plain: dict[Dim, Dim] = {}
        count = 0
        while count != len(self._sizes):
            count = len(self._sizes)
            self._plain.clear()
            self.shape([*self._sizes, *self._related])

    def also(self, sizes: Iterable[Dim]) -> Nonzero:
        return Nonzero([*self._sizes, *sizes], self._related)

    def includes(self, size: Dim) -> bool:
        return dims.any_zero_with(self._sizes, size)

    def size(self, dim: Dim) -> Dim:
        """The dimension, without the stand-ins for sizes that are not 0 here."""
        if dim not in self._plain:
            self._plain[dim] = self._simplified(dim)
        return self._plain[dim]

    def _simplified(self, dim: Dim) -> Dim:
        kind, operands = dims.parts(dim)
        if kind == "or":
            size, _, guard = operands
            if not self.includes(size) and not self.includes(guard):
                return dim
            self._sizes.add(size)
            return self.size(size)
        plain = self.shape(operands)
        return dim if list(plain) == operands else functools.reduce(_OPERATIONS[kind], plain)

    def shape(self, shape: Iterable[Dim]) -> Shape:
        return tuple(map(self.size, shape))

    def hold_as_many(self, first: Sequence[Dim], second: Sequence[Dim]) -> bool:
        """Whether the two shapes have the same number of elements, also where one of them is empty."""
        if [size for size in first if size != 1] == [size for size in second if size != 1]:
            return True
        cases = self.also(first), self.also(second)
        return all(dims.product(case.shape(first)) == dims.product(case.shape(second)) for case in cases)
