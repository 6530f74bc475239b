"""Rearranging stored weights without holding them in memory."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.inference import stored_tensor
from opfuse.core.io.blobs import Blob, DeferredTensor, FileRange, Joined, Transposed, blob_of
from opfuse.core.io.loading import DEFER_BYTES

_GLANCE_BYTES = 4096


def _deferred(blob: Blob, dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    lazy = DeferredTensor(blob, dtype, ir.Shape(shape))
    return lazy if blob.length >= DEFER_BYTES else ir.Tensor(lazy.numpy())


def transposed(matrix: ir.TensorProtocol) -> ir.TensorProtocol:
    rows, columns = matrix.shape.numpy()
    return _deferred(Transposed(blob_of(matrix), rows, columns), matrix.dtype, [columns, rows])


def reshaped(tensor: ir.TensorProtocol, shape: Sequence[int]) -> ir.TensorProtocol:
    return _deferred(blob_of(tensor), tensor.dtype, shape)


def sliced(tensor: ir.TensorProtocol, axis: int, span: range) -> ir.TensorProtocol:
    shape = list(tensor.shape.numpy())
    step = math.prod(shape[axis + 1 :]) * int(tensor.dtype.itemsize)
    blob = Joined([(blob_of(tensor), range(span.start * step, span.stop * step))], math.prod(shape[:axis]))
    return _deferred(blob, tensor.dtype, [*shape[:axis], len(span), *shape[axis + 1 :]])


def concatenated(tensors: Sequence[ir.TensorProtocol], axis: int) -> ir.TensorProtocol:
    shape = list(tensors[0].shape.numpy())
    shape[axis], rows = sum(each.shape.numpy()[axis] for each in tensors), math.prod(shape[:axis])
    parts = [(blob, range(blob.length // max(rows, 1))) for blob in map(blob_of, tensors)]
    return _deferred(Joined(parts, rows), tensors[0].dtype, shape)


def are_equal(left: ir.TensorProtocol, right: ir.TensorProtocol) -> bool:
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    if left.dtype.is_string():
        return bool((left.numpy() == right.numpy()).all())
    a, b = blob_of(left), blob_of(right)
    if isinstance(a, FileRange) and isinstance(b, FileRange) and a.is_same_place(b):
        return True
    glance = min(a.length, _GLANCE_BYTES)
    return a.read(0, glance) == b.read(0, glance) and all(
        x == y for x, y in zip(a.chunks(), b.chunks(), strict=True)
    )


def stored_copy(tensor: ir.TensorProtocol, graph: ir.Graph) -> ir.Value | None:
    """Another initializer that the graph reads, with the tensor's very bits."""
    for value in graph.initializers.values():
        other = stored_tensor(value)
        if other is not None and other is not tensor and value.uses() and are_equal(other, tensor):
            return value
    return None
