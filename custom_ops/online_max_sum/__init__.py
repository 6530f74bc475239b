"""OnlineMaxSum: each row's maximum, sum of exponentials and target logit.

With a vocabulary range, the logits are one shard, and a target outside the range gives 0. Without one,
they are the whole vocabulary: a negative target counts from the end, and one out of range is an error.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import add_in_columns, filled, only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, INT64, LABEL_TYPES, Array, Facts, dtype_of
from opfuse.core.operators.operator import (
    Attribute,
    Case,
    FusedNode,
    IllegalOperandsError,
    Indices,
    Operand,
    Operator,
    register,
    require,
)
from opfuse.core.operators.shifts import Drift, ShiftRule
from opfuse.custom_ops import _statistics as statistics
from opfuse.custom_ops._statistics import of_array
from opfuse.custom_ops._statistics import shift_for as shift_for
from opfuse.custom_ops._statistics.labels import locate as locate
from opfuse.custom_ops._statistics.labels import owns_every_label
from opfuse.custom_ops.cross_entropy_loss import CROSS_ENTROPY_LOSS

WHOLE_VOCABULARY = -1

_BLOCK_ELEMENTS = 1 << 17
_FORMS = tuple(each.compute for each in statistics.STATISTICS)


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


def body(
    b: Builder, logits: ir.Value, target: ir.Value, *, vocab_start_index: int, vocab_end_index: int
) -> list[ir.Value]:
    shard = None if vocab_end_index == WHOLE_VOCABULARY else range(vocab_start_index, vocab_end_index)
    return statistics.of_value(b, b.cast(logits, FLOAT32), target, shard)


def columns(target: Array, width: int, vocab_start_index: int, vocab_end_index: int) -> tuple[Array, Array]:
    """Whether each target lies among the logits, and its column there, or else 0."""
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
    return owned, np.where(owned, target - vocab_start_index, 0)


def compute(logits: Array, target: Array, *, vocab_start_index: int, vocab_end_index: int) -> list[Array]:
    rows, width = logits.shape
    owned, column = columns(target, width, vocab_start_index, vocab_end_index)
    results = np.zeros((len(_FORMS), rows), np.float32)
    step = max(1, _BLOCK_ELEMENTS // width)
    for first in range(0, rows, step):
        part = slice(first, first + step)
        block = logits[part].astype(np.float32, order="C")
        results[:, part] = of_array(block, owned[part], column[part], _FORMS)
    return list(results)


def indices(
    logits: Facts, target: Facts, *, vocab_start_index: int, vocab_end_index: int
) -> list[Indices | None]:
    if vocab_end_index == WHOLE_VOCABULARY:
        return [None, Indices(table_size=logits.shape[1] if logits.shape else None)]
    return [None, Indices(owned=range(vocab_start_index, vocab_end_index))]


def example(
    random: np.random.Generator, logits: Array, target: Array, **shard: int
) -> tuple[list[Array | None], dict[str, int]]:
    return [logits, random.integers(0, logits.shape[1], len(target)).astype(target.dtype)], shard


def drifts(fused: FusedNode) -> list[Drift | None]:
    start, end = fused.attributes["vocab_start_index"], fused.attributes["vocab_end_index"]
    target = graphs.operand(fused.node, 1)
    return statistics.drifts(end == WHOLE_VOCABULARY or owns_every_label(target, start, end))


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
        shift=ShiftRule(starts=drifts),
        step_towards=CROSS_ENTROPY_LOSS,
        indices=indices,
        example=example,
        cases=(Case([(8, 5), (8,)]), Case([(8, 5), (8,)], {"vocab_start_index": 1, "vocab_end_index": 4})),
    )
)
