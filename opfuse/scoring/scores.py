"""The scores of some logits in standard nodes. The passes fuse them, and verification has them to compare with."""

import functools

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import FLOAT32, INT64, known_shape
from opfuse.custom_ops._statistics import LOWEST

IGNORED = -100
_END = np.iinfo(np.int64).max


def _unless(b: Builder, faults: ir.Value, value: ir.Value, message: str) -> ir.Value:
    """The value, but the run fails if any of `faults` is true. ONNX Runtime's error gives the Gather's name."""
    count = b.reduce("ReduceSum", b.cast(b.as_vector(faults), INT64), [0])
    zero = b.Gather(b.constant([0]), count)
    b.nodes[-1].name = message
    return b.Add(value, zero)


class Scores:
    """Each score is an attribute, and is built when it is first read."""

    def __init__(self, b: Builder, logits: ir.Value, labels: ir.Value, shift: bool) -> None:
        self._b, self._logits, self._labels, self._shift = b, logits, labels, shift
        self._last_axis = len(known_shape(labels)) - 1
        self._rows = b.as_matrix(b.cast(logits, FLOAT32))

    def _part(self, value: ir.Value, start: int, end: int, axis: int) -> ir.Value:
        b = self._b
        return b.Slice(value, b.constant([start]), b.constant([end]), b.constant([axis]))

    @functools.cached_property
    def _positions(self) -> ir.Value:
        return self._part(self._b.Shape(self._logits), 0, -1, 0)

    @functools.cached_property
    def _targets(self) -> ir.Value:
        """Each row's label. With a shift, the labels move and not the logits, so a last position has none."""
        b, labels = self._b, self._labels
        misfit = b.Not(b.Equal(b.Shape(labels), self._positions))
        labels = _unless(
            b, misfit, labels, "labels must have the shape of the logits without their last axis"
        )
        if self._shift:
            first, rest = (self._part(labels, *run, self._last_axis) for run in ((0, 1), (1, _END)))
            labels = b.Concat(rest, b.Expand(b.constant(IGNORED), b.Shape(first)), axis=self._last_axis)
        # Taking one for each row proves that they are as many, whatever the model calls its sizes.
        count = b.reduce("ReduceProd", self._positions, [0])
        return b.Gather(b.as_vector(labels), b.Range(b.constant(0), count, b.constant(1)))

    @functools.cached_property
    def _ignored(self) -> ir.Value:
        return self._b.Equal(self._targets, IGNORED)

    @functools.cached_property
    def _log_probabilities(self) -> ir.Value:
        return self._b.LogSoftmax(self._rows, axis=1)

    @functools.cached_property
    def _picked(self) -> ir.Value:
        b = self._b
        labels = b.Where(self._ignored, 0, self._targets)
        classes = self._part(b.Shape(self._logits), -1, _END, 0)
        outside = b.Concat(b.Less(labels, 0), b.Greater(labels, b.Sub(classes, 1)), axis=0)
        labels = _unless(b, outside, labels, f"a label is out of range: each must be a class or {IGNORED}")
        picked = b.GatherElements(self._log_probabilities, b.unsqueeze(labels, [1]), axis=1)
        # Not a product with 0: an ignored row may hold NaN.
        return b.Where(self._ignored, 0, b.squeeze(picked, [1]))

    def _by_position(self, rows: ir.Value) -> ir.Value:
        shaped = self._b.reshape(rows, self._positions, known_shape(self._logits)[:-1])
        return self._part(shaped, 0, -1, self._last_axis) if self._shift else shaped

    @property
    def loss(self) -> ir.Value:
        b = self._b
        count = b.cast(b.reduce("ReduceSum", b.cast(b.Not(self._ignored), INT64), [0]), FLOAT32)
        return b.Div(b.Neg(b.reduce("ReduceSum", self._picked, [0])), count)

    @property
    def log_prob(self) -> ir.Value:
        return self._by_position(self._picked)

    @property
    def entropy(self) -> ir.Value:
        b = self._b
        # The bound makes a masked class add 0, and not 0 * -inf.
        terms = b.Mul(b.Exp(self._log_probabilities), b.Clip(self._log_probabilities, LOWEST))
        return self._by_position(b.Neg(b.reduce("ReduceSum", terms, [1])))

    @property
    def argmax(self) -> ir.Value:
        return self._by_position(self._b.ArgMax(self._rows, axis=1, keepdims=0))
