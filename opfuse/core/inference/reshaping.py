"""Reshape's result. A computed entry of its target may be 0 or -1 in some run, with all that those mean."""

from collections.abc import Sequence

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape


def result(source: Shape | None, target: Sequence[Dim], allow_zero: bool) -> Shape:
    sizes = [size if dims.is_nonnegative(size) else None for size in target]
    if not allow_zero:
        sizes = _with_copies(source, sizes, -1 in target)
    if source is not None and sizes.count(None) == 1:
        axis = sizes.index(None)
        others = [size for size in sizes if size is not None]
        # Beside a size of 0, any size gives the same number of elements.
        if target[axis] == -1 or all(map(dims.is_positive, others)):
            sizes[axis] = _remainder(source, others, allow_zero)
    return tuple(dims.unknown() if size is None else size for size in sizes)


def _with_copies(source: Shape | None, target: list[Dim | None], has_rest: bool) -> list[Dim | None]:
    """A 0 in the target copies the source's size on that axis, and fails if there is no such axis."""
    if source is None:
        return [size if size is not None and dims.is_positive(size) else None for size in target]
    sizes = [
        size if size is None or axis >= len(source) else dims.nonzero_or(size, source[axis])
        for axis, size in enumerate(target)
    ]
    for axis, size in enumerate(target[: len(source)]):
        if size is not None and sizes[axis] not in (size, source[axis]):
            copied = [*sizes[:axis], source[axis], *sizes[axis + 1 :]]
            sizes[axis] = dims.nonzero_or(size, source[axis], _guard(size, source, copied, has_rest))
    return sizes


def _guard(size: Dim, source: Shape, copied: list[Dim | None], has_rest: bool) -> Dim:
    """What must be 0 for a run to get past the node when `size` is 0, which makes `copied` the target."""
    known = [each for each in copied if each is not None]
    if has_rest:
        # The -1 cannot be found by dividing by 0.
        return int(any(dims.is_zero_with(each, size) for each in known))
    # An empty source fits only an empty target.
    is_empty = dims.is_zero_with(dims.product(source), size)
    return dims.product(known) if is_empty and len(known) == len(copied) else 0


def _remainder(source: Shape, others: list[Dim], allow_zero: bool) -> Dim:
    # Cancelling equal dimensions first spares dividing by a sum, such as sequence + 1.
    above, below = list(source), []
    for size in others:
        if size in above:
            above.remove(size)
        else:
            below.append(size)
    usual = dims.divide(dims.product(above), dims.product(below))
    if not allow_zero or all(map(dims.is_positive, others)):
        return usual
    # ONNX forbids a -1 beside a real 0. ONNX Runtime then leaves every 0 out of the division.
    if not all(map(dims.is_positive, below)):
        total, divisor = (dims.nonzero_or(dims.product(each), dims.disputed()) for each in (source, others))
        return dims.divide(total, divisor)
    return usual if all(map(dims.is_positive, above)) else dims.nonzero_or(usual, dims.disputed())
