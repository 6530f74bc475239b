"""Between a graph's tensors and the matrices and vectors that the loss operators take."""

from collections.abc import Mapping

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph.facts import dtype_of, known_shape, shape_of
from opfuse.core.patterns import Rows, views
from opfuse.core.rules import Declined, Replacement


def as_matrix(b: Builder, rows: Rows) -> ir.Value:
    """[rows, classes] in the narrowest exact dtype, moving data only if no earlier view is laid out so."""
    laid_out = [each.value for each in rows.trail() if each.from_end == -1]
    if laid_out:
        narrowest = [each for each in laid_out if dtype_of(each) == dtype_of(laid_out[-1])]
        return b.as_matrix(next((each for each in narrowest if len(known_shape(each)) == 2), laid_out[-1]))
    first = rows.origin()
    order = [*(axis for axis in range(len(first.shape)) if axis != first.axis), first.axis]
    return b.as_matrix(b.Transpose(first.value, perm=order))


def as_vector(b: Builder, value: ir.Value) -> ir.Value:
    """A value with one number per row as [rows], without a reshape if it came from such a vector."""
    vectors = (each for each in views.trail(value, views.reshaped) if len(shape_of(each) or ()) == 1)
    return b.as_vector(next(vectors, value))


def in_place_of(b: Builder, ruler: Ruler, vectors: Mapping[ir.Value, ir.Value]) -> Replacement | Declined:
    """Each new vector, in the shape and the dtype of the value that it replaces."""
    if not all(ruler.knows(shape_of(old)) for old in vectors):
        return Declined("the shape of the result cannot be derived from the logits or the labels")
    return {old: b.cast(ruler.reshape(new, known_shape(old)), dtype_of(old)) for old, new in vectors.items()}
