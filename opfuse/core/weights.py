"""Rearranging stored weights without holding them in memory."""

import onnx_ir as ir

from opfuse.core.inference import stored_tensor
from opfuse.core.io.blobs import Blob, DeferredTensor, Transposed, blob_of
from opfuse.core.io.loading import DEFER_BYTES

_GLANCE_BYTES = 4096


def transposed(matrix: ir.TensorProtocol) -> ir.TensorProtocol:
    rows, columns = matrix.shape.numpy()
    lazy = DeferredTensor(Transposed(blob_of(matrix), rows, columns), matrix.dtype, ir.Shape([columns, rows]))
    return lazy if matrix.nbytes >= DEFER_BYTES else ir.Tensor(lazy.numpy())


def _same_bytes(a: Blob, b: Blob) -> bool:
    glance = min(a.length, _GLANCE_BYTES)
    return a.read(0, glance) == b.read(0, glance) and all(
        left == right for left, right in zip(a.chunks(), b.chunks(), strict=True)
    )


def stored_copy(tensor: ir.TensorProtocol, graph: ir.Graph) -> ir.Value | None:
    """Another initializer that the graph reads, with the tensor's very bits."""
    for value in graph.initializers.values():
        other = stored_tensor(value)
        if other is None or other is tensor or not value.uses():
            continue
        if (other.dtype, other.shape) == (tensor.dtype, tensor.shape) and _same_bytes(
            blob_of(other), blob_of(tensor)
        ):
            return value
    return None
