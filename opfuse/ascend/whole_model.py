"""Models for `atc --framework=5`, which takes no functions and only one opset import (or else E16005)."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from opfuse.ascend import fixups, folding, npu
from opfuse.ascend.kernels import Kernel, holds_expression
from opfuse.ascend.lowering import contrib, opsets
from opfuse.ascend.tensors import Size
from opfuse.core import io, progress
from opfuse.core.inference import infer
from opfuse.core.io import protos
from opfuse.core.operators.operator import DOMAIN, FusedNode, Operator, fused_nodes
from opfuse.core.rules import bodies
from opfuse.core.rules.inlining import Inlining
from opfuse.errors import OpfuseError
from opfuse.hardware.chips import Chip

DOCUMENTED_OPSETS = range(11, 19)
# At 18, several of ATC's plugins lose a reduction's axes.
_NEWEST_OPSET = 17
# The attention's plugin is not registered for 17 and 18.
_ATTENTION_OPSET = 16
# A node has to run as what it is, so until it is written it carries its generated type under this key.
_GENERATED_TYPE = "opfuse.generated_type"


@dataclass(frozen=True)
class WholeModels:
    # The operators that have a graph prototype, and users' own, stay in `fused`, as nodes of the default domain.
    fused: io.Serialized
    # Those that need a parser plugin in the folder. A generated type has its own, beside its kernel.
    kept: list[Operator]
    # None if a user's operator has no body.
    expanded: io.Serialized | None
    opset: int
    notes: list[str]
    # With the nodes that ATC's own plugins parse. None without `expanded`, or without a chip.
    built_in: io.Serialized | None = None
    sites: Sequence[npu.Site] = ()
    # The models to write, by name, each with what ONNX Runtime needs to give it the meaning that it has for ATC.
    runnable: Mapping[str, io.Serialized] = field(default_factory=dict)

    @property
    def by_name(self) -> dict[str, io.Serialized]:
        return {name: getattr(self, name) for name in self.runnable}


def inline_functions(model: ir.Model) -> None:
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


def clone(model: ir.Model) -> ir.Model:
    copied = model.clone()
    copied.meta.update(model.meta)
    infer(copied)
    return copied


def _with_own_skeleton(model: io.Serialized) -> io.Serialized:
    return dataclasses.replace(model, skeleton=copy.deepcopy(model.skeleton))


def _lower(model: ir.Model, newest_opset: int = _NEWEST_OPSET) -> tuple[io.Serialized, list[str]]:
    """Every standard node in a form that ATC reads rightly. Fused nodes keep their domain and functions."""
    own = model.opset_imports.get("", DOCUMENTED_OPSETS[0])
    notes = opsets.convert(model, min(max(own, DOCUMENTED_OPSETS[0]), newest_opset))
    folding.fold(model)
    fixups.mend_nodes(model)
    bodies.attach_functions(model)
    serialized = io.serialize(model)
    fixups.mend_constants(serialized.skeleton)
    fixups.mend_names(serialized.skeleton)
    return serialized, notes


def _in_default_domain(proto: onnx.ModelProto) -> None:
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


def opset_of(model: io.Serialized) -> int:
    return next((each.version for each in model.skeleton.opset_import if not each.domain), 1)


def expanded_model(model: ir.Model) -> tuple[io.Serialized, list[str]]:
    """Uses the model up. It must be `prepared`. A user's operator without a body stays."""
    progress.step("Lowering expanded.onnx")
    bodies.expand(model, lambda b, fused: bodies.body(b, fused) if fused.operator.body else None)
    expanded, notes = _lower(model)
    _in_default_domain(expanded.skeleton)
    return expanded, notes


