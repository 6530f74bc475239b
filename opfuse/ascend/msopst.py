"""Cases for `msopst run`, which checks an operator on the device against NumPy."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse import plugins
from opfuse.ascend import standalone
from opfuse.ascend.kernels import Kernel, formulas
from opfuse.ascend.manifest import caveat
from opfuse.ascend.singleop import ABSENT_INPUT, attribute_entries
from opfuse.ascend.tensors import DYNAMIC, NodeSpec
from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, Array, dtype_name
from opfuse.core.operators.examples import example
from opfuse.core.operators.operator import Operand, Operator

# Huawei's precision standard: the relative tolerance of each dtype, which 99% of the elements must meet.
TOLERANCES = {FLOAT32: 2.0**-10, FLOAT16: 2.0**-9, BFLOAT16: 2.0**-6}
_SHARE_ALLOWED_TO_MISS = 0.01
_TYPICAL_SIZE = 16

# msopst puts its own section header in front, so this must have none.
SETTINGS = """\
# Pass this file to `msopst run` with -conf. Without it, ATC computes every case in float16.
atc_singleop_advance_option = "--precision_mode=must_keep_origin_dtype"
"""


class NoCaseError(Exception):
    """msopst cannot run a case like the node."""


def _typical(low: int, high: int) -> int:
    return max(low, _TYPICAL_SIZE if high == DYNAMIC else min(high, _TYPICAL_SIZE))


def _tensor(slot: Operand, array: Array) -> dict[str, Any]:
    dtype = dtype_name(ir.DataType.from_numpy(array.dtype))
    return {"name": slot.name, "format": ["ND"], "type": [dtype], "shape": list(array.shape)}


def plugin_files(operator: Operator) -> dict[str, bytes]:
    """The plugin that the operator's expect function has to load, if any, by the name that it gets."""
    with contextlib.suppress(standalone.NotStandaloneError):
        standalone.source_of(operator.compute, "compute")
        return {}
    homes = (
        file
        for file in plugins.loaded_files()
        if any(each is operator for each in vars(plugins.load_plugin(file)).values())
    )
    return {f"plugin_{operator.name}.py": file.read_bytes() for file in itertools.islice(homes, 1)}


def _implementation(operator: Operator) -> str:
    try:
        return standalone.source_of(operator.compute, "compute")
    except standalone.NotStandaloneError:
        return f"""# This operator's NumPy function cannot be written out, so opfuse must be installed.
from pathlib import Path

from opfuse import plugins
from opfuse.core.operators.operator import OPERATORS

plugins.load_installed()
if {operator.name!r} not in OPERATORS or OPERATORS[{operator.name!r}].built_in:
    for name in {list(plugin_files(operator))}:
        plugins.load_plugin(Path(__file__).with_name(name))
compute = OPERATORS[{operator.name!r}].compute
"""


def _expect_source(operator: Operator, implementation: str, remark: str) -> str:
    """msopst passes tensors as dicts, by name, and leaves absent inputs out."""
    defaults = {each.name: each.default for each in operator.attributes}
    return f'''"""The expected results of {operator.name}, for msopst. {remark}"""

{implementation}

def _input_array(tensor):
    # A scalar arrives as a list of one.
    return tensor["value"].reshape(tensor.get("shape", tensor["value"].shape))


def expect(**given):
    names = {[slot.name for slot in operator.inputs]}
    inputs = [_input_array(given[name]) if name in given else None for name in names]
    attributes = {{name: given.get(name, default) for name, default in {defaults}.items()}}
    results = compute(*inputs, **attributes)
    return list(results) if isinstance(results, (list, tuple)) else [results]
'''


def expect_file(operator: Operator) -> str:
    return _expect_source(operator, _implementation(operator), caveat(operator))


def expect_files(operator: Operator, kernel: Kernel | None = None) -> dict[str, str | bytes]:
    """The operator's expect function, and what that loads."""
    name = f"expect_{operator.name}.py"
    if kernel and kernel.is_renamed:
        implementation = formulas.numpy_source(kernel.variants[0].expression)
        return {name: _expect_source(operator, implementation, "Its kernel is in kernels/.")}
    return {**plugin_files(operator), name: expect_file(operator)}


def _typical_shapes(spec: NodeSpec) -> list[tuple[int, ...] | None]:
    shapes = [tensor.sized(_typical) if tensor else None for tensor in spec.inputs]
    if spec.kernel is None:
        return shapes
    # The inputs broadcast, so on each axis the dynamic sizes follow a fixed one, or else the largest of them.
    tensors = [tensor for tensor in spec.inputs if tensor]
    sizes: dict[int, list[tuple[bool, int]]] = {}
    for tensor in tensors:
        for axis, size in enumerate(tensor.sized(_typical), -len(tensor.shape)):
            sizes.setdefault(axis, []).append((tensor.shape[axis] not in (DYNAMIC, 1), size))

    def fitted(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            max(sizes[axis])[1] if size == DYNAMIC else size for axis, size in enumerate(shape, -len(shape))
        )

    return [fitted(tensor.shape) if tensor else None for tensor in spec.inputs]


def _without_gaps(operator: Operator, arrays: Sequence[Array | None]) -> list[Array | None]:
    """msopst writes input files by slot but reads them by count, so no absent input may precede a present one."""
    filled = list(arrays)
    last = max((index for index, array in enumerate(arrays) if array is not None), default=0)
    for index, slot in enumerate(operator.inputs[:last]):
        if filled[index] is None:
            if not slot.placeholder:
                raise NoCaseError(
                    f"msopst cannot leave out {slot.name} and pass the later {operator.inputs[last].name}"
                )
            filled[index] = np.zeros((1, 1), np.float32)
    return filled


def case(spec: NodeSpec, name: str) -> tuple[dict[str, Any], Mapping[str, Array]]:
    """One case like the node, and its input files by their paths from the case's JSON."""
    operator = spec.fused.operator
    if any(tensor and 0 in tensor.shape for tensor in spec.inputs):
        raise NoCaseError("an input is empty")
    shapes = zip(spec.inputs, _typical_shapes(spec), strict=True)
    like = [(tensor.dtype, shape) if tensor and shape is not None else None for tensor, shape in shapes]
    arrays, attributes = example(operator, like, spec.fused.attributes)
    results = operator(*arrays, **attributes)
    files: dict[str, Array] = {}
    inputs = []
    for slot, array in zip(operator.inputs, _without_gaps(operator, arrays), strict=True):
        if array is not None and array.ndim == 0:
            # msopst fails on a file for the shape [], and takes a bare 0 for no value.
            inputs.append({**_tensor(slot, array), "value": [array.item()]})
        elif array is not None:
            files[path := f"data/{name}_{slot.name}.bin"] = array
            inputs.append({**_tensor(slot, array), "value": path})
        elif not slot.cpu_only:
            inputs.append({"name": slot.name, **ABSENT_INPUT})
    tolerance = max(
        TOLERANCES.get(ir.DataType.from_numpy(each.dtype), TOLERANCES[FLOAT32]) for each in results
    )
    description = {
        "case_name": f"Test_{name}",
        "op": operator.name,
        "calc_expect_func_file": f"expect_{operator.name}.py:expect",
        "error_threshold": [tolerance, _SHARE_ALLOWED_TO_MISS],
        "input_desc": inputs,
        "output_desc": [_tensor(slot, each) for slot, each in zip(operator.outputs, results, strict=False)],
        "attr": attribute_entries(attributes, operator),
    }
    return description, files
