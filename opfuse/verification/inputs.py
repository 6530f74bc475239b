"""Inputs for a model that came without any."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from opfuse.core import dims, interface
from opfuse.core.facts import Array
from opfuse.core.inference.declarations import declared
from opfuse.errors import OpfuseError

# Tried in turn for the dynamic dimensions. Convolutional networks need the larger ones.
TRIAL_SIZES = (2, 5, 32, 64, 224)


def generate(model: ir.Model, size: int, fixed: Mapping[str, int], seed: int = 0) -> dict[str, Array]:
    """Random inputs. Dynamic dimensions that are not `fixed` get `size`, but a batch stays small."""
    random = np.random.default_rng(seed)
    sizes: dict[dims.Dim, int] = {dims.named(name): value for name, value in fixed.items()}
    arrays = {}
    for value in interface.required_inputs(model):
        facts = declared(value)
        if facts.dtype is None or facts.shape is None or facts.dtype.is_string():
            raise OpfuseError(f"the input '{value.name}' is not a numeric tensor of known rank")
        shape = [
            dim if isinstance(dim, int) else sizes.setdefault(dim, size if axis or size <= 5 else 2)
            for axis, dim in enumerate(facts.shape)
        ]
        # 0 and 1 are valid as ids, labels and masks alike.
        data = (
            random.standard_normal(shape) if facts.dtype.is_floating_point() else random.integers(0, 2, shape)
        )
        arrays[value.name or ""] = np.asarray(data).astype(facts.dtype.numpy())
    return arrays
