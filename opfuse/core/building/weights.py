"""Rearranging stored weights without holding them in memory."""

import hashlib
import math
from collections import deque
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.inference import stored_tensor
from opfuse.core.io.blobs import Blob, DeferredTensor, FileRange, Joined, Transposed, blob_of
from opfuse.core.io.loading import DEFER_BYTES

_GLANCE_BYTES = 4096
# So few tensors are compared one by one.
_FEW = 4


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


def _layout(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _glance(tensor: ir.TensorProtocol) -> Hashable:
    blob = blob_of(tensor)
    return hashlib.sha256(blob.read(0, min(blob.length, _GLANCE_BYTES))).digest()


def fingerprint(tensor: ir.TensorProtocol) -> Hashable:
    """Equal for numeric tensors with the same dtype, shape and bits."""
    digest = hashlib.sha256()
    for chunk in blob_of(tensor).chunks():
        digest.update(chunk)
    return _layout(tensor), digest.digest()


# Ways to tell tensors apart, the cheapest first.
_KEYS = _layout, _glance, fingerprint


class _Shelf:
    """Initializers that agree in the first `depth` keys. The next key is worked out only if they are many."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self.values: deque[ir.Value] = deque()
        self._parts: dict[Hashable, _Shelf] = {}

    def candidates(self, tensor: ir.TensorProtocol) -> deque[ir.Value]:
        if self._depth == len(_KEYS) or (not self._parts and len(self.values) <= _FEW):
            return self.values
        while self.values:
            value = self.values.popleft()
            if value.is_initializer() and value.const_value is not None:
                self._part(value.const_value).values.append(value)
        return self._part(tensor).candidates(tensor)

    def _part(self, tensor: ir.TensorProtocol) -> "_Shelf":
        return self._parts.setdefault(_KEYS[self._depth](tensor), _Shelf(self._depth + 1))


class Catalogue:
    """Finds initializers by their contents, in graphs that are being rewritten."""

    def __init__(self) -> None:
        self._shelves: dict[ir.Graph, _Shelf] = {}
        self._found: dict[tuple[ir.Value, bool], ir.Value] = {}

    def add(self, value: ir.Value) -> None:
        """Take note of a new initializer."""
        if value.graph in self._shelves and stored_tensor(value) is not None:
            self._shelves[value.graph].values.append(value)

    def copy_of(self, weight: ir.Value, flipped: bool) -> ir.Value | None:
        """Another initializer that the weight's graph reads, with the very bits of the weight or its transpose."""
        stored, graph = stored_tensor(weight), weight.graph
        if stored is None or graph is None:
            return None
        if (known := self._found.get((weight, flipped))) and graphs.use_count(known):
            return known
        if graph not in self._shelves:
            self._shelves[graph] = _Shelf()
            for value in graph.initializers.values():
                self.add(value)
        tensor = transposed(stored) if flipped else stored
        candidates = self._shelves[graph].candidates(tensor)
        while candidates and not graphs.use_count(candidates[0]):
            candidates.popleft()
        for value in filter(graphs.use_count, candidates):
            other = value.const_value
            if other is not None and other is not tensor and are_equal(other, tensor):
                self._found[weight, flipped] = value
                return value
        return None
