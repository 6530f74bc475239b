"""LinearCrossEntropyStep: a float32 LM head's losses together with the gradients of their weighted sum.

`opfuse.torch` and `opfuse grad` use it, since it needs three matrix products where separate passes need four.
The loss is PyTorch's unreduced cross_entropy, plus z_loss * logsumexp(logits)^2.
A row whose target is no class has a target logit of 0 and a class weight of 1.
"""

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import filled, only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, INT64, LABEL_TYPES, Array, Facts
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.custom_ops._head import LOGITS_AT_ONCE, head_sizes, project, through_head
from opfuse.custom_ops._statistics import LOWEST
from opfuse.custom_ops._statistics.cap import CAP_ATTRIBUTES, Cap
from opfuse.custom_ops.row_statistics import check_class_weight


def infer(
    grad: Facts,
    hidden: Facts,
    weight: Facts,
    target: Facts,
    bias: Facts | None,
    class_weight: Facts | None,
    *,
    label_smoothing: float,
    z_loss: float,
    **cap: float,
) -> list[Shape | None]:
    Cap(**cap).check()
    require(0 <= label_smoothing <= 1, f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    require(0 <= z_loss <= -LOWEST, f"z_loss must be finite and not negative, not {z_loss}")
    rows, classes = head_sizes(hidden, weight, bias)
    check_class_weight(class_weight, classes)
    for name, facts in ("grad", grad), ("target", target):
        require(
            dims.may_equal(facts.shape, (rows,)),
            f"{name} has shape {dims.describe(facts.shape)}, but input has {rows} rows",
        )
    return [(rows,), hidden.shape, weight.shape, (classes,)]


def body(
    b: Builder,
    grad: ir.Value,
    hidden: ir.Value,
    weight: ir.Value,
    target: ir.Value,
    bias: ir.Value | None,
    class_weight: ir.Value | None,
    *,
    label_smoothing: float,
    z_loss: float,
    **cap: float,
) -> list[ir.Value]:
    def row_sums(matrix: ir.Value) -> ir.Value:
        return b.reduce("ReduceSum", matrix, [1], keep=True)

    logits = Cap(**cap).of_value(b, project(b, hidden, weight, bias))
    count = b.Gather(b.Shape(weight), b.constant(0))
    classes = b.Range(b.constant(0), count, b.constant(1))
    is_target = b.Equal(b.unsqueeze(b.cast(target, INT64), [1]), classes)
    one_hot = b.cast(is_target, FLOAT32)
    maximum = b.reduce("ReduceMax", logits, [1], keep=True)
    shifted = b.Sub(logits, maximum)
    powers = b.Exp(shifted)
    total = row_sums(powers)
    log_total = b.Log(total)

    # The target's share of the loss, and what the softmax and the labels add to its gradient.
    share = b.like(1 - label_smoothing, logits)
    if class_weight is not None:
        has_no_target = b.Sub(1, row_sums(one_hot))
        share = b.Mul(share, b.Add(row_sums(only_where(b, is_target, class_weight)), has_no_target))
    loss = b.Mul(share, b.Sub(log_total, b.Sub(row_sums(only_where(b, is_target, logits)), maximum)))
    of_softmax, of_labels = share, b.Mul(one_hot, share)
    if label_smoothing:
        weights = class_weight or filled(b, 1, classes, FLOAT32)
        spread = b.unsqueeze(b.Mul(weights, b.Div(label_smoothing, b.cast(count, FLOAT32))), [0])
        loss = b.Add(loss, row_sums(b.Mul(spread, b.Sub(log_total, shifted))))
        of_softmax, of_labels = b.Add(of_softmax, row_sums(spread)), b.Add(of_labels, spread)
    if z_loss:
        log_sum = b.Add(log_total, maximum)
        loss = b.Add(loss, b.Mul(b.Mul(log_sum, log_sum), z_loss))
        of_softmax = b.Add(of_softmax, b.Mul(log_sum, 2 * z_loss))
    of_logits = b.Mul(b.Sub(b.Mul(powers, b.Div(of_softmax, total)), of_labels), b.unsqueeze(grad, [1]))
    of_raw = Cap(**cap).back_through_value(b, of_logits, logits)
    return [b.squeeze(loss, [1]), *through_head(b, of_raw, hidden, weight)]


def compute(
    grad: Array,
    hidden: Array,
    weight: Array,
    target: Array,
    bias: Array | None,
    class_weight: Array | None,
    *,
    label_smoothing: float,
    z_loss: float,
    **cap: float,
) -> list[Array]:
    classes = len(weight)
    weights = np.ones(classes, np.float32) if class_weight is None else class_weight
    spread = weights * (label_smoothing / classes)
    is_class = (target >= 0) & (target < classes)
    share = (1 - label_smoothing) * np.where(is_class, weights[np.where(is_class, target, 0)], 1)
    loss, of_hidden = np.empty_like(grad), np.empty_like(hidden)
    of_weight, of_bias = np.zeros_like(weight), np.zeros(classes, weight.dtype)
    step = max(1, LOGITS_AT_ONCE // classes)
    for first in range(0, len(hidden), step):
        part = slice(first, first + step)
        logits = Cap(**cap).of_array(hidden[part] @ weight.T + (0 if bias is None else bias))
        is_target = target[part, None] == np.arange(classes)
        maximum = logits.max(axis=1)
        powers = np.exp(logits - maximum[:, None])
        total = powers.sum(axis=1)
        loss[part] = share[part] * (np.log(total) - (logits.sum(axis=1, where=is_target) - maximum))
        of_softmax = share[part] + spread.sum()
        if label_smoothing:
            loss[part] += (spread * (np.log(total)[:, None] - (logits - maximum[:, None]))).sum(axis=1)
        if z_loss:
            log_sum = np.log(total) + maximum
            loss[part] += z_loss * log_sum**2
            of_softmax += 2 * z_loss * log_sum
        of_logits = powers * (of_softmax / total)[:, None] - is_target * share[part, None] - spread
        of_logits = Cap(**cap).back_through_array(of_logits * grad[part, None], logits)
        of_hidden[part] = of_logits @ weight
        of_weight += of_logits.T @ hidden[part]
        of_bias += of_logits.sum(axis=0)
    return [loss, of_hidden, of_weight, of_bias]


def example(
    random: np.random.Generator,
    grad: Array,
    hidden: Array,
    weight: Array,
    target: Array,
    *optional: Array | None,
    **attributes: float,
) -> tuple[list[Array | None], dict[str, float]]:
    hidden = (hidden / hidden.shape[1] ** 0.5).astype(hidden.dtype)
    target = random.integers(0, len(weight), len(hidden)).astype(target.dtype)
    return [grad, hidden, weight, target, *optional], attributes


LINEAR_CROSS_ENTROPY_STEP = register(
    Operator(
        name="LinearCrossEntropyStep",
        summary="each row's loss from a head, and the gradients of their sum weighted by grad",
        inputs=(
            Operand("grad"),
            Operand("input"),
            Operand("weight"),
            Operand("target", "I"),
            Operand("bias", optional=True),
            Operand("class_weight", optional=True),
        ),
        outputs=(
            Operand("loss"),
            Operand("input_grad", optional=True),
            Operand("weight_grad", optional=True),
            Operand("bias_grad", optional=True),
        ),
        attributes=(*CAP_ATTRIBUTES, Attribute("label_smoothing", 0.0), Attribute("z_loss", 0.0)),
        types={"T": (FLOAT32,), "I": LABEL_TYPES},
        chips={},
        infer=infer,
        body=body,
        compute=compute,
        built_in=True,
        in_cann=False,
        min_opset=11,
        example=example,
        skips_unnamed_outputs=True,
        cases=(
            Case(
                [(8,), (8, 3), (5, 3), (8,), (5,), (5,)],
                {"scale": 0.5, "softcap": 2.0, "label_smoothing": 0.25, "z_loss": 0.125},
            ),
            Case([(8,), (8, 3), (5, 3), (8,)]),
        ),
    )
)
