"""Shape rules for the Fourier transforms and the tables that go with them."""

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.inference.call import Call, NotKnownError, normal_axis
from opfuse.core.inference.shapes import rule

# From this opset on, DFT's axis is an input, with another default.
_AXIS_IS_INPUT = 20


def _length(call: Call, index: int) -> Dim:
    """A scalar operand that is a size."""
    try:
        [length] = call.dims(index) or []
    except NotKnownError:
        return dims.unknown()
    return length if dims.is_nonnegative(length) else dims.unknown()


def _one_side(length: Dim) -> Dim:
    return dims.divide(length, 2) + 1


@rule("HannWindow", "HammingWindow", "BlackmanWindow")
def _window(call: Call) -> Shape:
    return (_length(call, 0),)


@rule("MelWeightMatrix")
def _mel_weights(call: Call) -> Shape:
    return _one_side(_length(call, 1)), _length(call, 0)


@rule("STFT")
def _short_time(call: Call) -> Shape:
    """ONNX wants a signal of rank 3. PyTorch writes a real one without the last axis, and ONNX Runtime takes it."""
    batch, samples, *_ = call.input(0).shape or (dims.unknown(), dims.unknown())
    frame: Dim = _length(call, 3) if call.has(3) else dims.unknown()
    if call.has(2) and call.input(2).rank == 1 and not isinstance(frame, int):
        [frame] = call.shape(2)
    step = _length(call, 1)
    frames: Dim = dims.unknown()
    if dims.is_positive(step) and not dims.is_positive(frame - samples):
        frames = dims.divide(dims.maximum(samples - frame + step, 0), step)
    return batch, frames, _one_side(frame) if call.attribute("onesided", 1) else frame, 2


def _transformed_axis(call: Call) -> int | None:
    if not call.has(2):
        return (
            None if call.opset is None else call.attribute("axis", 1 if call.opset < _AXIS_IS_INPUT else -2)
        )
    elements = call.input(2).elements
    return None if elements is None or elements.dtype == object else int(elements.item())


@rule("DFT")
def _fourier(call: Call) -> Shape:
    shape, axis = list(call.shape()), _transformed_axis(call)
    is_onesided = call.attribute("onesided", 0)
    gives_reals = is_onesided and call.attribute("inverse", 0)
    if axis is None:
        keeps_sizes = not is_onesided and not call.has(1)
        shape = [size if keeps_sizes else dims.unknown() for size in shape]
    else:
        axis = normal_axis(axis, len(shape))
        default = dims.maximum(2 * (shape[axis] - 1), 0) if gives_reals else shape[axis]
        length = _length(call, 1) if call.has(1) else default
        shape[axis] = _one_side(length) if is_onesided and not gives_reals else length
    return *shape[:-1], 1 if gives_reals else 2
