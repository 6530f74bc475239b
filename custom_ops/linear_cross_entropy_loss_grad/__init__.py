"""FusedLinearCrossEntropyLossGrad: an LM head's gradients, from logits that are worked out again tile by tile.

With G = (softmax - one-hot of the unmasked targets) * grad, they are G @ weight, G.T @ input and G's column sums.
"""

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import (
    BOOL,
    FLOAT32,
    FLOAT_TYPES,
    INT64,
    LABEL_TYPES,
    UINT8,
    Array,
    Facts,
    dtype_of,
)
from opfuse.core.operators.operator import (
    Attribute,
    Case,
    IllegalOperandsError,
    Operand,
    Operator,
    register,
    require,
)
from opfuse.custom_ops._head import HEAD_CHIPS, LOGITS_AT_ONCE, head_sizes, project, through_head

MIN_CLASSES_ON_CHIPS = 128


def infer(
    grad: Facts,
    hidden: Facts,
    weight: Facts,
    mask: Facts,
    target: Facts,
    maximum: Facts | None,
    total: Facts | None,
    softmax: Facts | None,
    bias: Facts | None,
    *,
    label_smoothing: float,
) -> list[Shape | None]:
    require(label_smoothing == 0, f"label_smoothing must be 0, not {label_smoothing}")
    require(softmax or (maximum and total), "it needs softmax, or both logits_max and sum_expLogits")
    rows, classes = head_sizes(hidden, weight, bias)
    flags = {UINT8: (dims.divide(rows + 7, 8),), BOOL: (rows,)}
    for name, facts, shape in (
        ("grad", grad, (rows,)),
        ("target_mask", mask, flags[mask.dtype] if mask.dtype else None),
        ("masked_target", target, (rows,)),
        ("logits_max", maximum, (rows,)),
        ("sum_expLogits", total, (rows,)),
        ("softmax", softmax, (rows, classes)),
    ):
        if facts is not None and not dims.may_equal(facts.shape, shape):
            raise IllegalOperandsError(
                f"{name} must have shape {dims.describe(shape)}, not {dims.describe(facts.shape)}"
            )
    return [hidden.shape, weight.shape, *([bias.shape] if bias else [])]


def chip_limits(grad: Facts, hidden: Facts, weight: Facts, *_: Facts | None, **__: float) -> None:
    classes = weight.shape[0] if weight.shape else None
    require(
        not isinstance(classes, int) or classes >= MIN_CLASSES_ON_CHIPS,
        f"the head's gradient needs {MIN_CLASSES_ON_CHIPS} classes or more",
    )


def as_flags(b: Builder, mask: ir.Value, rows: ir.Value) -> ir.Value:
    """A target_mask as one bool for each element of `rows`."""
    if dtype_of(mask) == BOOL:
        return mask
    shifted = b.Div(b.unsqueeze(b.cast(mask, INT64), [1]), b.constant(2 ** np.arange(8)))
    return b.cast(b.Slice(b.as_vector(b.Mod(shifted, b.constant(2))), b.constant([0]), b.Shape(rows)), BOOL)


def body(
    b: Builder,
    grad: ir.Value,
    hidden: ir.Value,
    weight: ir.Value,
    mask: ir.Value,
    target: ir.Value,
    maximum: ir.Value,
    total: ir.Value,
    softmax: ir.Value | None,
    bias: ir.Value | None,
    *,
    label_smoothing: float,
) -> list[ir.Value]:
    if softmax is None:
        shifted = b.Sub(project(b, hidden, weight, bias), b.unsqueeze(maximum, [1]))
        softmax = b.Div(b.Exp(shifted), b.unsqueeze(total, [1]))
    column = b.Where(as_flags(b, mask, grad), b.constant(-1), b.cast(target, INT64))
    classes = b.Range(b.constant(0), b.Gather(b.Shape(weight), b.constant(0)), b.constant(1))
    one_hot = b.cast(b.Equal(b.unsqueeze(column, [1]), classes), FLOAT32)
    of_logits = b.Mul(b.Sub(softmax, one_hot), b.unsqueeze(grad, [1]))
    results = through_head(b, of_logits, hidden, weight)[: 3 if bias else 2]
    return [b.cast(each, dtype_of(hidden)) for each in results]


