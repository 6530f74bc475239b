"""Inputs for a model that came without any."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opfuse.core import dims, graphs, views
from opfuse.core.examples import random_array
from opfuse.core.facts import Array, facts_of, shape_of
from opfuse.core.inference.shapes import RESHAPES
from opfuse.core.operator import DOMAIN
from opfuse.errors import OpfuseError
from opfuse.runtime.memory import available_bytes

_KEEP_LABELS = (
    *RESHAPES,
    "Cast",
    "Slice",
    "Pad",
    "Concat",
    "Where",
    "Expand",
    "Transpose",
    "Gather",
    "Add",
    "Sub",
)
_SEARCH_LIMIT = 256


@dataclass(frozen=True)
class Trial:
    size: int
    # Whether each dimension gets a size of its own and labels cover their range. If not, integers are 0 or 1.
    varied: bool = False


# Tried in turn. Convolutional networks need the larger sizes.
TRIALS = (Trial(2, True), Trial(5, True), Trial(2), Trial(5), Trial(32), Trial(64), Trial(224))


def _index_limits(node: ir.Node, value: ir.Value) -> Iterator[dims.Dim]:
    data = shape_of(node.inputs[0]) if node.inputs[0] is not None else None
    if graphs.optional_operand(node, 1) is value and data:
        if graphs.is_op(node, "Gather", "GatherElements"):
            yield data[node.attributes.get_int("axis", 0) % len(data)]
        elif graphs.is_op(node, "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss") or (
            node.domain == DOMAIN and node.attributes.get_int("vocab_end_index") == -1
        ):
            yield data[1 % len(data)]
    elif graphs.is_op(node, "Mod"):
        yield int(views.scalar(node.inputs[1]) or 2)


def _label_count(start: ir.Value) -> int:
    """How many values from 0 up are valid for an integer input; 2 for one that indexes nothing, like a mask."""
    reached, limits, shard_ends = [start], [], [2]
    for value in reached:
        for node in value.consumers():
            limits += [limit for limit in _index_limits(node, value) if isinstance(limit, int)]
            if node.domain == DOMAIN:
                shard_ends.append(node.attributes.get_int("vocab_end_index", 0))
            elif graphs.is_op(node, *_KEEP_LABELS) and len(reached) < _SEARCH_LIMIT:
                dtype = facts_of(node.outputs[0]).dtype
                if dtype is not None and dtype.is_integer() and node.outputs[0] not in reached:
                    reached.append(node.outputs[0])
    return max(1, min(limits, default=max(shard_ends)))


def generate(values: Sequence[ir.Value], trial: Trial, seed: int = 0) -> dict[str, Array]:
    """A random array for each value, by its facts."""
    random = np.random.default_rng(seed)
    chosen: dict[dims.Dim, int] = {}

    def size_of(axis: int, dim: dims.Dim) -> int:
        # A batch stays small.
        usual = trial.size + len(chosen) % 3 * trial.varied if axis or trial.size <= 5 else 2
        return dims.evaluate(dim, lambda part: chosen.setdefault(part, usual))

    arrays = {}
    for value in values:
        facts = facts_of(value)
        if facts.dtype is None or facts.shape is None or facts.dtype.is_string():
            raise OpfuseError(
                f"'{value.name}' is not a numeric tensor of known rank, so no input can be made for it"
            )
        shape = [max(size_of(axis, dim), 0) for axis, dim in enumerate(facts.shape)]
        if np.prod(shape, dtype=float) * 16 > available_bytes():
            raise OpfuseError(f"'{value.name}' is too large for memory")
        array = random_array(random, facts.dtype, shape)
        if trial.varied and facts.dtype.is_integer():
            count = min(_label_count(value), np.iinfo(array.dtype).max)
            array = np.asarray(random.integers(0, count, shape)).astype(array.dtype)
        arrays[value.name or ""] = array
    return arrays
