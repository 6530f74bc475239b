"""Shape rules for convolutions and pooling, which slide a window over each axis after the first two."""

from dataclasses import dataclass

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.inference.call import Call
from opfuse.core.inference.shapes import rule


@dataclass(frozen=True)
class _Window:
    """The window along one axis."""

    span: Dim
    stride: int
    before: int
    after: int
    # Whether the padding is whatever keeps the size, but for the stride.
    is_same: bool

    def room(self, size: Dim) -> Dim:
        """How far it can slide. Negative if it is longer than the padded input."""
        return size + self.before + self.after - self.span

    def count(self, size: Dim) -> Dim:
        """The number of its places, if it fits."""
        reach = size - 1 if self.is_same else self.room(size)
        return dims.divide(dims.maximum(reach + self.stride, 0), self.stride)

    def overhangs(self, size: Dim) -> bool:
        return size == 0 if self.is_same else dims.is_positive(-self.room(size))


def _windows(call: Call, weight: Shape = ()) -> list[_Window]:
    kernel = call.attribute("kernel_shape") or weight[2:]
    strides, dilations = (call.attribute(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    pads = call.attribute("pads") or [0, 0] * len(kernel)
    is_same = call.attribute("auto_pad", "NOTSET").startswith("SAME")
    settings = zip(kernel, dilations, strides, pads[: len(kernel)], pads[len(kernel) :], strict=True)
    return [
        _Window((size - 1) * gap + 1, stride, before, after, is_same)
        for size, gap, stride, before, after in settings
    ]


def _has_auto_pad(call: Call) -> bool:
    return bool(call.attribute("auto_pad", "NOTSET") != "NOTSET")


def _is_padded_twice(call: Call) -> bool:
    return _has_auto_pad(call) and any(call.attribute("pads", ()))


def _weight(call: Call) -> Shape:
    shape = call.input(3 if call.op_type == "QLinearConv" else 1).shape
    return shape or tuple(dims.unknown() for _ in call.shape())


def _data(call: Call, windows: list[_Window]) -> Shape:
    """The window tells the rank, even where the input does not."""
    return call.input(0).shape or tuple(dims.unknown() for _ in range(len(windows) + 2))


@rule("Conv", "ConvInteger", "QLinearConv", "DeformConv")
def _convolution(call: Call) -> Shape:
    weight = _weight(call)
    windows = _windows(call, weight)
    batch, _, *sizes = _data(call, windows)
    # A window that overhangs fails the run, so the count holds for a symbolic size too.
    counts = (
        dims.disputed() if _is_padded_twice(call) or window.overhangs(size) else window.count(size)
        for size, window in zip(sizes, windows, strict=True)
    )
    return batch, weight[0], *counts


def _spread(size: Dim, window: _Window, extra: int) -> Dim:
    if not window.is_same:
        whole = (size - 1) * window.stride + window.span + extra
        return dims.maximum(whole - window.before - window.after, 0)
    # A window shorter than the stride would need negative padding.
    is_plain = not extra and dims.is_nonnegative(window.span - window.stride)
    return size * window.stride if is_plain else dims.disputed()


@rule("ConvTranspose")
def _transposed(call: Call) -> Shape:
    weight = _weight(call)
    windows = _windows(call, weight)
    batch, _, *sizes = _data(call, windows)
    extras = call.attribute("output_padding") or [0] * len(sizes)
    is_disputed = _is_padded_twice(call) or call.attribute("output_shape")
    spread = (
        dims.disputed() if is_disputed else _spread(*each)
        for each in zip(sizes, windows, extras, strict=True)
    )
    return batch, weight[1] * call.attribute("group", 1), *spread


def _pooled(size: Dim, window: _Window, rounds_up: bool) -> Dim:
    if window.overhangs(size):
        return dims.disputed()
    room = window.room(size)
    if rounds_up and isinstance(room, int) and isinstance(size, int):
        last = -(-room // window.stride)
        # A last window that would start in the padding is dropped.
        return last + (last * window.stride < size + window.before)
    if not rounds_up and (window.is_same or window.stride == 1 or dims.is_nonnegative(room)):
        return window.count(size)
    # Unlike a convolution, it runs if the window overhangs, and runtimes then round differently.
    return dims.decided_by(size, ("pooling", window, rounds_up))


@rule("MaxPool", "AveragePool", "LpPool")
def _pooling(call: Call) -> list[Shape]:
    windows, rounds_up = _windows(call), bool(call.attribute("ceil_mode"))
    batch, channels, *sizes = _data(call, windows)
    is_dilated = any(gap != 1 for gap in call.attribute("dilations", ()))
    is_disputed = _is_padded_twice(call) or (_has_auto_pad(call) and (is_dilated or rounds_up))
    counts = [
        dims.disputed() if is_disputed else _pooled(size, window, rounds_up)
        for size, window in zip(sizes, windows, strict=True)
    ]
    return [(batch, channels, *counts)] * call.output_count
