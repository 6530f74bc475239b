"""How far rounding alone moves the original's results."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from opfuse.core import io
from opfuse.core.graph.facts import Array, Facts, dtype_of
from opfuse.core.graph.names import Names
from opfuse.core.io import protos
from opfuse.runtime.runner import RunError, Runner
from opfuse.verification.comparison import TOLERANCES, rounding_step, typical_size
from opfuse.verification.inputs import Feed
from opfuse.verification.samples import Run, Sample

_NUDGES = 6
# Beyond this share of a result, a slack would excuse a real fault.
_MOST_SLACK = 0.1


def slack_of(run: Run, sample: Sample, dtype: ir.DataType) -> Array | None:
    """How far each element of a site's result moves when the last bits of its inputs change.

    Where terms cancel, that is far more than the result's own last bit.
    """
    [expected] = sample.expected.values()
    if not isinstance(expected, np.ndarray) or Facts.of_array(expected).dtype not in TOLERANCES:
        return None
    random, step = np.random.default_rng(0), 2 * rounding_step(dtype)
    floats = {name: each for name, each in sample.feed.items() if isinstance(each, np.ndarray)}
    floats = {name: each for name, each in floats.items() if Facts.of_array(each).dtype in TOLERANCES}
    middle, slack = expected.astype(np.float64), np.zeros(expected.shape)
    with np.errstate(all="ignore"):
        for _ in range(_NUDGES):
            nudged = {
                name: np.asarray(array * (1 + step * random.choice([-1, 1], array.shape))).astype(array.dtype)
                for name, array in floats.items()
            }
            [moved] = run({**sample.feed, **nudged}).values()
            if moved.shape == expected.shape:
                slack = np.fmax(slack, 2 * np.abs(moved.astype(np.float64) - middle))
        return np.asarray(np.fmin(slack, _MOST_SLACK * (np.abs(middle) + typical_size(middle))))


class NudgedOriginal:
    """The original, with each site's result moved about as far as another order of rounding would move it."""

    def __init__(
        self,
        original: ir.Model,
        errors: Mapping[ir.Value, float],
        path: Mapping[ir.Value, ir.DataType | None],
    ) -> None:
        """`errors` has the original's value of each site, and how far the rewrite was off there."""
        self._names = Names(original)
        self._strength = self._names.fresh("nudge")
        self._has_where = original.opset_imports.get("", 0) >= 9
        sites = {value.name: value for value in errors if dtype_of(value) in TOLERANCES}
        model = io.serialize(original)
        model.skeleton.graph.input.append(
            onnx.helper.make_tensor_value_info(self._strength, onnx.TensorProto.FLOAT, [])
        )
        for graph in protos.graphs(model.skeleton):
            for index in reversed(range(len(graph.node))):
                for place, name in enumerate(graph.node[index].output):
                    if (site := sites.get(name)) is not None:
                        exact = graph.node[index].output[place] = self._names.fresh(name)
                        for node in reversed(self._nudge(exact, site, errors[site], path.get(site))):
                            graph.node.insert(index + 1, node)
        self._runner = Runner.of(model)

    def _nudge(
        self, exact: str, site: ir.Value, error: float, through: ir.DataType | None
    ) -> list[onnx.NodeProto]:
        """site = exact + strength * sign * (step * |exact| + error), with a sign that looks random."""
        nodes: list[onnx.NodeProto] = []

        def emit(op_type: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(make_node(op_type, inputs, [self._names.fresh("nudge")], **attributes))
            return str(nodes[-1].output[0])

        def number(value: float) -> str:
            return emit("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.float32)))

        dtype = dtype_of(site) or ir.DataType.FLOAT
        wide = emit("Cast", exact, to=onnx.TensorProto.FLOAT)
        # Like rounding, it moves equal values alike. A sine would leave 0 alone, which may be a rounded result too.
        sign = emit("Tanh", emit("Mul", emit("Cos", emit("Mul", wide, number(12345.678))), number(100)))
        step = rounding_step(through or dtype)
        size = emit("Add", emit("Mul", emit("Abs", wide), number(step)), number(error))
        shift = emit("Mul", emit("Mul", sign, size), self._strength)
        if self._has_where:
            shift = emit("Where", emit("IsNaN", shift), number(0), shift)  # infinities stay
        if dtype == ir.DataType.DOUBLE:
            emit("Add", exact, emit("Cast", shift, to=dtype))
        else:
            emit("Cast", emit("Add", wide, shift), to=dtype)
        nodes[-1].output[0] = site.name or ""
        return nodes

    def results(self, feed: Feed, seconds: float | None) -> Iterator[dict[str, Any]]:
        """Each element is moved both ways, so that it crosses any threshold that it lies beside."""
        for strength in 1, -1, 4, -4:
            with contextlib.suppress(RunError):
                yield self._runner.run({**feed, self._strength: np.array(strength, np.float32)}, seconds)
