"""Turns the driver's decisions into entries in the report."""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import FLOATING, facts_of
from opfuse.core.inference.shapes import RESHAPES
from opfuse.core.operators.operator import DOMAIN
from opfuse.core.rules import Declined, Rule
from opfuse.core.rules.editing import Edit
from opfuse.report.findings import Box, Fusion, Miss


def _bytes(value: ir.Value) -> dims.Dim:
    facts = facts_of(value)
    if facts.constant or (facts.dtype is not None and facts.dtype not in FLOATING):
        return 0
    if facts.shape is None or facts.dtype is None:
        return dims.unknown()
    return dims.product(facts.shape) * int(facts.dtype.itemsize)


def _is_idle_cast(node: ir.Node, read: Sequence[ir.Value]) -> bool:
    return node.op_type == "Cast" and facts_of(read[0]).dtype == facts_of(node.outputs[0]).dtype


def _intermediate_bytes(edit: Edit) -> dims.Dim:
    """The float tensors that are no longer computed. A reshape holds no memory of its own."""
    values, replaced = [], set(edit.replaced)
    for node, read in edit.removed.items():
        if node.op_type == "SoftmaxCrossEntropyLoss":
            values.append(read[0])  # it computes log-probabilities of that size
        elif node.op_type not in RESHAPES and node.domain != DOMAIN and not _is_idle_cast(node, read):
            values.extend(value for value in node.outputs if value not in replaced)
    return sum(map(_bytes, values))


def _is_setting(value: ir.Value) -> bool:
    """A small constant such as a list of axes, which would only clutter a picture."""
    facts = facts_of(value)
    is_float = facts.dtype in FLOATING
    return facts.constant and facts.elements is not None and (not is_float or facts.rank == 0)


def _sketch(reads: Mapping[ir.Node, Sequence[ir.Value | None]]) -> tuple[Box, ...]:
    """The nodes, and the tensors that they read from outside."""
    nodes = [node for node in reads if node.op_type != "Constant"]
    places: dict[ir.Node | ir.Value, int] = {node: index for index, node in enumerate(nodes)}
    boxes, outside = [], []
    for node in nodes:
        sources = []
        for value in filter(None, reads[node]):
            source = value.producer()
            if source is not None and source in places:
                sources.append(places[source])
            elif not _is_setting(value):
                if value not in places:
                    places[value] = len(places)
                    outside.append(Box(str(facts_of(value)), "tensor"))
                sources.append(places[value])
        boxes.append(
            Box(node.op_type, "fused" if node.domain == DOMAIN else "standard", tuple(dict.fromkeys(sources)))
        )
    return (*boxes, *outside)


def record(rule: str, site: str, edit: Edit) -> Fusion:
    removed = [node for node in reversed(edit.removed) if node.op_type != "Constant"]
    return Fusion(
        rule,
        site,
        tuple(node.op_type for node in edit.added if node.domain == DOMAIN),
        dict(Counter(node.op_type for node in removed)),
        tuple(graphs.label(node).removesuffix("/unused") for node in removed),
        _intermediate_bytes(edit),
        _sketch(edit.removed),
        _sketch({node: node.inputs for node in edit.added}),
    )


def miss(node: ir.Node, rule: Rule, why: Declined) -> Miss:
    return Miss(rule.name, node.op_type, graphs.label(node), why.reason, why.hint, why.lookalike, why.refused)
