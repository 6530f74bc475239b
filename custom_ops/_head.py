"""What an LM head's operator and its gradient's share."""

import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, Facts
from opfuse.core.operators.operator import require

HEAD_CHIPS = {family: {"T": (FLOAT16, BFLOAT16)} for family in (Family.A2, Family.A3)}
# How many logits the NumPy implementations hold.
LOGITS_AT_ONCE = 1 << 22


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


def project(b: Builder, hidden: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value:
    """The float32 logits."""
    return b.in_float32("Gemm", hidden, weight, bias, transB=1)


def through_head(b: Builder, of_logits: ir.Value, hidden: ir.Value, weight: ir.Value) -> list[ir.Value]:
    """The float32 gradients of the input, the weight and the bias, from that of the logits."""
    return [
        b.MatMul(of_logits, b.cast(weight, FLOAT32)),
        b.Gemm(of_logits, b.cast(hidden, FLOAT32), transA=1),
        b.reduce("ReduceSum", of_logits, [0]),
    ]
