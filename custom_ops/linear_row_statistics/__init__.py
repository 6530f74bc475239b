"""LinearRowStatistics: one shard of an LM head with all its row statistics, so that no logits are kept."""

from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT_TYPES, LABEL_TYPES, Array, Facts, known_shape
from opfuse.core.operators.operator import Attribute, Case, Indices, Operand, Operator, register
from opfuse.custom_ops import linear_online_max_sum, row_statistics
from opfuse.custom_ops._head import LOGITS_AT_ONCE, head_sizes, project
from opfuse.custom_ops._statistics.cap import Cap
from opfuse.custom_ops._statistics.labels import locate
from opfuse.custom_ops.linear_row_statistics_grad import LINEAR_ROW_STATISTICS_GRAD
from opfuse.custom_ops.row_statistics import gradient

_ANY_COUNT = 1 << 40


def infer(
    hidden: Facts,
    weight: Facts,
    target: Facts,
    bias: Facts | None,
    class_weight: Facts | None,
    *,
    scale: float,
    softcap: float,
    entropy_skips_masked: bool,
    **shard: int,
) -> list[Shape]:
    Cap(scale, softcap).check()
    shape, *_ = linear_online_max_sum.infer(
        hidden, weight, target, bias, vocab_parallel_logits_out_flag=False, **shard
    )
    row_statistics.check_class_weight(class_weight, head_sizes(hidden, weight, bias)[1])
    return [shape] * len(row_statistics.OUTPUTS)


def body(
    b: Builder,
    hidden: ir.Value,
    weight: ir.Value,
    target: ir.Value,
    bias: ir.Value | None,
    class_weight: ir.Value | None,
    **attributes: Any,
) -> list[ir.Value]:
    return row_statistics.body(b, project(b, hidden, weight, bias), target, class_weight, **attributes)


def compute(
    hidden: Array,
    weight: Array,
    target: Array,
    bias: Array | None,
    class_weight: Array | None,
    **attributes: Any,
) -> list[Array]:
    columns = weight.astype(np.float32, copy=False).T
    step, parts = max(1, LOGITS_AT_ONCE // len(weight)), []
    for first in range(0, max(len(hidden), 1), step):
        part = slice(first, first + step)
        logits = hidden[part].astype(np.float32) @ columns
        if bias is not None:
            logits += bias.astype(np.float32)
        parts.append(row_statistics.compute(logits, target[part], class_weight, **attributes))
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def indices(*operands: Facts | None, **attributes: Any) -> list[Indices | None]:
    return [*linear_online_max_sum.indices(*operands, **attributes), None]


def example(
    random: np.random.Generator,
    hidden: Array,
    weight: Array,
    target: Array,
    *optional: Array | None,
    **attributes: Any,
) -> tuple[list[Array | None], dict[str, Any]]:
    hidden = (hidden / hidden.shape[1] ** 0.5).astype(hidden.dtype)
    start = attributes["vocab_start_index"]
    end = min(attributes["vocab_end_index"], start + len(weight))
    target = random.integers(start - 1, end + 1, len(hidden)).astype(target.dtype)
    return [hidden, weight, target, *optional], {**attributes, "vocab_end_index": end}


def bprop(
    b: Builder,
    hidden: ir.Value,
    weight: ir.Value,
    target: ir.Value,
    bias: ir.Value | None,
    class_weight: ir.Value | None,
    out: list[ir.Value],
    dout: list[ir.Value | None],
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    entropy_skips_masked: bool,
    **cap: float,
) -> list[ir.Value | None]:
    owned, _ = locate(b, target, vocab_start_index, vocab_end_index)
    factors = gradient.coefficients_in_nodes(b, out, dout, owned)
    # The argmax may lie in a column beyond the range of targets.
    classes = known_shape(weight)[0]
    end = vocab_start_index + (classes if isinstance(classes, int) else _ANY_COUNT)
    operands = hidden, weight, target, out[0], out[-1], *factors, bias, class_weight
    results = b.fused(
        LINEAR_ROW_STATISTICS_GRAD, *operands, vocab_start_index=vocab_start_index, vocab_end_index=end, **cap
    )
    of_weights = class_weight and gradient.of_class_weight(
        b, project(b, hidden, weight, bias), out[0], dout, Cap(**cap)
    )
    return [results[0], results[1], None, bias and results[2], of_weights]


LINEAR_ROW_STATISTICS = register(
    Operator(
        name="LinearRowStatistics",
        summary="RowStatistics of input @ weight.T + bias, without holding those logits",
        inputs=(
            Operand("input", "T"),
            Operand("weight", "T"),
            Operand("target", "I"),
            Operand("bias", "T", optional=True),
            row_statistics.CLASS_WEIGHT,
        ),
        outputs=row_statistics.OUTPUTS,
        attributes=(
            Attribute("vocab_start_index", 0, required=True),
            Attribute("vocab_end_index", 0, required=True),
            *row_statistics.OPTIONS,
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
            Case(
                [(8, 3), (5, 3), (8,), (5,), (5,)],
                {"vocab_start_index": 1, "vocab_end_index": 5, "scale": 0.5, "softcap": 2.0},
            ),
        ),
    )
)
