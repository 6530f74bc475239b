"""OnlineMaxSum: each row's maximum, sum of exponentials and target logit.

With a vocabulary range, the logits are one shard, and a target outside the range gives 0. Without one,
they are the whole vocabulary: a negative target counts from the end, and one out of range is an error.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import add_in_columns, filled, only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, INT64, LABEL_TYPES, Array, Facts, dtype_of
from opfuse.core.operators.operator import (
    Attribute,
    IllegalOperandsError,
    Operand,
    Operator,
    register,
    require,
)
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS

WHOLE_VOCABULARY = -1

# Subtracted from a row that is all -inf, so that it has a sum of 0 and merges with other shards.
_LOWEST = float(np.finfo(np.float32).min)
_BLOCK_ELEMENTS = 1 << 17


def infer(logits: Facts, target: Facts, *, vocab_start_index: int, vocab_end_index: int) -> list[Shape]:
    start, end = vocab_start_index, vocab_end_index
    require(
        start == 0 if end == WHOLE_VOCABULARY else 0 <= start <= end,
        f"the vocabulary range {start} to {end} is not valid",
    )
    require(logits.rank in (None, 2), f"logits must have rank 2, not shape {dims.describe(logits.shape)}")
    rows, width = logits.shape or (dims.unknown(), dims.unknown())
    require(
        dims.may_equal(target.shape, (rows,)),
        f"target has shape {dims.describe(target.shape)}, but logits has {rows} rows",
    )
    if isinstance(width, int):
        require(width > 0, "logits must have at least one class")
        require(end - start <= width, f"the vocabulary range is longer than the {width} columns of logits")
    return [(rows,)] * 3


def locate(b: Builder, target: ir.Value, start: int, end: int) -> tuple[ir.Value, ir.Value]:
    """Whether each target lies in the shard, and its int64 column there, or else 0."""
    target, first = b.cast(target, INT64), b.constant(start)
    owned = b.And(b.Not(b.Less(target, first)), b.Less(target, b.constant(end)))
    return owned, b.Where(owned, b.Sub(target, first), b.constant(0))


def body(
    b: Builder, logits: ir.Value, target: ir.Value, *, vocab_start_index: int, vocab_end_index: int
) -> list[ir.Value]:
    logits = b.cast(logits, FLOAT32)
    maximum = b.reduce("ReduceMax", logits, [1])
    shifted = b.Sub(logits, b.unsqueeze(shift_for(b, maximum), [1]))
    total = b.reduce("ReduceSum", b.Exp(shifted), [1])

    def pick(column: ir.Value) -> ir.Value:
        return b.squeeze(b.GatherElements(shifted, b.unsqueeze(column, [1]), axis=1), [1])

    if vocab_end_index == WHOLE_VOCABULARY:
        return [maximum, total, pick(target)]
    owned, column = locate(b, target, vocab_start_index, vocab_end_index)
    return [maximum, total, only_where(b, owned, pick(column))]


def compute(logits: Array, target: Array, *, vocab_start_index: int, vocab_end_index: int) -> list[Array]:
    rows, width = logits.shape
    target = target.astype(np.int64)
    if vocab_end_index == WHOLE_VOCABULARY:
        owned = (target >= -width) & (target < width)
        if not owned.all():
            row = int(np.argmin(owned))
            raise IllegalOperandsError(
                f"label {target[row]} in row {row} is out of range for {width} classes"
            )
    else:
        owned = (target >= vocab_start_index) & (target < vocab_end_index)

    maximum, total, predicted = np.zeros((3, rows), np.float32)
    step = max(1, _BLOCK_ELEMENTS // width)
    for first in range(0, rows, step):
        part = slice(first, first + step)
        block = logits[part].astype(np.float32, order="C")
        maximum[part] = block.max(axis=1)
        block -= np.maximum(maximum[part], _LOWEST)[:, None]
        predicted[part][owned[part]] = block[owned[part], target[part][owned[part]] - vocab_start_index]
        total[part] = np.exp(block, out=block).sum(axis=1)
    return [maximum, total, predicted]


def shift_for(b: Builder, maximum: ir.Value) -> ir.Value:
    """What is subtracted from each row."""
    return b.Max(maximum, b.like(_LOWEST, maximum))


def gradient_of_max(b: Builder, total: ir.Value, dout: Sequence[ir.Value]) -> ir.Value:
    """What falls to each row's largest logit: its own share, less that of all it is subtracted from."""
    of_max, of_total, of_predicted = dout
    return b.Sub(b.Sub(of_max, b.Mul(of_total, total)), of_predicted)


def bprop(
    b: Builder,
    logits: ir.Value,
    target: ir.Value,
    out: list[ir.Value],
    dout: list[ir.Value | None],
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    max_cancels: bool = False,
) -> list[ir.Value | None]:
    """Softmax minus one-hot. `max_cancels` says that the result is proven not to depend on the shift."""
    maximum, total, _ = out
    of_max, of_total, of_predicted = (each or filled(b, 0, total, FLOAT32) for each in dout)
    column = b.cast(target, INT64)
    if vocab_end_index != WHOLE_VOCABULARY:
        owned, column = locate(b, target, vocab_start_index, vocab_end_index)
        of_predicted = only_where(b, owned, of_predicted)
    # With this for the sum, the softmax output is exp(logits - max) * of_total, in one pass.
    divisor = b.Reciprocal(of_total)
    _, result = b.fused(CROSS_ENTROPY_LOSS, shift_for(b, maximum), divisor, maximum, None, None, logits)
    result = add_in_columns(b, result, column, of_predicted)
    if not max_cancels:
        largest = b.ArgMax(b.cast(logits, FLOAT32), axis=1, keepdims=0)
        result = add_in_columns(
            b, result, largest, gradient_of_max(b, total, [of_max, of_total, of_predicted])
        )
    return [b.cast(result, dtype_of(logits)), None]


ONLINE_MAX_SUM = register(
    Operator(
        name="OnlineMaxSum",
        summary="each row's max, sum of exp(logit - max), and target logit - max, in one pass",
        inputs=(Operand("logits", "T"), Operand("target", "I")),
        outputs=(
            Operand("logits_max", FLOAT32),
            Operand("sum_exp_logits", FLOAT32),
            Operand("predicted_logits", FLOAT32),
        ),
        attributes=(Attribute("vocab_start_index", 0), Attribute("vocab_end_index", WHOLE_VOCABULARY)),
        types={"T": FLOAT_TYPES, "I": LABEL_TYPES},
        chips={},
        infer=infer,
        body=body,
        compute=compute,
        bprop=bprop,
        built_in=True,
        in_cann=False,
        min_opset=11,
    )
)
