"""What the nodes between the two products do, in the operator's terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, dtype_of, known_shape, shape_of
from opfuse.core.patterns import views
from opfuse.core.rules import Declined
from opfuse.passes.support.attention import masks
from opfuse.passes.support.attention.frames import Frame
from opfuse.passes.support.attention.paths import Step


@dataclass(frozen=True)
class Term:
    """An operand that is broadcast with the scores."""

    value: ir.Value
    # Which of the scores' `shapes` it meets.
    stage: int
    # A bias is multiplied by this. A mask with -1 hides where it is true, and a factor with -1 divides.
    times: float = 1.0


def constant_factor(step: Step) -> float | None:
    """The number by which a step multiplies, unless that is 0 or not finite."""
    node = step.node
    scales = graphs.is_op(node, "Mul") or (graphs.is_op(node, "Div") and node.inputs[0] is step.source)
    number = views.scalar(step.other) if scales else None
    if not number or not math.isfinite(number):
        return None
    return float(number) if node.op_type == "Mul" else 1 / float(number)


def _lacking(step: Step, place: str) -> Declined:
    return Declined(f"Attention has no step like the {step.node.op_type} {place} the softmax")


@dataclass
class Scores:
    # The product's shape, and that after each Reshape.
    shapes: list[Shape]
    scale: float = 1.0
    # Factors that are only known at run time.
    factors: list[Term] = field(default_factory=list)
    softcap: float = 0.0
    bias: Term | None = None
    mask: Term | None = None
    mask_value: float = -math.inf
    second_bias: Term | None = None
    causal: str = "none"
    nan_to_zero: bool = False

    @property
    def terms(self) -> list[Term]:
        return [each for each in (self.bias, self.mask, self.second_bias) if each]

    def read_before_softmax(self, step: Step) -> Declined | None:
        node, is_first = step.node, step.node.inputs[0] is step.source
        if self._passes_on(step):
            return None
        if node.inputs.count(step.source) > 1:
            return _lacking(step, "before")
        if (number := constant_factor(step)) is not None:
            return self._multiply(number)
        if node.op_type == "Mul" or (node.op_type == "Div" and is_first):
            return self._multiply_at_run_time(self._term(step.other, 1 if node.op_type == "Mul" else -1))
        if node.op_type in ("Add", "Sum") and len(node.inputs) == 2:
            return self._add(self._term(step.other))
        if node.op_type == "Sub" and is_first:
            return self._add(self._term(step.other, -1))
        if node.op_type == "Where":
            return self._hide(step)
        if node.op_type == "Tanh" and not self.softcap and not self.terms:
            self.softcap = 1.0
            return None
        if node.op_type in ("Cast", "CastLike"):
            return Declined("the scores are rounded to another dtype before the softmax")
        return _lacking(step, "before")

    def read_after_softmax(self, step: Step, dtype: ir.DataType | None) -> Declined | None:
        """`dtype` is that of the value."""
        node = step.node
        if self._passes_on(step):
            return None
        if node.op_type in ("Cast", "CastLike") and dtype_of(step.result) in (dtype, FLOAT32):
            return None
        if node.op_type == "Dropout":
            return Declined("the Dropout may be in training mode", "export the model in evaluation mode")
        test = graphs.producer(views.origin(graphs.operand(node, 0), views.copied), "IsNaN")
        if node.op_type != "Where" or test is None or node.inputs[2] is not step.source:
            return _lacking(step, "after")
        tested, kept = (views.origin(each, views.widened) for each in (graphs.operand(test, 0), step.source))
        if tested is not kept or masks.filling(graphs.operand(node, 1), known_shape(step.source)) != 0:
            return _lacking(step, "after")
        self.nan_to_zero = True
        return None

    def with_causal_mask(self, frame: Frame) -> Scores:
        """The operator adds it last and at full size, so no Where may follow and nothing may widen it."""
        for each in *self.terms, *self.factors:
            if masks.widens(known_shape(each.value)[-2:], self.shapes[each.stage][-2:]):
                return self
        if corner := self._causal_corner(self.second_bias, frame):
            return replace(self, causal=corner, second_bias=None)
        if not self.mask and (corner := self._causal_corner(self.bias, frame)):
            return replace(self, causal=corner, bias=None)
        return self

    def _causal_corner(self, bias: Term | None, frame: Frame) -> str | None:
        # On scores that are reshaped to other matrices, a triangle is none over the queries and keys.
        if bias is None or bias.times < 0 or not frame.keeps_matrices(self.shapes[bias.stage]):
            return None
        return masks.causal_corner(bias.value, self.shapes[bias.stage])

    def _passes_on(self, step: Step) -> bool:
        if step.node.op_type == "Dropout":
            training = graphs.optional_operand(step.node, 2)
            return training is None or views.scalar(training) == 0
        if views.widened(step.result) is step.source:
            return True
        if views.reshaped(step.result) is not step.source:
            return False
        self.shapes.append(known_shape(step.result))
        return True

    def _term(self, value: ir.Value, times: float = 1.0) -> Term:
        return Term(masks.before_expanding(value, self.shapes[-1]), len(self.shapes) - 1, times)

    def _multiply(self, number: float) -> Declined | None:
        # Two steps can take the lowest float to -inf, where their parts, scaled one by one, stay finite.
        if self.second_bias or (self.bias and abs(self.bias.times) != 1):
            return Declined(
                "a scale follows a bias and another scale, mask or bias", "scale the scores first"
            )
        self.scale *= number
        self.softcap *= abs(number)
        if self.mask:
            with np.errstate(over="ignore"):
                self.mask_value = float(np.float32(self.mask_value * number))
        if self.bias:
            self.bias = replace(self.bias, times=self.bias.times * number)
        return None

    def _multiply_at_run_time(self, factor: Term) -> Declined | None:
        if self.softcap or self.terms:
            return Declined("a scale that is no constant follows a mask, a bias or a cap")
        if (shape_of(factor.value) or (1,))[-1] != 1:
            return Declined("the scale may differ from key to key, so it cannot be moved onto the query")
        self.factors.append(factor)
        return None

    def _add(self, bias: Term) -> Declined | None:
        if masks.filling(bias.value, self.shapes[-1]) == 0:
            return None
        if not self.terms:
            self.bias = bias
        elif self.second_bias is None:
            self.second_bias = bias
        else:
            return Declined("the scores get more biases than Attention takes", "add the biases up first")
        return None

    def _hide(self, where: Step) -> Declined | None:
        keeps = where.node.inputs[1] is where.source
        number = masks.filling(graphs.operand(where.node, 2 if keeps else 1), self.shapes[-1])
        if number is None or math.isnan(number):
            return Declined("masked scores are set to something other than one constant number")
        if self.mask or self.second_bias:
            return Declined("a mask follows another mask or two biases", "combine them first")
        self.mask, self.mask_value = self._term(graphs.operand(where.node, 0), 1 if keeps else -1), number
        return None
