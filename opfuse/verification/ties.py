"""An ArgMax whose two best scores differ only by rounding may give either."""

import functools

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import Array, Facts
from opfuse.core.patterns import views
from opfuse.runtime.runner import Runner
from opfuse.verification.comparison import Tolerance
from opfuse.verification.cuts import Cut
from opfuse.verification.samples import Sample

# Two scores are tied if they are this much closer than two results that count as the same.
_CLOSER = 10


def chooser_of(cut: Cut) -> ir.Node | None:
    """The original's node that picks the largest score, if the site's result is its index."""
    value = views.origin(cut.twin, views.reshaped)
    node = graphs.producer(value, "ArgMax", "TopK")
    return node if node is not None and node in cut.old[0] and value is node.outputs[-1] else None


class Ties:
    def __init__(self, original: ir.Model, cut: Cut, chooser: ir.Node, tolerance: Tolerance) -> None:
        self._original, self._cut, self._tolerance = original, cut, tolerance
        self._scores = graphs.operand(chooser, 0)
        self._axis = chooser.attributes.get_int("axis", 0 if chooser.op_type == "ArgMax" else -1)

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner.of(self._cut.before(self._original, self._scores), threads=1)

    def _leaders(self, case: Sample) -> Array:
        """[rows, classes]: whether each score is the largest, or tied with it."""
        feed = {each.name: case.feed[each.name] for each in self._runner.session.get_inputs()}
        scores = np.moveaxis(self._runner.run(feed)[f"{self._scores.name}"], self._axis, -1)
        dtype = Facts.of_array(scores).dtype
        assert dtype is not None
        rows = scores.reshape(-1, scores.shape[-1]).astype(np.float32, copy=False)
        best = rows.max(axis=1)
        with np.errstate(all="ignore"):
            return np.asarray(rows >= (best - self._tolerance.allowed(best, dtype) / _CLOSER)[:, None])

    def count(self, case: Sample) -> int:
        return int(np.count_nonzero(self._leaders(case).sum(axis=1) > 1))

    def resolved(self, case: Sample, actual: Array) -> Array:
        """The indices, with the original's wherever they name a score that is tied with the largest."""
        [expected], leaders = case.expected.values(), self._leaders(case)
        if actual.shape != expected.shape or actual.size != len(leaders):
            return actual
        columns = actual.reshape(-1)
        is_valid = (columns >= 0) & (columns < leaders.shape[1])
        is_tied = is_valid & leaders[np.arange(len(leaders)), np.where(is_valid, columns, 0)]
        return np.where(is_tied.reshape(actual.shape), expected, actual)


def depends_on(output: ir.Value, value: ir.Value) -> bool:
    seen, pending = {value}, [value]
    while pending:
        later = {each for node in pending.pop().consumers() for each in node.outputs} - seen
        seen |= later
        pending += later
    return output in seen
