"""FusedLinearOnlineMaxSum: one shard of an LM head with its row statistics, so that no logits are kept."""

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import add_in_columns, filled, only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import (
    FLOAT32,
    FLOAT_TYPES,
    LABEL_TYPES,
    UINT8,
    Array,
    Facts,
    dtype_of,
)
from opfuse.core.operators.operator import Attribute, FusedNode, Operand, Operator, register, require
from opfuse.core.operators.shifts import Drift, ShiftRule
from opfuse.custom_ops import _statistics, online_max_sum
from opfuse.custom_ops._head import HEAD_CHIPS, LOGITS_AT_ONCE, through_head
from opfuse.custom_ops._head import WIDENED_HEAD as WIDENED_HEAD
from opfuse.custom_ops._head import head_sizes as head_sizes
from opfuse.custom_ops._head import project as project
from opfuse.custom_ops._statistics.labels import checked_labels as checked_labels
from opfuse.custom_ops._statistics.labels import locate, owns_every_label
from opfuse.custom_ops.linear_cross_entropy_loss_grad import LINEAR_CROSS_ENTROPY_LOSS_GRAD
from opfuse.custom_ops.online_max_sum import compute as row_statistics

MAX_HIDDEN_ON_CHIPS = 65534
_STATISTIC_COUNT = len(_statistics.STATISTICS)


def infer(
    hidden: Facts,
    weight: Facts,
    target: Facts,
    bias: Facts | None,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    vocab_parallel_logits_out_flag: bool,
) -> list[Shape]:
    start, end = vocab_start_index, vocab_end_index
    require(0 <= start <= end, f"the vocabulary range {start} to {end} is not valid")
    rows, classes = head_sizes(hidden, weight, bias)
    require(
        dims.may_equal(target.shape, (rows,)),
        f"target has shape {dims.describe(target.shape)}, but input has {rows} rows",
    )
    require(
        not isinstance(classes, int) or end - start <= classes,
        f"the vocabulary range is longer than the {classes} rows of weight",
    )
    shapes: list[Shape] = [(rows,), (rows,), (rows,), (dims.divide(rows + 7, 8),), (rows,)]
    return [*shapes, (rows, classes)] if vocab_parallel_logits_out_flag else shapes


def chip_limits(hidden: Facts, *_: Facts | None, **__: int) -> None:
    size = hidden.shape[1] if hidden.shape else None
    require(
        not isinstance(size, int) or size <= MAX_HIDDEN_ON_CHIPS,
        f"the hidden size is {MAX_HIDDEN_ON_CHIPS} at most",
    )


def _packed_bits(b: Builder, flags: ir.Value) -> ir.Value:
    padded = b.Concat(b.cast(flags, FLOAT32), b.constant([0] * 7, FLOAT32), axis=0)
    length = b.Mul(b.Div(b.Shape(padded), b.constant(8)), b.constant(8))
    octets = b.Reshape(b.Slice(padded, b.constant([0]), length), b.constant([-1, 8]))
    return b.cast(b.reduce("ReduceSum", b.Mul(octets, b.constant(2 ** np.arange(8), FLOAT32)), [1]), UINT8)


def mask_and_column(
    b: Builder, target: ir.Value, *, vocab_start_index: int, vocab_end_index: int
) -> list[ir.Value]:
    """The outputs target_mask and masked_target."""
    owned, column = locate(b, target, vocab_start_index, vocab_end_index)
    return [_packed_bits(b, b.Not(owned)), b.cast(column, dtype_of(target))]


def body(
    b: Builder,
    hidden: ir.Value,
    weight: ir.Value,
    target: ir.Value,
    bias: ir.Value | None,
    *,
    vocab_parallel_logits_out_flag: bool,
    **shard: int,
) -> list[ir.Value]:
    logits = project(b, hidden, weight, bias)
    results = [*online_max_sum.body(b, logits, target, **shard), *mask_and_column(b, target, **shard)]
    return [*results, b.cast(logits, dtype_of(hidden))] if vocab_parallel_logits_out_flag else results


