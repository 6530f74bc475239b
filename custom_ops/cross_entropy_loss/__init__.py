"""FusedCrossEntropyLossWithMaxSum: the loss from row statistics, and optionally one shard's softmax."""

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import filled
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, Array, Facts, dtype_of
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.core.operators.shifts import STEADY, Drift, ShiftRule
from opfuse.custom_ops.cross_entropy_loss import ascend


def infer(
    maximum: Facts,
    total: Facts,
    predicted: Facts,
    hidden: Facts | None,
    weight: Facts | None,
    logits: Facts | None,
    *,
    label_smoothing: float,
) -> list[Shape | None]:
    require(label_smoothing == 0, f"label_smoothing must be 0, not {label_smoothing}")
    require(hidden is None and weight is None, "input and weight must be absent")
    shapes = [facts.shape for facts in (maximum, total, predicted)]
    rows = next((shape for shape in shapes if shape is not None), (dims.unknown(),))
    require(
        len(rows) == 1 and all(dims.may_equal(shape, rows) for shape in shapes),
        f"the row statistics must be vectors of one length, not {', '.join(map(dims.describe, shapes))}",
    )
    if logits is None:
        return [rows]
    require(
        dims.may_equal(logits.shape, (*rows, dims.unknown())),
        f"vocab_parallel_logits must have rank 2 and {rows[0]} rows, not shape {dims.describe(logits.shape)}",
    )
    return [rows, logits.shape]


def body(
    b: Builder,
    maximum: ir.Value,
    total: ir.Value,
    predicted: ir.Value,
    hidden: None,
    weight: None,
    logits: ir.Value | None,
    *,
    label_smoothing: float,
) -> list[ir.Value]:
    loss = b.Sub(b.Log(total), predicted)
    if logits is None:
        return [loss]
    shifted = b.Sub(b.cast(logits, FLOAT32), b.unsqueeze(maximum, [1]))
    return [loss, b.Div(b.Exp(shifted), b.unsqueeze(total, [1]))]


def compute(
    maximum: Array,
    total: Array,
    predicted: Array,
    hidden: None,
    weight: None,
    logits: Array | None,
    *,
    label_smoothing: float,
) -> list[Array]:
    loss = np.log(total) - predicted
    if logits is None:
        return [loss]
    softmax = logits.astype(np.float32, copy=False) - maximum[:, None]
    np.exp(softmax, out=softmax)
    softmax /= total[:, None]
    return [loss, softmax]


def bprop(
    b: Builder,
    maximum: ir.Value,
    total: ir.Value,
    predicted: ir.Value,
    hidden: None,
    weight: None,
    logits: ir.Value | None,
    out: list[ir.Value],
    dout: list[ir.Value | None],
    **_: float,
) -> list[ir.Value | None]:
    of_loss, of_softmax = dout[0] or filled(b, 0, total, FLOAT32), dout[1]
    if logits is None or of_softmax is None:
        return [None, b.Div(of_loss, total), b.Neg(of_loss), None, None, None]
    of_logits = b.Mul(of_softmax, out[1])
    of_max = b.Neg(b.reduce("ReduceSum", of_logits, [1]))
    of_total = b.Div(b.Add(of_loss, of_max), total)
    return [of_max, of_total, b.Neg(of_loss), None, None, b.cast(of_logits, dtype_of(logits))]


def drifts(maximum: Drift, total: Drift, predicted: Drift, *others: Drift) -> list[Drift | None]:
    if maximum.scaled or total.added or predicted.scaled or any(each != STEADY for each in others):
        return []
    return [Drift(added=total.scaled - predicted.added), STEADY if maximum.added == -total.scaled else None]


def example(
    random: np.random.Generator, maximum: Array, *others: Array | None, **attributes: float
) -> tuple[list[Array | None], dict[str, float]]:
    logits = random.standard_normal((len(maximum), 256), np.float32) if others[-1] is None else others[-1]
    maximum = logits.max(axis=1).astype(np.float32)
    shifted = logits.astype(np.float32) - maximum[:, None]
    return [maximum, np.exp(shifted).sum(axis=1), shifted[:, 0].copy(), None, None, logits], attributes


CROSS_ENTROPY_LOSS = register(
    Operator(
        name="FusedCrossEntropyLossWithMaxSum",
        summary="loss = log(sum_exp_logits) - predicted_logits; softmax = exp(logits - max) / sum",
        inputs=(
            Operand("logits_max", FLOAT32),
            Operand("sum_exp_logits", FLOAT32),
            Operand("predicted_logits", FLOAT32),
            Operand("input", FLOAT32, optional=True, placeholder=True),
            Operand("weight", FLOAT32, optional=True, placeholder=True),
            Operand("vocab_parallel_logits", "T", optional=True),
        ),
        outputs=(Operand("loss", FLOAT32), Operand("softmax_logits", FLOAT32, optional=True)),
        attributes=(Attribute("label_smoothing", 0.0),),
        types={"T": FLOAT_TYPES},
        chips=ascend.CHIPS,
        infer=infer,
        body=body,
        compute=compute,
        bprop=bprop,
        built_in=True,
        example=example,
        shift=ShiftRule(passes_on=drifts),
        aclnn_order=ascend.ACLNN_ORDER,
        tiling=ascend.plan,
        cases=(Case([(8,), (8,), (8,), None, None, (8, 5)]),),
    )
)
