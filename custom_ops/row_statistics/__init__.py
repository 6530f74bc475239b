"""RowStatistics: OnlineMaxSum of scaled or capped logits, with the sums for entropy and smoothing, and an argmax."""

from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim, Shape
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, INT64, LABEL_TYPES, Array, Facts, dtype_of
from opfuse.core.operators.operator import Attribute, Case, Indices, Operand, Operator, register, require
from opfuse.custom_ops import _statistics as statistics
from opfuse.custom_ops import online_max_sum
from opfuse.custom_ops._statistics.cap import CAP_ATTRIBUTES, Cap
from opfuse.custom_ops._statistics.labels import locate
from opfuse.custom_ops.online_max_sum import WHOLE_VOCABULARY
from opfuse.custom_ops.row_statistics import gradient
from opfuse.custom_ops.row_statistics.gradient import coefficients as coefficients

OUTPUTS = (
    Operand("logits_max", FLOAT32),
    Operand("sum_exp_logits", FLOAT32),
    Operand("predicted_logits", FLOAT32),
    Operand("sum_exp_weighted", FLOAT32),
    Operand("sum_logits", FLOAT32),
    Operand("sum_weights", FLOAT32),
    Operand("argmax", INT64),
)
CLASS_WEIGHT = Operand("class_weight", FLOAT32, optional=True)
OPTIONS = *CAP_ATTRIBUTES, Attribute("entropy_skips_masked", True)

_BLOCK_ELEMENTS = 1 << 17
_FORMS = tuple(each.compute for each in statistics.ALL_STATISTICS)


def check_class_weight(class_weight: Facts | None, classes: Dim) -> None:
    if class_weight is not None:
        require(
            dims.may_equal(class_weight.shape, (classes,)),
            f"class_weight has shape {dims.describe(class_weight.shape)}, but there are {classes} classes",
        )


def infer(
    logits: Facts,
    target: Facts,
    class_weight: Facts | None,
    *,
    scale: float,
    softcap: float,
    entropy_skips_masked: bool,
    **shard: int,
) -> list[Shape]:
    Cap(scale, softcap).check()
    shape, *_ = online_max_sum.infer(logits, target, **shard)
    check_class_weight(class_weight, logits.shape[1] if logits.shape else dims.unknown())
    return [shape] * len(OUTPUTS)


def body(
    b: Builder,
    logits: ir.Value,
    target: ir.Value,
    class_weight: ir.Value | None,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    entropy_skips_masked: bool,
    **cap: float,
) -> list[ir.Value]:
    shard = None if vocab_end_index == WHOLE_VOCABULARY else range(vocab_start_index, vocab_end_index)
    logits = Cap(**cap).of_value(b, b.cast(logits, FLOAT32))
    values = statistics.of_value(
        b, logits, target, shard, statistics.ALL_STATISTICS, class_weight, entropy_skips_masked
    )
    largest = b.ArgMax(logits, axis=1, keepdims=0)
    return [*values, b.Add(largest, vocab_start_index) if vocab_start_index else largest]


def _argmax(logits: Array) -> Array:
    """As in ONNX Runtime, nothing is larger than a NaN in the first column, and no other NaN is the largest."""
    return np.where(np.isnan(logits[:, 0]), 0, np.fmax(logits, -np.inf).argmax(axis=1))


def compute(
    logits: Array,
    target: Array,
    class_weight: Array | None,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    entropy_skips_masked: bool,
    **cap: float,
) -> list[Array]:
    rows, width = logits.shape
    owned, column = online_max_sum.columns(target, width, vocab_start_index, vocab_end_index)
    results, largest = np.zeros((len(_FORMS), rows), np.float32), np.zeros(rows, np.int64)
    step = max(1, _BLOCK_ELEMENTS // width)
    for first in range(0, rows, step):
        part = slice(first, first + step)
        block = Cap(**cap).of_array(logits[part].astype(np.float32, order="C"))
        largest[part] = _argmax(block) + vocab_start_index
        results[:, part] = statistics.of_array(
            block, owned[part], column[part], _FORMS, class_weight, entropy_skips_masked
        )
    return [*results, largest]


def indices(
    logits: Facts,
    target: Facts,
    class_weight: Facts | None,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    **_: Any,
) -> list[Indices | None]:
    shard = {"vocab_start_index": vocab_start_index, "vocab_end_index": vocab_end_index}
    return [*online_max_sum.indices(logits, target, **shard), None]


def example(
    random: np.random.Generator, logits: Array, target: Array, class_weight: Array | None, **attributes: Any
) -> tuple[list[Array | None], dict[str, Any]]:
    arrays, _ = online_max_sum.example(random, logits, target)
    return [*arrays, class_weight], attributes


def bprop(
    b: Builder,
    logits: ir.Value,
    target: ir.Value,
    class_weight: ir.Value | None,
    out: list[ir.Value],
    dout: list[ir.Value | None],
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    entropy_skips_masked: bool,
    **cap: float,
) -> list[ir.Value | None]:
    raw = b.cast(logits, FLOAT32)
    if vocab_end_index == WHOLE_VOCABULARY:
        owned, column = None, b.Mod(b.cast(target, INT64), b.Gather(b.Shape(logits), b.constant(1)))
    else:
        owned, column = locate(b, target, vocab_start_index, vocab_end_index)
    factors = gradient.coefficients_in_nodes(b, out, dout, owned)
    columns = column, b.Sub(out[-1], vocab_start_index)
    result = gradient.of_raw_logits(b, raw, class_weight, out[0], columns, factors, Cap(**cap))
    of_weights = class_weight and gradient.of_class_weight(b, raw, out[0], dout, Cap(**cap))
    return [b.cast(result, dtype_of(logits)), None, of_weights]


ROW_STATISTICS = register(
    Operator(
        name="RowStatistics",
        summary="OnlineMaxSum with a scale and a soft cap, the sums for entropy and smoothing, and the argmax",
        inputs=(Operand("logits", "T"), Operand("target", "I"), CLASS_WEIGHT),
        outputs=OUTPUTS,
        attributes=(
            Attribute("vocab_start_index", 0),
            Attribute("vocab_end_index", WHOLE_VOCABULARY),
            *OPTIONS,
        ),
        types={"T": FLOAT_TYPES, "I": LABEL_TYPES},
        chips={},
        infer=infer,
        body=body,
        compute=compute,
        bprop=bprop,
        built_in=True,
        in_cann=False,
        min_opset=11,
        indices=indices,
        example=example,
        cases=(
            Case([(8, 5), (8,)]),
            Case(
                [(8, 5), (8,), (5,)],
                {"vocab_start_index": 1, "vocab_end_index": 4, "scale": 0.5, "softcap": 2.0},
            ),
        ),
    )
)
