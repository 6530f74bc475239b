"""manifest.json: what each fused node needs on the device."""

import contextlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from opfuse.ascend import kernels
from opfuse.ascend.singleop import type_name
from opfuse.ascend.tensors import NodeSpec
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_name
from opfuse.core.io import folders, protos
from opfuse.core.operators.operator import Operator
from opfuse.errors import OpfuseError
from opfuse.hardware.chips import Chip
from opfuse.hardware.tiling import Plan
from opfuse.report.report import Miss

FORMAT_VERSION = 1
PRODUCER = "opfuse atc"
MAX_ELEMENTS = 2**31 - 1
NOT_DEPLOYABLE = "not deployable"

_ACLNN_TYPES = {
    "bool": "bool",
    "int": "int64_t",
    "float": "float",
    "string": "char*",
    "list_int": "const aclIntArray*",
    "list_float": "const aclFloatArray*",
}


def caveat(operator: Operator) -> str:
    """What to say wherever the operator is exported for ATC."""
    if operator.has_graph_prototype:
        return ""
    if not operator.is_huaweis:
        return (
            f"{operator.name} is your own operator: build and install it from its msopgen definition first."
        )
    return f"Huawei documents {operator.name} for aclnn only: whether ATC compiles it is unconfirmed."


def caveat_for(spec: NodeSpec) -> str:
    if spec.kernel is None:
        return caveat(spec.fused.operator)
    return f"Single operators and fused.onnx need the generated kernels installed: see {kernels.SCRIPT}."


def too_large(spec: NodeSpec) -> bool:
    shapes = (tensor.sized(max) for tensor in (*spec.inputs, *spec.outputs) if tensor)
    return any(math.prod(shape) > MAX_ELEMENTS for shape in shapes)


def obstacle(spec: NodeSpec, chip: Chip) -> str | None:
    """Why a node that the chip's target has kept gets no entry, if it gets none."""
    if too_large(spec):
        return f"a tensor can have more than {MAX_ELEMENTS} elements: narrow --dim"
    for name, value in spec.fused.attributes.items():
        if any(isinstance(each, float) and not math.isfinite(each) for each in np.ravel(value).tolist()):
            return f"{name} is {value}, which JSON cannot hold"
    # A limit lets a dynamic size pass, but --dim may put it beyond.
    if reason := chip.objection_to_call(spec.fused.operator, spec.largest_inputs, spec.fused.attributes):
        return f"at the largest sizes that --dim allows, {reason}"
    return None


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda found: found[1].upper(), name)


def _spelled(argument: dict[str, Any]) -> str:
    if "tensor" in argument or isinstance(argument["value"], tuple):
        return str(argument["name"])
    return "nullptr" if argument["value"] is None else json.dumps(argument["value"])


def aclnn_call(spec: NodeSpec) -> dict[str, Any]:
    operator, node = spec.fused.operator, spec.fused.node
    arguments: dict[str, dict[str, Any]] = {}

    def add_tensors(slots: Sequence[Any], tensors: Sequence[Any], values: Sequence[Any], c_type: str) -> None:
        for index, (slot, tensor) in enumerate(zip(slots, tensors, strict=True)):
            if slot.cpu_only:
                continue
            if tensor is not None:
                details = {
                    "tensor": values[index].name,
                    "dtype": type_name(tensor.dtype),
                    "shape": list(tensor.shape),
                }
                arguments[slot.name] = {"type": c_type, **details}
            else:
                arguments[slot.name] = {"type": c_type, "value": None}

    add_tensors(operator.inputs, spec.inputs, spec.fused.inputs, "const aclTensor*")
    for each in operator.attributes:
        arguments[each.name] = {"type": _ACLNN_TYPES[each.kind], "value": spec.fused.attributes[each.name]}
    add_tensors(operator.outputs, spec.outputs, node.outputs, "aclTensor*")

    for name, c_type in operator.aclnn_types.items():
        arguments[name]["type"] = c_type

    ordered = [{"name": _camel_case(name), **arguments[name]} for name in operator.aclnn_order or arguments]
    spelled = map(_spelled, ordered)
    function = operator.aclnn_name or f"aclnn{operator.name}"
    return {
        "arguments": ordered,
        "calls": [
            f"{function}GetWorkspaceSize({', '.join(spelled)}, &workspaceSize, &executor)",
            f"{function}(workspace, workspaceSize, executor, stream)",
        ],
    }


