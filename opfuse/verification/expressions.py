"""A second look at an Elementwise that differs, since a chain can magnify a last bit inside itself.

Its expression, run as standard nodes, rounds as the original does and must agree everywhere. Only its kernel is
excused, at the elements that a last bit of one step decides.
"""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opfuse.core import io
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, Array, dtype_of, facts_of
from opfuse.core.inference import infer
from opfuse.core.rules import bodies
from opfuse.runtime.runner import Runner
from opfuse.verification.comparison import TOLERANCES, Tolerance, differing, rounding_step
from opfuse.verification.cuts import Cut
from opfuse.verification.pair import Pair
from opfuse.verification.samples import Sample
from opfuse.verification.sensitivity import NudgedOriginal

# ONNX Runtime's error in these is a last bit of 1, however small the result.
_COARSE = "Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Mish", "Elu", "Selu"


def steps(cut: Cut) -> dict[ir.Value, float]:
    """The original's float values inside the site, each with the error that it may have beyond its last bits."""
    return {
        value: rounding_step(FLOAT32) if graphs.is_op(node, *_COARSE) else 0.0
        for node in cut.old[0]
        for value in node.outputs
        if dtype_of(value) in TOLERANCES and not facts_of(value).constant
    }


def _loaded(serialized: io.Serialized) -> ir.Model:
    model = io.load(serialized.to_proto())
    infer(model)
    return model


class SecondLook:
    def __init__(self, pair: Pair, cut: Cut, tolerance: Tolerance) -> None:
        self._pair, self._cut, self._tolerance = pair, cut, tolerance
        self._name = f"{cut.site.name}"

    @functools.cached_property
    def _written_out(self) -> Callable[[Sample], Array]:
        model = _loaded(self._cut.after(self._pair.fused))
        bodies.expand(model)
        runner, names = Runner.of(io.serialize(model), threads=1), [each.name for each in model.graph.inputs]
        return lambda case: runner.run({f"{name}": case.feed[f"{name}"] for name in names})[self._name]

    @functools.cached_property
    def _nudged(self) -> list[NudgedOriginal]:
        """One step at a time, since the nudges of two could cancel."""
        model = _loaded(self._cut.before(self._pair.original))
        return [NudgedOriginal(model, {value: error}, {}) for value, error in steps(self._cut).items()]

    def result(self, case: Sample, actual: Array) -> Array:
        """The kernel's result, with that of the standard nodes wherever the kernel is excused or they are wrong."""
        expected, written_out = case.expected[self._name], self._written_out(case)
        if not expected.shape == actual.shape == written_out.shape:
            return actual
        wrong = differing(expected, written_out, self._tolerance)
        unexcused = differing(expected, actual, self._tolerance) & ~wrong
        names = {value.name for value in self._cut.with_siblings[1]}
        feed = {name: each for name, each in case.feed.items() if name in names}
        for nudged in self._nudged:
            if not unexcused.any():
                break
            for results in nudged.results(feed, None):
                unexcused &= ~differing(expected, results[self._name], self._tolerance)
        return np.where(unexcused, actual, written_out)