def compute(
    hidden: Array,
    weight: Array,
    target: Array,
    bias: Array | None,
    *,
    vocab_parallel_logits_out_flag: bool,
    **shard: int,
) -> list[Array]:
    rows, classes = len(hidden), len(weight)
    columns = weight.astype(np.float32, copy=False).T
    statistics = np.empty((_STATISTIC_COUNT, rows), np.float32)
    kept = [np.empty((rows, classes), hidden.dtype)] if vocab_parallel_logits_out_flag else []
    step = max(1, LOGITS_AT_ONCE // classes)
    for first in range(0, rows, step):
        part = slice(first, first + step)
        logits = hidden[part].astype(np.float32) @ columns
        if bias is not None:
            logits += bias.astype(np.float32)
        statistics[:, part] = row_statistics(logits, target[part], **shard)
        for output in kept:
            output[part] = logits
    labels = target.astype(np.int64)
    outside = (labels < shard["vocab_start_index"]) | (labels >= shard["vocab_end_index"])
    local = np.where(outside, 0, labels - shard["vocab_start_index"]).astype(target.dtype)
    return [*statistics, np.packbits(outside, bitorder="little"), local, *kept]


def bprop(
    b: Builder,
    hidden: ir.Value,
    weight: ir.Value,
    target: ir.Value,
    bias: ir.Value | None,
    out: list[ir.Value],
    dout: list[ir.Value | None],
    *,
    max_cancels: bool = False,
    **shard: int,
) -> list[ir.Value | None]:
    """`max_cancels` says that the result is proven not to depend on the shift; only then are no logits held."""
    maximum, total, _, _, column, _ = out
    of_max, of_total, of_predicted = (each or filled(b, 0, total, FLOAT32) for each in dout[:3])
    owned, _ = locate(b, target, shard["vocab_start_index"], shard["vocab_end_index"])
    # The operator gives (exp(logits - max) / sum - one-hot) * grad. For a plain loss, these are its own grad and sum.
    has_no_target = b.Equal(of_predicted, b.like(0, total))
    grad = b.Where(has_no_target, of_total, b.Neg(of_predicted))
    divisor = b.Where(has_no_target, b.like(1, total), b.Div(grad, of_total))
    operands = (
        b.Or(has_no_target, b.Not(owned)),
        column,
        _statistics.shift_for(b, maximum),
        divisor,
        None,
        bias,
    )
    results = list(b.fused(LINEAR_CROSS_ENTROPY_LOSS_GRAD, grad, hidden, weight, *operands))

    of_logits = dout[5] and b.cast(dout[5], FLOAT32)
    if not max_cancels:
        logits = project(b, hidden, weight, bias)
        share = online_max_sum.gradient_of_max(
            b, total, [of_max, of_total, only_where(b, owned, of_predicted)]
        )
        largest = b.ArgMax(logits, axis=1, keepdims=0)
        of_logits = add_in_columns(b, of_logits or filled(b, 0, logits, FLOAT32), largest, share)
    if of_logits is not None:
        parts = zip(results, through_head(b, of_logits, hidden, weight), strict=False)
        results = [b.cast(b.Add(b.cast(fused, FLOAT32), rest), dtype_of(hidden)) for fused, rest in parts]
    return [results[0], results[1], None, bias and results[2]]


def drifts(fused: FusedNode) -> list[Drift | None]:
    start, end = fused.attributes["vocab_start_index"], fused.attributes["vocab_end_index"]
    return _statistics.drifts(owns_every_label(graphs.operand(fused.node, 2), start, end))


def example(
    random: np.random.Generator, hidden: Array, weight: Array, target: Array, bias: Array | None, **shard: int
) -> tuple[list[Array | None], dict[str, int]]:
    # Whole bytes of target_mask, since its padding bits are not defined.
    rows = -(-len(hidden) // 8) * 8
    hidden = (random.standard_normal((rows, hidden.shape[1])) / hidden.shape[1] ** 0.5).astype(hidden.dtype)
    start = shard["vocab_start_index"]
    end = min(shard["vocab_end_index"], start + len(weight))
    target = random.integers(start - 1, end + 1, rows).clip(0).astype(target.dtype)
    attributes = {**shard, "vocab_end_index": end, "vocab_parallel_logits_out_flag": True}
    return [hidden, weight, target, bias], attributes


LINEAR_ONLINE_MAX_SUM = register(
    Operator(
        name="FusedLinearOnlineMaxSum",
        summary="OnlineMaxSum of input @ weight.T + bias, without holding those logits",
        inputs=(
            Operand("input", "T"),
            Operand("weight", "T"),
            Operand("target", "I"),
            Operand("bias", "T", optional=True, cpu_only=True),
        ),
        outputs=(
            Operand("logits_max_local", FLOAT32),
            Operand("sum_exp_logits_local", FLOAT32),
            Operand("predicted_logits_local", FLOAT32),
            Operand("target_mask", UINT8),
            Operand("masked_target", "I"),
            Operand("vocab_parallel_logits_out", "T", optional=True),
        ),
        attributes=(
            Attribute("vocab_start_index", 0, required=True),
            Attribute("vocab_end_index", 0, required=True),
            Attribute("vocab_parallel_logits_out_flag", False),
        ),
        types={"T": FLOAT_TYPES, "I": LABEL_TYPES},
        chips=HEAD_CHIPS,
        infer=infer,
        body=body,
        compute=compute,
        bprop=bprop,
        built_in=True,
        min_opset=11,
        shift=ShiftRule(starts=drifts, cost="holds its logits"),
        chip_limits=chip_limits,
        example=example,
        aclnn_order=(
            *("input", "weight", "target", "vocab_start_index", "vocab_end_index"),
            *("logits_max_local", "sum_exp_logits_local", "predicted_logits_local"),
            *("target_mask", "masked_target", "vocab_parallel_logits_out"),
        ),
    )
)
