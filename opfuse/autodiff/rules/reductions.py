"""Reductions, and the softmaxes, normalisations and losses that are built on them."""

import onnx_ir as ir

from opfuse.autodiff.site import NoGradientError, Site, gradient_of, wide_dtype
from opfuse.core.building.adjoints import add_in_columns, filled, only_where, sum_over, sum_to
from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph.facts import INT64, dtype_of, known_shape
from opfuse.core.inference.call import NotKnownError


@gradient_of("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSumExp")
@gradient_of("ReduceLogSum", "ReduceSumSquare", "ReduceL1", "ReduceL2")
def _reduce(b: Builder, s: Site) -> ir.Value:
    try:
        axes = s.call.reduced_axes()
    except NotKnownError:
        raise NoGradientError("its axes must be constant") from None
    x, dropped = s.x, [] if s.call.attribute("keepdims", 1) else axes
    y, dy = b.unsqueeze(s.y, dropped), b.unsqueeze(s.dy, dropped)
    match s.node.op_type.removeprefix("Reduce"):
        case "Mean" if axes:
            count = b.reduce("ReduceProd", b.Gather(b.Shape(s.own), b.constant(axes)), [0])
            dy = b.Div(dy, b.cast(count, dtype_of(dy)))
        case "LogSum":
            dy = b.Div(dy, sum_over(b, x, axes, keep=True))
        case "Max" | "Min" as kind:
            y = y if x is s.own or not axes else b.reduce(s.node.op_type, x, axes, keep=True)  # unrounded
            wins = b.cast(b.Not((b.Less if kind == "Max" else b.Greater)(x, y)), dtype_of(dy))
            return b.Mul(wins, b.Div(dy, sum_over(b, wins, axes, keep=True)))
        case "Prod" if axes:
            return b.Mul(dy, _product_of_others(b, x, axes))
        case "LogSumExp":
            return b.Mul(dy, b.Exp(b.Sub(x, y)))
        case "SumSquare":
            return b.Mul(b.Add(dy, dy), x)
        case "L1":
            return b.Mul(dy, b.Sign(x))
        case "L2":
            return b.Mul(only_where(b, b.Greater(y, s.number(0)), b.Div(dy, y)), x)
    return b.Expand(dy, Ruler(b, s.own).sizes(known_shape(s.own)))


def _product_of_others(b: Builder, x: ir.Value, axes: list[int]) -> ir.Value:
    is_zero = b.Equal(x, b.like(0, x))
    zeros, safe = b.cast(is_zero, dtype_of(x)), b.Where(is_zero, b.like(1, x), x)
    no_other_zero = b.Equal(sum_over(b, zeros, axes, keep=True), zeros)
    return only_where(b, no_other_zero, b.Div(b.reduce("ReduceProd", safe, axes, keep=True), safe))


@gradient_of("Softmax", "LogSoftmax")
def _softmax(b: Builder, s: Site) -> ir.Value:
    # Before opset 13, the axis and all after it count as one.
    axes = [s.axis(-1)] if b.opset >= 13 else list(range(s.axis(1), s.rank))
    if s.node.op_type == "LogSoftmax":
        return b.Sub(s.dy, b.Mul(b.Exp(s.y), sum_over(b, s.dy, axes, keep=True)))
    return b.Mul(s.y, b.Sub(s.dy, sum_over(b, b.Mul(s.dy, s.y), axes, keep=True)))


@gradient_of("LayerNormalization", "RMSNormalization")
def _normalisation(b: Builder, s: Site) -> ir.Value:
    axes, dy = list(range(s.axis(-1), s.rank)), s.dy

    def mean(value: ir.Value) -> ir.Value:
        return b.reduce("ReduceMean", value, axes, keep=True)

    def centred(value: ir.Value) -> ir.Value:
        return b.Sub(value, mean(value)) if s.node.op_type == "LayerNormalization" else value

    x = centred(s.x)
    deviation = b.Sqrt(b.Add(mean(b.Mul(x, x)), b.like(s.call.attribute("epsilon", 1e-5), x)))
    normalised = b.Div(x, deviation)
    if s.index:
        return sum_to(b, b.Mul(dy, normalised) if s.index == 1 else dy, s.own)
    scaled = b.Mul(dy, s.input(1))
    return b.Div(b.Sub(centred(scaled), b.Mul(normalised, mean(b.Mul(scaled, normalised)))), deviation)


@gradient_of("BatchNormalization")
def _batch_normalisation(b: Builder, s: Site) -> ir.Value:
    if s.call.attribute("training_mode") or len(s.node.outputs) > 1:
        raise NoGradientError("it is in training mode; export the model in evaluation mode")
    scale, _, mean, variance = (b.unsqueeze(s.input(each), range(1, s.rank - 1)) for each in range(1, 5))
    variance = b.Add(variance, s.setting("epsilon", 1e-5))
    of_centred = b.Div(s.dy, b.Sqrt(variance))
    of_x, of_scale = b.Mul(of_centred, scale), b.Mul(of_centred, b.Sub(s.x, mean))
    of_variance = b.Div(b.Mul(of_scale, scale), b.Mul(variance, s.number(-2)))
    terms = [of_x, of_scale, s.dy, b.Neg(of_x), of_variance][s.index]
    return sum_over(b, terms, [0, *range(2, s.rank)]) if s.index else terms


@gradient_of("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def _labelled_loss(b: Builder, s: Site) -> ir.Value:
    if s.index:
        raise NoGradientError("its class weights have no gradient rule")
    labels, dtype = b.cast(s.input(1), INT64), wide_dtype(s.own)
    counts = filled(b, 1, labels, dtype)
    if (ignore_index := s.call.attribute("ignore_index")) is not None:
        is_kept = b.Not(b.Equal(labels, b.constant(ignore_index)))
        labels, counts = only_where(b, is_kept, labels), b.cast(is_kept, dtype)
    if class_weights := s.optional(2):
        counts = b.Mul(counts, b.Gather(class_weights, labels))
    shares = b.Mul(counts, s.douts[0] or s.number(0))
    if s.call.attribute("reduction", "mean") == "mean":
        total = sum_over(b, counts, list(range(s.rank - 1)))
        shares = only_where(b, b.Not(b.Equal(counts, s.number(0))), b.Div(shares, total))
    if s.node.op_type == "NegativeLogLikelihoodLoss":
        return add_in_columns(b, filled(b, 0, s.own, dtype), labels, b.Neg(shares))
    swap = [0, s.rank - 1, *range(2, s.rank - 1), 1] if s.rank > 2 else None
    # Every opset's Softmax agrees on the last axis.
    softmax = b.Softmax(b.Transpose(s.x, perm=swap) if swap else s.x, axis=s.rank - 1)
    softmax, weights = b.Transpose(softmax, perm=swap) if swap else softmax, b.unsqueeze(shares, [1])
    if len(s.douts) < 2 or (of_logs := s.douts[1]) is None:
        return add_in_columns(b, b.Mul(softmax, weights), labels, b.Neg(shares))
    weights = b.Sub(weights, sum_over(b, of_logs, [1], keep=True))
    return add_in_columns(b, b.Add(of_logs, b.Mul(softmax, weights)), labels, b.Neg(shares))