def _built_in_model(
    source: ir.Model, chip: Chip, sizes: Mapping[str, Size], with_attention: bool = True
) -> tuple[io.Serialized | None, list[npu.Site], list[str]]:
    """There is no model if it would be the expanded one."""
    model = clone(source)
    sites = npu.prepare(model, chip, sizes, with_attention)
    types = {site.npu_type for site in sites if site.npu_type}
    if not types:
        return None, sites, []
    progress.step("Lowering built_in.onnx")
    built_in, notes = _lower(model, _ATTENTION_OPSET if npu.ATTENTION in types else _NEWEST_OPSET)
    if npu.ATTENTION in types and opset_of(built_in) > _ATTENTION_OPSET:
        without, sites, _ = _built_in_model(source, chip, sizes, with_attention=False)
        return without, sites, [f"{npu.ATTENTION} needs opset {_ATTENTION_OPSET}. {note}" for note in notes]
    if opset_of(built_in) not in DOCUMENTED_OPSETS:
        reason = f"ATC parses no such node at opset {opset_of(built_in)}"
        return None, [dataclasses.replace(site, npu_type=None, reason=reason) for site in sites], []
    npu.rename(built_in.skeleton)
    _in_default_domain(built_in.skeleton)
    return built_in, sites, []


def _stays(fused: FusedNode, kernels: Mapping[ir.Node, Kernel]) -> bool:
    operator = fused.operator
    if holds_expression(operator):
        return fused.node in kernels
    is_users_to_build = bool(operator.chips) and not operator.is_huaweis and not operator.chip_nodes
    return operator.has_graph_prototype or is_users_to_build


def _with_generated_types(proto: onnx.ModelProto, kernels: Iterable[Kernel]) -> None:
    by_type = {kernel.type: kernel for kernel in kernels}
    for node in protos.nodes(proto):
        for mark in [each for each in node.metadata_props if each.key == _GENERATED_TYPE]:
            by_type[mark.value].rename(node)
            node.metadata_props.remove(mark)


def prepared(model: ir.Model) -> list[str]:
    """Leaves only standard and fused nodes, as far as the others have a standard form. Returns notes."""
    inline_functions(model)
    notes = contrib.expand(model)
    fixups.mend_nodes(model)  # a branch that returns an outer value could not be copied
    return notes


def whole_models(
    model: ir.Model,
    chip: Chip | None = None,
    sizes: Mapping[str, Size] | None = None,
    grouped: ir.Model | None = None,
    kernels: Mapping[ir.Node, Kernel] | None = None,
) -> WholeModels:
    """Uses the models up. `grouped` is the model after the pass `elementwise`, and is for fused.onnx alone."""
    notes, kernels = prepared(model), kernels or {}
    runnable: dict[str, io.Serialized] = {}
    sites: list[npu.Site] = []
    expanded = built_in = None
    if bodiless := [each.operator.name for each in fused_nodes(model.graph) if each.operator.body is None]:
        notes.append(f"There is no expanded.onnx, since {bodiless[0]} has no body: run ./compile.sh fused.")
    else:
        expanded, more_notes = expanded_model(clone(model))
        runnable["expanded"] = expanded
        notes += more_notes
    if expanded and chip:
        built_in, sites, more_notes = _built_in_model(model, chip, sizes or {})
        notes += more_notes
        runnable["built_in"] = _with_own_skeleton(built_in) if built_in else expanded
        if built_in:
            npu.runnable(runnable["built_in"].skeleton)
        built_in = built_in or expanded

    if grouped is not None and grouped is not model:
        notes += prepared(model := grouped)
    bodies.expand(model, lambda b, fused: None if _stays(fused, kernels) else bodies.body(b, fused))
    staying = fused_nodes(model.graph)
    renamed = {node for node, kernel in kernels.items() if kernel.is_renamed}
    kept = {each.operator.name: each.operator for each in staying if each.node not in renamed}
    if expanded and not staying:
        fused = expanded
    else:
        progress.step("Lowering fused.onnx")
        for node in renamed:
            node.metadata_props[_GENERATED_TYPE] = kernels[node].type
        runnable["fused"], more_notes = _lower(model)
        notes += more_notes
        fused = _with_own_skeleton(runnable["fused"])
        _with_generated_types(fused.skeleton, kernels.values())
        _in_default_domain(fused.skeleton)
    if len(fused.skeleton.opset_import) > 1:
        notes.append(
            "The model has nodes of other domains, so it keeps several opset imports. "
            "Before CANN 9.2.0-beta.2, whole-model ATC refuses that with E16005."
        )
    notes = list(dict.fromkeys(notes))
    return WholeModels(
        fused, list(kept.values()), expanded, opset_of(fused), notes, built_in, sites, runnable
    )
