"""Small random operands for an operator, in the likeness of a given call."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.graph.facts import Array
from opfuse.core.operators.operator import Operator
from opfuse.errors import OpfuseError

MAX_ELEMENTS = 1 << 20


def random_array(random: np.random.Generator, dtype: ir.DataType, shape: Sequence[int]) -> Array:
    """Standard normal floats, or 0 and 1, which are valid as ids, labels and masks alike."""
    data = random.standard_normal(shape) if dtype.is_floating_point() else random.integers(0, 2, shape)
    return np.asarray(data).astype(dtype.numpy())


def example(
    operator: Operator,
    inputs: Sequence[tuple[ir.DataType, Sequence[int]] | None],
    attributes: Mapping[str, Any],
    seed: int = 0,
) -> tuple[list[Array | None], dict[str, Any]]:
    """Inputs and attributes. Large dimensions shrink, and those that were equal stay so."""
    shapes = [each[1] for each in inputs if each]
    sizes = {size: size for shape in shapes for size in shape}
    while oversized := [shape for shape in shapes if math.prod(map(sizes.__getitem__, shape)) > MAX_ELEMENTS]:
        largest = max(oversized[0], key=sizes.__getitem__)
        sizes[largest] = (sizes[largest] + 1) // 2
    random = np.random.default_rng(seed)
    arrays = [each and random_array(random, each[0], [sizes[size] for size in each[1]]) for each in inputs]
    if operator.example is None:
        return list(arrays), dict(attributes)
    answer = operator.call("example", random, *arrays, **attributes)
    if len(answer) != 2 or not isinstance(answer[1], Mapping):
        raise OpfuseError(f"{operator.name}: its example must return (arrays, attributes)")
    fitted, changed = answer
    return list(fitted), dict(changed)