def compute(
    grad: Array,
    hidden: Array,
    weight: Array,
    mask: Array,
    target: Array,
    maximum: Array,
    total: Array,
    softmax: Array | None,
    bias: Array | None,
    *,
    label_smoothing: float,
) -> list[Array]:
    rows, classes = len(hidden), len(weight)
    x = hidden.astype(np.float32, copy=False)
    owned = ~mask if mask.dtype == bool else np.unpackbits(mask, count=rows, bitorder="little") == 0
    of_hidden, of_weight, of_bias = np.zeros_like(x), np.empty_like(weight), np.empty(classes, weight.dtype)
    step = max(1, LOGITS_AT_ONCE // max(rows, 1))
    for first in range(0, classes, step):
        part = slice(first, first + step)
        w = weight[part].astype(np.float32, copy=False)
        if softmax is None:
            block = x @ w.T + (0 if bias is None else bias[part].astype(np.float32))
            block = np.exp(block - maximum[:, None]) / total[:, None]
        else:
            block = softmax[:, part].copy()
        here = owned & (target >= first) & (target < first + len(w))
        block[here, target[here] - first] -= 1
        block *= grad[:, None]
        of_hidden += block @ w
        of_weight[part], of_bias[part] = block.T @ x, block.sum(axis=0)
    return [of_hidden.astype(hidden.dtype, copy=False), of_weight, *([] if bias is None else [of_bias])]


def example(
    random: np.random.Generator,
    grad: Array,
    hidden: Array,
    weight: Array,
    mask: Array,
    target: Array,
    *optional: Array | None,
    **attributes: float,
) -> tuple[list[Array | None], dict[str, float]]:
    *_, softmax, bias = optional
    rows = len(hidden)
    hidden = (hidden / hidden.shape[1] ** 0.5).astype(weight.dtype)
    logits = hidden.astype(np.float32) @ weight.astype(np.float32).T
    masked = random.random(rows) < 0.25
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return [
        grad,
        hidden,
        weight,
        masked if mask.dtype == bool else np.packbits(masked, bitorder="little"),
        np.where(masked, 0, random.integers(0, len(weight), rows)).astype(target.dtype),
        # Given beside a softmax too, since msopst cannot skip an input.
        logits.max(axis=1),
        powers.sum(axis=1),
        None if softmax is None else powers / powers.sum(axis=1, keepdims=True),
        bias,
    ], attributes


LINEAR_CROSS_ENTROPY_LOSS_GRAD = register(
    Operator(
        name="FusedLinearCrossEntropyLossGrad",
        summary="the gradients of a head's input and weight, without holding its logits",
        inputs=(
            Operand("grad", FLOAT32),
            Operand("input", "T"),
            Operand("weight", "T"),
            Operand("target_mask", "M"),
            Operand("masked_target", "I"),
            Operand("logits_max", FLOAT32, optional=True),
            Operand("sum_expLogits", FLOAT32, optional=True),
            Operand("softmax", FLOAT32, optional=True),
            Operand("bias", "T", optional=True, cpu_only=True),
        ),
        outputs=(
            Operand("input_grad_out", "T"),
            Operand("weight_grad_out", "T"),
            Operand("bias_grad_out", "T", optional=True, cpu_only=True),
        ),
        attributes=(Attribute("label_smoothing", 0.0),),
        types={"T": FLOAT_TYPES, "M": (UINT8, BOOL), "I": LABEL_TYPES},
        chips=HEAD_CHIPS,
        infer=infer,
        body=body,
        compute=compute,
        built_in=True,
        min_opset=11,
        chip_limits=chip_limits,
        example=example,
        aclnn_order=(
            *("grad", "input", "weight", "target_mask", "masked_target", "label_smoothing"),
            *("logits_max", "sum_expLogits", "softmax", "input_grad_out", "weight_grad_out"),
        ),
        # Each of its outputs is a whole matrix product.
        skips_unnamed_outputs=True,
        eager_order=(
            *("grad", "input", "weight", "target_mask", "masked_target"),
            *("logits_max", "sum_expLogits", "softmax", "bias", "label_smoothing"),
        ),
        cases=(
            Case([(8,), (8, 3), (5, 3), (8,), (8,), (8,), (8,), None, (5,)]),
            Case([(8,), (8, 3), (5, 3), (8,), (8,), None, None, (8, 5)]),
        ),
    )
)