def _tiling(spec: NodeSpec, chip: Chip) -> dict[str, Any]:
    """The tiling of the largest shapes that the ranges allow."""
    operator = spec.fused.operator
    if spec.kernel:
        return {"source": "none", "reason": "generated, for each call's shapes"}
    if operator.tiling is None:
        return {"source": "none", "reason": "opfuse knows no tiling for this operator"}
    if any(tensor and tensor.largest is None for tensor in spec.inputs):
        return {"source": "none", "reason": "a dimension has no upper bound: pass --dim"}
    shapes = [tensor.largest if tensor else None for tensor in spec.inputs]
    match operator.call("tiling", chip, *shapes, **spec.fused.attributes):
        case [Plan() as plan]:
            return plan.to_dict()
    raise OpfuseError(f"{operator.name}: its tiling must return a Plan")


def _step(node: ir.Node) -> str:
    """A standard node as one line, with its constants written out."""

    def spelled(value: ir.Value | None) -> str:
        if value is not None and value.const_value is not None:
            return f"{dtype_name(value.const_value.dtype)}({value.const_value.numpy().tolist()})"
        return repr(value.name if value else "")

    arguments = [
        *map(spelled, node.inputs),
        *(f"{name}={each.value}" for name, each in node.attributes.items()),
    ]
    return f"{', '.join(map(spelled, node.outputs))} = {node.op_type}({', '.join(arguments)})"


def _form(spec: NodeSpec) -> dict[str, Any]:
    """What has to be computed around the call."""
    if spec.source is None or spec.form is None:
        return {}
    steps, place = list(map(_step, spec.form.nodes)), spec.form.nodes.index(spec.fused.node)
    return {"stands_for": spec.source.operator.name, "before": steps[:place], "after": steps[place + 1 :]}


def node_record(spec: NodeSpec, chip: Chip, entry: str | None) -> dict[str, Any]:
    """`entry` is the name of the node's entry in ops.json; a node with an obstacle has none."""
    operator = spec.fused.operator
    record = {"node": graphs.label(spec.fused.node), "op": operator.name}
    if entry is None:
        return {**record, "status": NOT_DEPLOYABLE, "reason": obstacle(spec, chip)}
    return {
        **record,
        "status": "documented" if operator.has_graph_prototype else "experimental",
        "reason": caveat_for(spec),
        "entry": entry,
        "om": f"{entry}.om",
        **_form(spec),
        **({"kernel": spec.kernel.source} if spec.kernel else {}),
        "aclnn": aclnn_call(spec),
        "tiling": _tiling(spec, chip),
    }


def refusal_record(miss: Miss) -> dict[str, Any]:
    record = {"node": miss.node, "op": miss.refused, "status": NOT_DEPLOYABLE, "reason": miss.reason}
    return {**record, "hint": miss.hint} if miss.hint else record


def manifest(
    chip: Chip, nodes: Sequence[dict[str, Any]], notes: Sequence[str], files: Sequence[str]
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "producer": PRODUCER,
        "soc_version": chip.name,
        "chip": {
            "product": str(chip.family),
            "cube_cores": chip.cube_cores,
            "vector_cores": chip.vector_cores,
            "ub_bytes": chip.usable_ub_bytes,
        },
        "notes": list(notes),
        "nodes": list(nodes),
        "files": list(files),
    }


def _has_data_file(model: Path) -> bool:
    """Whether the model keeps its weights in a file of its own name and `.data`."""
    data = model.with_name(f"{model.name}.data")
    with contextlib.suppress(OSError, DecodeError):
        tensors = protos.tensors(onnx.load(model, load_external_data=False)) if data.is_file() else ()
        return any(protos.external_entries(each).get("location") == data.name for each in tensors)
    return False


def listed_earlier(folder: Path) -> list[str]:
    """What an earlier export to this folder wrote."""
    path = folder / folders.MANIFEST
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        earlier = json.loads(path.read_bytes())
        names = earlier["files"]
        if earlier["producer"] == PRODUCER and all(isinstance(name, str) for name in names):
            # Not every release lists the models' data files.
            models = [name for name in names if name.endswith(".onnx") and _has_data_file(folder / name)]
            return [*names, *(f"{name}.data" for name in models)]
    raise OpfuseError(f"cannot write {path}: it is not from an earlier export; choose another folder")
