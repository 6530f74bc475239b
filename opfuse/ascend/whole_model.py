"""Models for `atc --framework=5`, which takes no functions and only one opset import (or else E16005)."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from opfuse.ascend.tensors import DYNAMIC, Size
from opfuse.core import bodies, dims, interface, io
from opfuse.core.inference.declarations import declared
from opfuse.core.io import protos
from opfuse.core.operator import DOMAIN, Operator, fused_nodes
from opfuse.errors import OpfuseError

DOCUMENTED_OPSETS = range(11, 19)


@dataclass(frozen=True)
class WholeModels:
    # The operators that have a graph prototype, and users' own, stay in `fused`, as nodes of the default domain.
    fused: io.Serialized
    kept: list[Operator]
    # None if a user's operator has no body.
    expanded: io.Serialized | None
    opset: int
    notes: list[str]


def input_shape(model: ir.Model, sizes: Mapping[str, Size]) -> str:
    """The value of `--input_shape`, or nothing if the model's own shapes are fixed."""

    def spell(dim: dims.Dim) -> str:
        size = dim if isinstance(dim, int) else sizes.get(dims.handle_of(dim) or "", DYNAMIC)
        return str(size) if isinstance(size, int) else "-1" if size[1] == DYNAMIC else f"{size[0]}~{size[1]}"

    shapes = {value.name: declared(value).shape or () for value in interface.required_inputs(model)}
    if all(dims.as_ints(shape) is not None for shape in shapes.values()):
        return ""
    return ";".join(f"{name}:{','.join(map(spell, shape))}" for name, shape in shapes.items())


def _single_import(model: ir.Model) -> io.Serialized:
    serialized = io.serialize(model)
    proto = serialized.skeleton
    proto.ClearField("functions")
    for node in protos.nodes(proto):
        if node.domain in (DOMAIN, "ai.onnx"):
            node.ClearField("domain")
            node.ClearField("overload")
    used = {"", *(node.domain for node in protos.nodes(proto))}
    imports = {entry.domain: entry.version for entry in proto.opset_import if entry.domain in used}
    proto.ClearField("opset_import")
    for domain, version in imports.items():
        proto.opset_import.add(domain=domain, version=version)
    return serialized


def _stays(operator: Operator) -> bool:
    return operator.has_graph_prototype or not operator.built_in


def whole_models(model: ir.Model) -> WholeModels:
    """Uses the model up."""
    bodies.expand(model, lambda b, fused: None if _stays(fused.operator) else bodies.body(b, fused))
    kept = {fused.operator.name: fused.operator for fused in fused_nodes(model.graph)}
    for key in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[key]
    try:
        if model.functions:
            InlinePass()(model)
    except (ir.passes.PassError, ValueError) as error:
        raise OpfuseError(
            f"the local functions cannot be inlined ({error}); pass --no-whole-model"
        ) from error
    fused = _single_import(model)
    opset, notes, expanded = model.opset_imports.get("", 1), [], None
    if bodiless := [name for name, operator in kept.items() if operator.body is None]:
        notes.append(f"There is no expanded.onnx, since {bodiless[0]} has no body: run ./compile.sh fused.")
    else:
        bodies.expand(model)
        expanded = _single_import(model)

    if opset not in DOCUMENTED_OPSETS:
        notes.append(
            f"The model's opset is {opset}, and whole-model ATC documents only {DOCUMENTED_OPSETS[0]} to "
            f"{DOCUMENTED_OPSETS[-1]}: export it again with one of those."
        )
    if len(fused.skeleton.opset_import) > 1:
        notes.append(
            "The model has nodes of other domains, so it keeps several opset imports. "
            "Before CANN 9.2.0-beta.2, whole-model ATC refuses that with E16005."
        )
    return WholeModels(fused, list(kept.values()), expanded, opset, notes)
