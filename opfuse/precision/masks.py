"""Brings the masks of attention into float16's range, with the results that they give in float32.

A softmax does not change when its row is shifted, so each row is shifted until its largest term is 0, and what
lies far below is raised to a floor. In float32, a row that is all at the lowest float swallows the scores and
averages the values. A query of zeros gives that here.
"""

import functools
import math
from collections.abc import Container, Hashable

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, dtype_of, facts_of, known_shape
from opfuse.core.graph.names import Names
from opfuse.core.inference import constant_of
from opfuse.core.operators.operator import DOMAIN, FusedNode
from opfuse.precision.placing import place

# Half of float16's range, so that a score can still be added.
_FLOOR = -(2.0**15)
# From here down, float32's steps are too wide for a score to show.
_SWALLOWING = -(2.0**28)
_LOWEST = float(np.finfo(np.float32).min)
# An operator weighs scores if its record has these inputs and attributes.
_TERMS = ("bias", "second_bias")
_INPUTS = {"query", "key", "mask", *_TERMS}
_ATTRIBUTES = {"query_layout", "key_layout", "causal", "mask_value"}
_SCORES_LAYOUT = "BNSD"
REASON = "it brings an attention mask into float16's range"


class _Site:
    def __init__(self, fused: FusedNode) -> None:
        self.node, self.attributes = fused.node, fused.attributes
        self._places = {slot.name: index for index, slot in enumerate(fused.operator.inputs)}
        self.terms = [term for term in map(self.optional, _TERMS) if term is not None]

    @staticmethod
    def of(node: ir.Node) -> "_Site | None":
        fused = FusedNode.of(node) if node.domain == DOMAIN else None
        if fused is None or not fused.is_typed or not fused.attributes.keys() >= _ATTRIBUTES:
            return None
        site = _Site(fused) if {slot.name for slot in fused.operator.inputs} >= _INPUTS else None
        return site if site and site.terms and dtype_of(site.terms[0]) == FLOAT32 else None

    def optional(self, name: str) -> ir.Value | None:
        return graphs.optional_operand(self.node, self._places[name])

    def operand(self, name: str) -> ir.Value:
        return graphs.operand(self.node, self._places[name])

    def replace(self, name: str, value: ir.Value | None) -> None:
        if self._places[name] < len(self.node.inputs):
            graphs.set_input(self.node, self._places[name], value)

    def sequence_axis(self, name: str) -> int:
        return int(self.attributes[f"{name}_layout"].index("S"))

    @property
    def absorbs_mask(self) -> bool:
        """Whether the boolean mask means the same as adding its value."""
        return self.optional("mask") is not None and self.attributes["mask_value"] <= _SWALLOWING

    @property
    def signature(self) -> Hashable:
        """Equal for sites that can share one bias."""
        lengths = [known_shape(self.operand(name))[self.sequence_axis(name)] for name in ("query", "key")]
        triangle = lengths if self.attributes["causal"] != "none" else []
        settings = [self.attributes[name] for name in sorted(_ATTRIBUTES)]
        return *map(self.optional, ("mask", *_TERMS)), *settings, *triangle


def unbounded_terms(node: ir.Node) -> list[ir.Value]:
    """What the node adds to its scores, where that differs from run to run and so may hold a mask."""
    site = _Site.of(node)
    return [term for term in site.terms if not facts_of(term).constant] if site else []


def _triangle(b: Builder, site: _Site) -> ir.Value:
    queries, keys = (
        b.Gather(b.Shape(site.operand(name)), b.constant(site.sequence_axis(name)))
        for name in ("query", "key")
    )
    rows, columns = (b.Range(b.constant(0), count, b.constant(1)) for count in (queries, keys))
    if site.attributes["causal"] == "bottom_right":
        rows = b.Add(rows, b.Sub(keys, queries))
    return b.Where(b.Greater(columns, b.unsqueeze(rows, [1])), b.constant(-math.inf, FLOAT32), 0.0)


def _total(b: Builder, site: _Site) -> ir.Value:
    """All that is added to the scores, with their rank. Only the sum shows which rows are hidden."""
    first, second = map(site.optional, _TERMS)
    if site.absorbs_mask:
        first = b.Where(site.operand("mask"), first or b.constant(0, FLOAT32), site.attributes["mask_value"])
    triangle = _triangle(b, site) if site.attributes["causal"] != "none" else None
    total = functools.reduce(b.Add, [each for each in (first, second, triangle) if each is not None])
    return b.unsqueeze(total, range(len(_SCORES_LAYOUT) - len(known_shape(total))))


def _in_range(b: Builder, site: _Site) -> tuple[ir.Value, ir.Value | None]:
    """The new bias, and a factor for the query unless no row can need one."""
    total = _total(b, site)
    top = b.Max(b.reduce("ReduceMax", total, [3], keep=True), _LOWEST)
    # -inf stays, so that a row of it gives the NaN or the zeros that it did.
    bias = b.Where(b.Less(total, _LOWEST), total, b.Max(b.Sub(total, top), _FLOOR))
    known = constant_of(total)
    if known is not None and (known > _SWALLOWING).any(axis=3).all():
        return bias, None
    factor = b.cast(b.Greater(top, _SWALLOWING), FLOAT32)
    layout = site.attributes["query_layout"]
    if layout != _SCORES_LAYOUT:
        factor = b.Transpose(factor, perm=[_SCORES_LAYOUT.index(axis) for axis in layout])
    return bias, factor


def bring_into_range(model: ir.Model, needs: Container[ir.Value]) -> list[ir.Node]:
    """Give each attention one bias that float16 can hold. Returns the new nodes that must be float32."""
    names, wide = Names(model), []
    built: dict[Hashable, tuple[ir.Value, ir.Value | None]] = {}
    for site in filter(None, map(_Site.of, list(model.graph))):
        others = [value for value in (*site.node.inputs, *site.node.outputs) if value not in site.terms]
        if not any(term in needs for term in site.terms) or any(value in needs for value in others):
            continue
        if site.optional("mask") is not None and not site.absorbs_mask:
            continue  # its value would not move with the row
        b, signature = Builder(model.opset_imports[""]), site.signature
        if signature not in built:
            built[signature] = _in_range(b, site)
            wide += b.nodes
        bias, factor = built[signature]
        if factor is not None:
            site.replace("query", b.Mul(site.operand("query"), factor))
        for name, value in ("bias", bias), ("mask", None), ("second_bias", None):
            site.replace(name, value)
        site.node.attributes["causal"] = ir.AttrString("causal", "none")
        place(b, names, f"{graphs.label(site.node)}_mask", site.node.prepend, model.graph)
    return wide
