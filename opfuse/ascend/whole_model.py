"""Models for `atc --framework=5`, which takes no functions and only one opset import (or else E16005)."""

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from opfuse.ascend import fixups
from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.core.io import protos
from opfuse.core.operators.operator import DOMAIN, Operator, fused_nodes
from opfuse.core.rules import bodies
from opfuse.core.rules.inlining import Inlining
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


def _for_atc(model: ir.Model) -> io.Serialized:
    fixups.mend_nodes(model)
    serialized = io.serialize(model)
    proto = serialized.skeleton
    proto.ClearField("functions")
    for node in protos.nodes(proto):
        if node.domain in (DOMAIN, "ai.onnx"):
            node.ClearField("domain")
            node.ClearField("overload")
    fixups.mend_constants(proto)
    used = {"", *(node.domain for node in protos.nodes(proto))}
    imports = {entry.domain: entry.version for entry in proto.opset_import if entry.domain in used}
    proto.ClearField("opset_import")
    for domain, version in imports.items():
        proto.opset_import.add(domain=domain, version=version)
    return serialized


def _stays(operator: Operator) -> bool:
    is_users_to_build = bool(operator.chips) and not operator.is_huaweis and not operator.chip_nodes
    return operator.has_graph_prototype or is_users_to_build


def _inline_functions(model: ir.Model) -> None:
    for key in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[key]
    if not model.functions:
        return
    Inlining(model).drop_uncalled()  # this also takes a function of another opset
    try:
        InlinePass()(model)
    except (ir.passes.PassError, ValueError) as error:
        raise OpfuseError(
            f"the local functions cannot be inlined ({error}); pass --no-whole-model"
        ) from error
    infer(model)


def whole_models(model: ir.Model) -> WholeModels:
    """Uses the model up."""
    _inline_functions(model)
    bodies.expand(model, lambda b, fused: None if _stays(fused.operator) else bodies.body(b, fused))
    kept = {fused.operator.name: fused.operator for fused in fused_nodes(model.graph)}
    fused = _for_atc(model)
    opset, notes, expanded = model.opset_imports.get("", 1), [], None
    if bodiless := [name for name, operator in kept.items() if operator.body is None]:
        notes.append(f"There is no expanded.onnx, since {bodiless[0]} has no body: run ./compile.sh fused.")
    else:
        bodies.expand(model)
        expanded = _for_atc(model)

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
