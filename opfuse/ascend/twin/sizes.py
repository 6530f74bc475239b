"""The shapes to try: a call's own, and its pattern of broadcasting with awkward sizes."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opfuse.ascend.twin.project import Call

# Around a block (8 floats, 16 halves or 32 bytes), a Compare (64 or 128), and the number of cores.
_SMALL = 1, 2, 7, 8, 17, 32, 33, 64, 127, 129, 256, 1001
_OUTER = 1, 2, 3, 5
# Enough for a tile on each of 48 cores, and for several tiles on each of a few.
_MANY, _SEVERAL_TILES, _FEW_CORES = 400_009, 150_001, 2
# Many of Ascend C's parameters have 16 bits, and a kernel may keep a position in one.
_BEYOND_16_BITS = 70_001
_MAX_OWN_ELEMENTS = 1 << 20
_DYNAMIC_SIZE = 3

Shapes = tuple[tuple[int, ...], ...]
# For each output, the inputs that it depends on.
Sources = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Case:
    shapes: Shapes
    cores: int


def _labels(call: Call) -> dict[int, list[int | str]]:
    """The distinct sizes other than 1 on each axis that has one. Axes count from the end."""
    labels: dict[int, list[int | str]] = {}
    for axis in range(-max(map(len, call)), 0):
        if sizes := [shape[axis] for shape in call if len(shape) >= -axis and shape[axis] != 1]:
            labels[axis] = list(dict.fromkeys(sizes))
    return labels


def _pattern(call: Call) -> Call:
    """What calls that differ only in their sizes have in common."""
    labels = _labels(call)
    return tuple(
        tuple(
            1 if size == 1 else str(labels[axis].index(size)) for axis, size in enumerate(shape, -len(shape))
        )
        for shape in call
    )


def _resized(call: Call, sizes: dict[int, int], ones: Sequence[tuple[int, int | str]] = ()) -> Shapes:
    return tuple(
        tuple(
            1 if size == 1 or (axis, size) in ones else sizes[axis]
            for axis, size in enumerate(shape, -len(shape))
        )
        for shape in call
    )


def _own(call: Call) -> Shapes:
    """A dynamic size takes the fixed size that it meets, if there is one."""
    fixed = {
        axis: next((each for each in labels if isinstance(each, int)), _DYNAMIC_SIZE)
        for axis, labels in _labels(call).items()
    }
    return tuple(
        tuple(size if isinstance(size, int) else fixed[axis] for axis, size in enumerate(shape, -len(shape)))
        for shape in call
    )


def _awkward(call: Call, sources: Sources, cores: int) -> Iterator[Case]:
    labels, rng = _labels(call), random.Random(0)
    axes = list(labels)
    if not axes:
        return
    *outer, last = axes

    def small(fixed: dict[int, int], total: int = 20_000) -> dict[int, int]:
        sizes = dict(fixed)
        for axis in rng.sample(axes, len(axes)):
            room = max(1, total // max(1, math.prod(sizes.values())))
            sizes.setdefault(axis, min(rng.choice(_OUTER), room))
        return sizes

    def filled(axis: int, total: int, fixed: dict[int, int]) -> Shapes:
        """This axis takes what the others leave of the total."""
        sizes = small(dict.fromkeys(axes[-3:], 3) | fixed | {axis: 1}, total // 64)
        return _resized(call, sizes | {axis: max(2, total // math.prod(sizes.values())) | 1})

    yield Case(_resized(call, dict.fromkeys(axes, 1)), cores)
    for size in _SMALL:
        yield Case(_resized(call, small({last: size})), cores)
    for axis in axes:
        yield Case(_resized(call, small({axis: 0})), cores)
        yield Case(_resized(call, small(dict.fromkeys(axes[-4:], 3) | {axis: 1})), cores)
        yield Case(_resized(call, small({last: 9} | {axis: cores + 1})), cores)
        # Sizes that may differ on one axis broadcast when one of them is 1.
        for label, size in itertools.product(labels[axis] if len(labels[axis]) > 1 else (), (5, 67)):
            yield Case(_resized(call, small({last: 19} | {axis: size}), [(axis, label)]), cores)

    few = min(cores, _FEW_CORES)
    yield Case(filled(last, _SEVERAL_TILES, {}), few)
    # Where every input has the same shape, the outer sizes add nothing new.
    if outer and len(set(call)) > 1:
        yield Case(filled(outer[-1], _SEVERAL_TILES // 4, {last: 3}), few)
        yield Case(filled(outer[0], _SEVERAL_TILES, {last: 77}), few)
        yield Case(filled(outer[-1], _SEVERAL_TILES, {last: 1024}), few)
        yield Case(_resized(call, dict.fromkeys(axes, 1) | {outer[-1]: 2, last: _BEYOND_16_BITS}), few)
    # An output that lacks the last axis needs several tiles too.
    for inputs in sources:
        if (axis := max(_labels(tuple(call[each] for each in inputs)), default=last)) != last:
            yield Case(_resized(call, dict.fromkeys(axes, 1) | {axis: _SEVERAL_TILES // 2 | 1, last: 2}), few)
    yield Case(filled(outer[-1], _MANY, {last: 1531}) if outer else filled(last, _MANY, {}), cores)


def _elements(case: Case) -> int:
    longest = itertools.zip_longest(*(reversed(each) for each in case.shapes), fillvalue=1)
    return math.prod(map(max, longest))


def cases(calls: Sequence[Call], sources: Sources, cores: int) -> list[Case]:
    """The smallest come first, since a fault is easiest to read there."""
    own = [Case(_own(call), cores) for call in calls]
    found = [each for each in own if _elements(each) <= _MAX_OWN_ELEMENTS]
    for pattern in dict.fromkeys(map(_pattern, calls)):
        found += _awkward(pattern, sources, cores)
    return sorted(dict.fromkeys(found), key=_elements)
