"""FusedLinearOnlineMaxSum: one shard of an LM head with its row statistics, so that no logits are kept."""

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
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
from opfuse.core.operators.operator import (
    Attribute,
    Case,
    Indices,
    Operand,
    Operator,
    register,
    require,
)
from opfuse.core.operators.shifts import ShiftRule
from opfuse.custom_ops import _statistics, online_max_sum
from opfuse.custom_ops._head import HEAD_CHIPS, LOGITS_AT_ONCE
from opfuse.custom_ops._head import head_sizes as head_sizes
from opfuse.custom_ops._head import project as project
from opfuse.custom_ops._statistics.labels import checked_labels as checked_labels
from opfuse.custom_ops._statistics.labels import locate
from opfuse.custom_ops._statistics.labels import owns_every_label as owns_every_label
from opfuse.custom_ops.linear_online_max_sum import ascend, cpu, gradient
from opfuse.custom_ops.online_max_sum import compute as row_statistics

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


def indices(*_: Facts | None, **shard: int) -> list[Indices | None]:
    return [None, None, Indices(owned=range(shard["vocab_start_index"], shard["vocab_end_index"])), None]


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
        bprop=gradient.bprop,
        built_in=True,
        min_opset=11,
        shift=ShiftRule(starts=gradient.drifts, cost="holds its logits"),
        chip_limits=ascend.chip_limits,
        example=example,
        aclnn_order=ascend.ACLNN_ORDER,
        tiling=ascend.plan,
        cpu_objection=cpu.objection,
        plain_nodes=cpu.plain_nodes,
        indices=indices,
        eager_order=(
            *("input", "weight", "target", "vocab_start_index", "vocab_end_index"),
            *("vocab_parallel_logits_out_flag", "bias"),
        ),
        cases=(Case([(8, 3), (5, 3), (8,), (5,)], {"vocab_start_index": 1, "vocab_end_index": 5}),),
    )
)
