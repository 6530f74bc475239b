"""LinearCrossEntropyStep: a float32 LM head's losses together with the gradients of their weighted sum.

`opfuse.torch` trains with it, since it needs three matrix products where separate passes need four. No rule writes it.
A row whose target is no class has no target logit: its loss is the log of its sum of exponentials.
"""

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, INT64, LABEL_TYPES, Array, Facts
from opfuse.core.operators.operator import Case, Operand, Operator, register, require
from opfuse.custom_ops._head import LOGITS_AT_ONCE, head_sizes, project, through_head


def infer(grad: Facts, hidden: Facts, weight: Facts, target: Facts, bias: Facts | None) -> list[Shape | None]:
    rows, classes = head_sizes(hidden, weight, bias)
    for name, facts in ("grad", grad), ("target", target):
        require(
            dims.may_equal(facts.shape, (rows,)),
            f"{name} has shape {dims.describe(facts.shape)}, but input has {rows} rows",
        )
    return [(rows,), hidden.shape, weight.shape, (classes,)]


def body(
    b: Builder, grad: ir.Value, hidden: ir.Value, weight: ir.Value, target: ir.Value, bias: ir.Value | None
) -> list[ir.Value]:
    logits = project(b, hidden, weight, bias)
    classes = b.Range(b.constant(0), b.Gather(b.Shape(weight), b.constant(0)), b.constant(1))
    is_target = b.Equal(b.unsqueeze(b.cast(target, INT64), [1]), classes)
    predicted = b.reduce("ReduceSum", b.Where(is_target, logits, b.like(0, logits)), [1])
    maximum = b.reduce("ReduceMax", logits, [1])
    powers = b.Exp(b.Sub(logits, b.unsqueeze(maximum, [1])))
    total = b.reduce("ReduceSum", powers, [1])
    softmax = b.Div(powers, b.unsqueeze(total, [1]))
    of_logits = b.Mul(b.Sub(softmax, b.cast(is_target, FLOAT32)), b.unsqueeze(grad, [1]))
    return [b.Sub(b.Log(total), b.Sub(predicted, maximum)), *through_head(b, of_logits, hidden, weight)]


def compute(grad: Array, hidden: Array, weight: Array, target: Array, bias: Array | None) -> list[Array]:
    classes = len(weight)
    loss, of_hidden = np.empty_like(grad), np.empty_like(hidden)
    of_weight, of_bias = np.zeros_like(weight), np.zeros(classes, weight.dtype)
    step = max(1, LOGITS_AT_ONCE // classes)
    for first in range(0, len(hidden), step):
        part = slice(first, first + step)
        logits = hidden[part] @ weight.T
        if bias is not None:
            logits += bias
        is_target = target[part, None] == np.arange(classes)
        maximum = logits.max(axis=1)
        powers = np.exp(logits - maximum[:, None])
        total = powers.sum(axis=1)
        loss[part] = np.log(total) - (logits.sum(axis=1, where=is_target) - maximum)
        of_logits = (powers / total[:, None] - is_target) * grad[part, None]
        of_hidden[part] = of_logits @ weight
        of_weight += of_logits.T @ hidden[part]
        of_bias += of_logits.sum(axis=0)
    return [loss, of_hidden, of_weight, of_bias]


def example(
    random: np.random.Generator, grad: Array, hidden: Array, weight: Array, target: Array, bias: Array | None
) -> tuple[list[Array | None], dict[str, int]]:
    hidden = (hidden / hidden.shape[1] ** 0.5).astype(hidden.dtype)
    target = random.integers(0, len(weight), len(hidden)).astype(target.dtype)
    return [grad, hidden, weight, target, bias], {}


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
        ),
        outputs=(
            Operand("loss"),
            Operand("input_grad", optional=True),
            Operand("weight_grad", optional=True),
            Operand("bias_grad", optional=True),
        ),
        types={"T": (FLOAT32,), "I": LABEL_TYPES},
        chips={},
        infer=infer,
        body=body,
        compute=compute,
        built_in=True,
        in_cann=False,
        min_opset=11,
        example=example,
        cases=(Case([(8,), (8, 3), (5, 3), (8,), (5,)]), Case([(8,), (8, 3), (5, 3), (8,)])),
    )
)
