"""FusedLinearOnlineMaxSum: one shard of an LM head with its row statistics, so that no logits are kept."""

import numpy as np
import onnx_ir as ir

from opfuse.core import dims
from opfuse.core.builder import Builder
from opfuse.core.dims import Dim, Shape
from opfuse.core.facts import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT_TYPES,
    LABEL_TYPES,
    UINT8,
    Array,
    Facts,
    dtype_of,
)
from opfuse.core.operator import Attribute, Family, Operand, Operator, register, require
from opfuse.custom_ops import online_max_sum
from opfuse.custom_ops.online_max_sum import compute as row_statistics

MAX_HIDDEN_ON_CHIPS = 65534
_LOGITS_AT_ONCE = 1 << 22


def head_sizes(hidden: Facts, weight: Facts, bias: Facts | None) -> tuple[Dim, Dim]:
    """Checks a head's operands, and returns its numbers of rows and classes."""
    matrices = [facts.shape or (dims.unknown(), dims.unknown()) for facts in (hidden, weight)]
    require(
        {hidden.rank, weight.rank} <= {None, 2} and not dims.differ(matrices[0][1], matrices[1][1]),
        "input must be [rows, hidden] and weight [classes, hidden], "
        f"not {dims.describe(hidden.shape)} and {dims.describe(weight.shape)}",
    )
    rows, classes = matrices[0][0], matrices[1][0]
    require(classes != 0, "weight must have at least one class")
    if bias is not None:
        require(
            dims.may_equal(bias.shape, (classes,)),
            f"bias has shape {dims.describe(bias.shape)}, but weight has {classes} classes",
        )
    return rows, classes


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


def project(b: Builder, hidden: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value:
    """The float32 logits."""
    wide = [b.cast(each, FLOAT32) for each in (hidden, weight, bias) if each is not None]
    return b.Gemm(*wide, transB=1)


def _packed_bits(b: Builder, flags: ir.Value) -> ir.Value:
    padded = b.Concat(b.cast(flags, FLOAT32), b.constant([0] * 7, FLOAT32), axis=0)
    length = b.Mul(b.Div(b.Shape(padded), b.constant(8)), b.constant(8))
    octets = b.Reshape(b.Slice(padded, b.constant([0]), length), b.constant([-1, 8]))
    return b.cast(b.reduce("ReduceSum", b.Mul(octets, b.constant(2 ** np.arange(8), FLOAT32)), [1]), UINT8)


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
    owned, column = online_max_sum.locate(b, target, shard["vocab_start_index"], shard["vocab_end_index"])
    results = [
        *online_max_sum.body(b, logits, target, **shard),
        _packed_bits(b, b.Not(owned)),
        b.cast(column, dtype_of(target)),
    ]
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
    statistics = np.empty((3, rows), np.float32)
    kept = [np.empty((rows, classes), hidden.dtype)] if vocab_parallel_logits_out_flag else []
    step = max(1, _LOGITS_AT_ONCE // classes)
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


_SIXTEEN_BITS = {"T": (FLOAT16, BFLOAT16)}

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
        chips={Family.A2: _SIXTEEN_BITS, Family.A3: _SIXTEEN_BITS},
        infer=infer,
        body=body,
        compute=compute,
        min_opset=11,
        chip_limits=chip_limits,
        example=example,
        aclnn_order=(
            *("input", "weight", "target", "vocab_start_index", "vocab_end_index"),
            *("logits_max_local", "sum_exp_logits_local", "predicted_logits_local"),
            *("target_mask", "masked_target", "vocab_parallel_logits_out"),
        ),
    )
)
