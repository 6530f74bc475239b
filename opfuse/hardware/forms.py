"""A call of an operator that chips have in another form, written in that form."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import Facts, set_facts
from opfuse.core.inference import infer_new_node
from opfuse.core.operators.operator import DOMAIN, FusedNode, Operator
from opfuse.errors import OpfuseError

# The newest that ATC documents.
OPSET = 18


class ChipForm:
    """The nodes that the record's `chip_nodes` builds. They belong to no graph, so no model changes.

    Raises IllegalOperandsError if the call has no such form.
    """

    def __init__(
        self,
        operator: Operator,
        family: Family,
        inputs: Sequence[Facts | None],
        attributes: Mapping[str, Any],
    ) -> None:
        self.inputs = [None if facts is None else ir.Value() for facts in inputs]
        self.nodes: list[ir.Node] = []
        self.infer(inputs)
        b, expected = Builder(OPSET), operator.check(inputs, attributes)
        self.outputs: list[ir.Value] = operator.results(
            "chip_nodes", expected, b, family, *self.inputs, **attributes
        )
        b.keep_only(self.outputs)
        self.nodes = b.nodes
        calls = [FusedNode.of(node) for node in self.nodes if node.domain == DOMAIN]
        if len(calls) != 1 or calls[0].operator.chip_nodes:
            raise OpfuseError(f"{operator.name}: its chip_nodes must build one node of a chip's own operator")
        [self.call] = calls

    @staticmethod
    def of(fused: FusedNode, family: Family) -> "ChipForm":
        """With the node's names on its inputs and outputs, and names made from its own on the values between."""
        form = ChipForm(fused.operator, family, fused.input_facts, fused.attributes)
        label = form.call.node.name = graphs.label(fused.node)
        for index, value in enumerate(value for node in form.nodes for value in node.outputs):
            value.name = f"{label}/{index}"
        pairs = (
            *zip(form.inputs, fused.inputs, strict=True),
            *zip(form.outputs, fused.node.outputs, strict=False),
        )
        for own, original in pairs:
            if own is not None and original is not None:
                own.name = original.name
        return form

    def infer(self, inputs: Sequence[Facts | None]) -> None:
        """Give every value the facts that follow from these."""
        for value, facts in zip(self.inputs, inputs, strict=True):
            if value is not None and facts is not None:
                set_facts(value, facts)
        for node in self.nodes:
            infer_new_node(node, {"": OPSET})
