"""ONNX's label conventions for losses: ignore_index, class weights and reductions."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, INT64, LABEL_TYPES, dtype_name, dtype_of, facts_of, known_shape
from opfuse.core.inference.call import Call
from opfuse.core.rules import Declined, decline_unless_float
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS
from opfuse.custom_ops.online_max_sum import ONLINE_MAX_SUM


def decline_unless_labelled(node: ir.Node) -> Declined | None:
    """Whether a SoftmaxCrossEntropyLoss or NegativeLogLikelihoodLoss node has operands that we can take."""
    scores, labels = graphs.operand(node, 0), facts_of(graphs.operand(node, 1))
    if declined := decline_unless_float(scores, "the scores"):
        return declined
    if labels.dtype not in LABEL_TYPES:
        return Declined(f"the labels are {dtype_name(labels.dtype)}, not class indices")
    if labels.rank is None:
        return Declined("the rank of the labels is unknown", "declare it in the model's value_info")
    if labels.rank != len(known_shape(scores)) - 1 or labels.rank == 0:
        return Declined("the labels do not have one axis fewer than the scores")
    call = Call.of(node)
    if call.attribute("reduction", "mean") not in ("none", "sum", "mean"):
        return Declined("the reduction is none of 'none', 'sum' and 'mean'")
    if not isinstance(call.attribute("ignore_index", 0), int):
        return Declined("ignore_index is not an integer")
    return None


def row_losses(b: Builder, logits: ir.Value, labels: ir.Value) -> ir.Value:
    return b.fused(CROSS_ENTROPY_LOSS, *b.fused(ONLINE_MAX_SUM, logits, labels))[0]


def labelled_loss(b: Builder, node: ir.Node, losses_for: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """The result of a loss node, given a function from a vector of labels to each row's float32 loss."""
    shaped_labels, class_weights = graphs.operand(node, 1), graphs.optional_operand(node, 2)
    labels = b.as_vector(shaped_labels)
    ignored = None
    if (ignore_index := node.attributes.get_int("ignore_index")) is not None:
        if not np.iinfo(np.int32).min <= ignore_index <= np.iinfo(np.int32).max:
            labels = b.cast(labels, INT64)
        ignored = b.Equal(labels, b.like(ignore_index, labels))
        labels = b.Where(ignored, b.like(0, labels), labels)

    def zero_ignored(rows: ir.Value) -> ir.Value:
        # Not a product with 0: an ignored row may hold NaN.
        return rows if ignored is None else b.Where(ignored, b.like(0, rows), rows)

    losses = losses_for(labels)
    weights = None if class_weights is None else b.cast(b.Gather(class_weights, labels), FLOAT32)
    losses = zero_ignored(losses if weights is None else b.Mul(losses, weights))

    reduction = node.attributes.get_string("reduction", "mean")
    if reduction == "none":
        result = b.reshape_like(losses, shaped_labels)
    elif reduction == "sum":
        result = b.reduce("ReduceSum", losses, [0])
    elif weights is not None:
        result = b.Div(b.reduce("ReduceSum", losses, [0]), b.reduce("ReduceSum", zero_ignored(weights), [0]))
    elif ignored is not None:
        kept = b.reduce("ReduceSum", b.cast(b.Not(ignored), FLOAT32), [0])
        result = b.Div(b.reduce("ReduceSum", losses, [0]), kept)
    else:
        result = b.reduce("ReduceMean", losses, [0])
    return b.cast(result, dtype_of(graphs.operand(node, 0)))
