"""Decides which fused nodes become `NPU*` nodes, and gives those the forms that ATC's plugins take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.ascend.npu import extents
from opfuse.ascend.tensors import Size
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.operators.npu_plugin import NpuPlugin, Setting
from opfuse.core.operators.operator import DOMAIN, FusedNode, IllegalOperandsError, require
from opfuse.core.rules import bodies
from opfuse.hardware.chips import Chip

ATTENTION = "NPUPromptFlashAttention"


def newest_opset(npu_type: str) -> int:
    """The newest opset in which ATC parses both this node and standard ones."""
    return 16 if npu_type == ATTENTION else 18


@dataclass(frozen=True)
class Site:
    """What became of one fused node."""

    node: str
    operator: str
    # None if it is standard nodes, for the reason given.
    npu_type: str | None
    reason: str = ""


def _plugin(call: FusedNode) -> NpuPlugin:
    operator = call.operator
    if operator.npu_plugin is None or not operator.built_in:  # a user's copy of a record inherits the field
        raise IllegalOperandsError(f"ATC has no parser plugin of its own for {operator.name}")
    return operator.npu_plugin


def _only_call(b: Builder) -> FusedNode:
    [node] = [node for node in b.nodes if node.domain == DOMAIN]
    return FusedNode.of(node)


class _Preparation:
    def __init__(self, chip: Chip, allowed: extents.Extents, with_attention: bool) -> None:
        self._chip = chip
        self._extents = allowed
        self._with_attention = with_attention
        # By the node that stays fused, or else by the one that was expanded.
        self.sites: dict[ir.Node, Site] = {}

    def lower(self, b: Builder, fused: FusedNode) -> Sequence[ir.Value] | None:
        if fused.node in self.sites:
            return None
        label, name = graphs.label(fused.node), fused.operator.name
        try:
            results = self._chip_form(b, fused)
            call = _only_call(b)
            self._check_limits(call)
        except IllegalOperandsError as error:
            reason = f"{error}; {error.hint}" if error.hint else str(error)
            self.sites[fused.node] = Site(label, name, None, reason)
            b.keep_only([])
            return bodies.body(b, fused)
        self.sites[call.node] = Site(label, name, _plugin(call).op_type)
        return results

    def _chip_form(self, b: Builder, fused: FusedNode) -> list[ir.Value]:
        operator = fused.operator
        require(fused.is_typed, "the dtype or rank of an input is unknown")
        if operator.chip_nodes is None:
            return self._plugin_form(b, fused)
        results = operator.call("chip_nodes", b, self._chip.family, *fused.inputs, **fused.attributes)
        # The chip's own call lies among standard nodes, and its plugin's form takes its place there.
        call = _only_call(b)
        place = b.nodes.index(call.node)
        b.nodes, later = b.nodes[:place], b.nodes[place + 1 :]
        try:
            replacement = dict(zip(call.node.outputs, self._plugin_form(b, call), strict=True))
        finally:
            graphs.disconnect(call.node)
            b.nodes += later
        for old, new in replacement.items():
            old.replace_all_uses_with(new)
        return [replacement.get(result, result) for result in results]

    def _plugin_form(self, b: Builder, call: FusedNode) -> list[ir.Value]:
        plugin = _plugin(call)
        require(
            self._with_attention or plugin.op_type != ATTENTION,
            f"{ATTENTION} needs opset {newest_opset(ATTENTION)} or older, in which this model cannot be written",
        )
        if plugin.nodes is None:
            return list(b.fused(call.operator, *call.inputs, **call.attributes))
        outputs = zip(call.operator.outputs, call.node.outputs, strict=False)
        read = frozenset(slot.name for slot, value in outputs if graphs.is_used(value))
        setting = Setting(self._chip.family, self._extents.bounds, read)
        return list(plugin.nodes(b, setting, *call.inputs, **call.attributes))

    def _check_limits(self, call: FusedNode) -> None:
        """A size that is not fixed passes a chip's upper limits, so each extreme is tried as well."""
        if refusal := self._chip.refusal(call.operator, call.input_facts, call.attributes):
            require(False, refusal.reason, refusal.hint)
        dimensions = [dim for facts in call.input_facts if facts for dim in facts.shape or ()]
        for point in self._extents.points(dimensions):
            inputs = [extents.facts_at(point, facts) for facts in call.input_facts]
            if refusal := self._chip.refusal(call.operator, inputs, call.attributes):
                require(False, f"{self._extents.describe(point)}, a limit may not hold: {refusal.reason}")


def prepare(
    model: ir.Model, chip: Chip, sizes: Mapping[str, Size], with_attention: bool = True
) -> list[Site]:
    """Leave only the fused nodes that `rename` turns into `NPU*` nodes. All others become their bodies.

    The model must have its facts. `sizes` are those of `--dim`.
    """
    preparation = _Preparation(chip, extents.Extents(model, sizes), with_attention)
    bodies.expand(model, preparation.lower)
    # A node that nothing reads is gone by now.
    return [site for node, site in preparation.sites.items() if not site.npu_type or node.graph is not None]
