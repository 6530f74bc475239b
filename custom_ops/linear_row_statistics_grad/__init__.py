"""LinearRowStatisticsGrad: the gradients of LinearRowStatistics, from logits that are worked out again tile by tile.

row_statistics/gradient.py has the formula. A target or argmax outside the range, or beyond the weight, has no column.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, INT64, LABEL_TYPES, Array, Facts, dtype_of
from opfuse.core.operators.operator import Attribute, Case, Indices, Operand, Operator, register, require
from opfuse.custom_ops._head import LOGITS_AT_ONCE, head_sizes, project, through_head
from opfuse.custom_ops._statistics import LOWEST
from opfuse.custom_ops._statistics.cap import CAP_ATTRIBUTES, Cap
from opfuse.custom_ops._statistics.labels import locate
from opfuse.custom_ops.row_statistics import CLASS_WEIGHT, check_class_weight, gradient

_PER_ROW = (
    Operand("target", "I"),
    Operand("logits_max", FLOAT32),
    Operand("argmax", INT64),
    *(Operand(name, FLOAT32) for name in gradient.COEFFICIENTS),
)


def infer(
    hidden: Facts, weight: Facts, *operands: Any, vocab_start_index: int, vocab_end_index: int, **cap: float
) -> list[Shape | None]:
    *per_row, bias, class_weight = operands
    start, end = vocab_start_index, vocab_end_index
    require(0 <= start <= end, f"the vocabulary range {start} to {end} is not valid")
    Cap(**cap).check()
    rows, classes = head_sizes(hidden, weight, bias)
    check_class_weight(class_weight, classes)
    for slot, facts in zip(_PER_ROW, per_row, strict=True):
        require(
            dims.may_equal(facts.shape, (rows,)),
            f"{slot.name} has shape {dims.describe(facts.shape)}, but input has {rows} rows",
        )
    return [hidden.shape, weight.shape, *([bias.shape] if bias else [])]


def body(
    b: Builder,
    hidden: ir.Value,
    weight: ir.Value,
    *operands: Any,
    vocab_start_index: int,
    vocab_end_index: int,
    **cap: float,
) -> list[ir.Value]:
    target, maximum, argmax, *factors, bias, class_weight = operands
    columns = [b.Where(*locate(b, each, vocab_start_index, vocab_end_index), -1) for each in (target, argmax)]
    raw = project(b, hidden, weight, bias)
    of_raw = gradient.of_raw_logits(b, raw, class_weight, maximum, columns, factors, Cap(**cap))
    active = only_where(b, gradient.is_active(b, factors), b.cast(hidden, FLOAT32))
    return [
        b.cast(each, dtype_of(hidden)) for each in through_head(b, of_raw, active, weight)[: 3 if bias else 2]
    ]


def compute(
    hidden: Array, weight: Array, *operands: Any, vocab_start_index: int, vocab_end_index: int, **cap: float
) -> list[Array]:
    *per_row, bias, class_weight = operands
    active = np.any(per_row[3:], axis=0)
    target, maximum, argmax, of_total, of_weighted, of_sum, of_predicted, of_largest = (
        each[active, None] for each in per_row
    )
    x, classes = hidden[active].astype(np.float32, copy=False), len(weight)
    sums, of_weight, of_bias = np.zeros_like(x), np.empty_like(weight), np.empty(classes, weight.dtype)
    step = max(1, LOGITS_AT_ONCE // max(len(x), 1))
    for first in range(0, classes, step):
        part = slice(first, first + step)
        w = weight[part].astype(np.float32, copy=False)
        logits = Cap(**cap).of_array(x @ w.T + (0 if bias is None else bias[part].astype(np.float32)))
        shifted = np.maximum(logits - np.maximum(maximum, LOWEST), gradient.UNDERFLOW)
        block = np.exp(shifted) * (of_total + of_weighted * (1 + shifted))
        block += of_sum * (1 if class_weight is None else class_weight[part])
        words = vocab_start_index + first + np.arange(len(w))
        for index, amount in (target, of_predicted), (argmax, of_largest):
            np.add(block, amount, out=block, where=(index == words) & (words < vocab_end_index))
        block = Cap(**cap).back_through_array(block, logits)
        sums += block @ w
        of_weight[part], of_bias[part] = block.T @ x, block.sum(axis=0)
    of_hidden = np.zeros_like(hidden)
    of_hidden[active] = sums
    return [of_hidden, of_weight, *([] if bias is None else [of_bias])]


def indices(
    *operands: Facts | None, vocab_start_index: int, vocab_end_index: int, **_: float
) -> list[Indices | None]:
    owned = Indices(owned=range(vocab_start_index, vocab_end_index))
    return [None, None, owned, None, owned, *[None] * (len(operands) - 5)]


def example(
    random: np.random.Generator,
    hidden: Array,
    weight: Array,
    target: Array,
    *operands: Any,
    **attributes: Any,
) -> tuple[list[Array | None], dict[str, Any]]:
    _, _, *factors, bias, class_weight = operands
    hidden = (hidden / hidden.shape[1] ** 0.5).astype(weight.dtype)
    raw = hidden.astype(np.float32) @ weight.astype(np.float32).T + (
        0 if bias is None else bias.astype(np.float32)
    )
    logits = Cap(attributes["scale"], attributes["softcap"]).of_array(raw)
    start = attributes["vocab_start_index"]
    target = random.integers(start - 1, start + len(weight) + 1, len(hidden)).astype(target.dtype)
    largest = logits.max(axis=1), start + logits.argmax(axis=1)
    return [hidden, weight, target, *largest, *factors, bias, class_weight], attributes


LINEAR_ROW_STATISTICS_GRAD = register(
    Operator(
        name="LinearRowStatisticsGrad",
        summary="a head's gradients from those of all its row statistics, without holding its logits",
        inputs=(
            Operand("input", "T"),
            Operand("weight", "T"),
            *_PER_ROW,
            Operand("bias", "T", optional=True),
            CLASS_WEIGHT,
        ),
        outputs=(
            Operand("input_grad", "T"),
            Operand("weight_grad", "T"),
            Operand("bias_grad", "T", optional=True),
        ),
        attributes=(
            Attribute("vocab_start_index", 0, required=True),
            Attribute("vocab_end_index", 0, required=True),
            *CAP_ATTRIBUTES,
        ),
        types={"T": FLOAT_TYPES, "I": LABEL_TYPES},
        chips={},
        infer=infer,
        body=body,
        compute=compute,
        built_in=True,
        in_cann=False,
        min_opset=11,
        indices=indices,
        example=example,
        skips_unnamed_outputs=True,
        cases=(
            Case(
                [(8, 3), (5, 3), *[(8,)] * len(_PER_ROW), (5,), (5,)],
                {"vocab_start_index": 1, "vocab_end_index": 5, "scale": 0.5, "softcap": 2.0},
            ),
        ),
    )
)
