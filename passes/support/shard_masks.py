"""Recognises a shard's masking: labels outside its range read any column, and the logit is then zeroed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import LABEL_TYPES, dtype_of, shape_of
from opfuse.core.patterns import views
from opfuse.passes.support.picks import Pick

_MAX_DEPTH = 6


@dataclass(frozen=True)
class _Condition:
    """start <= labels < end, or the opposite."""

    labels: ir.Value
    start: float
    end: float
    inside: bool = True

    def __invert__(self) -> _Condition:
        if self.inside and self.start == -math.inf:
            return replace(self, start=self.end, end=math.inf)
        if self.inside and self.end == math.inf:
            return replace(self, start=-math.inf, end=self.start)
        return replace(self, inside=not self.inside)

    def both(self, other: _Condition) -> _Condition | None:
        if self.labels is not other.labels or not (self.inside and other.inside):
            return None
        return replace(self, start=max(self.start, other.start), end=min(self.end, other.end))


def _shifted(value: ir.Value) -> tuple[ir.Value, float]:
    """The value as labels + offset."""
    source = views.origin(value, views.carried)
    if node := graphs.producer(source, "Add", "Sub"):
        left, right = graphs.operand(node, 0), graphs.operand(node, 1)
        if node.op_type == "Add" and views.scalar(left) is not None:
            left, right = right, left
        if (amount := views.scalar(right)) is not None:
            return views.origin(left, views.carried), amount if node.op_type == "Add" else -amount
    return source, 0


def _comparison(node: ir.Node) -> _Condition | None:
    left, right = graphs.operand(node, 0), graphs.operand(node, 1)
    below, strict = node.op_type.startswith("Less"), not node.op_type.endswith("OrEqual")
    if views.scalar(right) is None:
        left, right, below = right, left, not below
    bound = views.scalar(right)
    if bound is None or dtype_of(left) not in LABEL_TYPES:
        return None
    labels, offset = _shifted(left)
    less = _Condition(labels, -math.inf, bound - offset + (below != strict))
    return less if below else ~less


def _condition(mask: ir.Value, depth: int = 0) -> _Condition | None:
    node = views.origin(mask, views.reshaped).producer()
    if node is not None and graphs.is_op(node, "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        return _comparison(node)
    if node is None or not graphs.is_op(node, "Not", "And", "Or") or depth > _MAX_DEPTH:
        return None
    if any(each is None or shape_of(each) != shape_of(node.outputs[0]) for each in node.inputs):
        return None
    match node.op_type, [_condition(each, depth + 1) for each in node.inputs if each]:
        case "Not", [_Condition() as only]:
            return ~only
        case "And", [_Condition() as left, _Condition() as right]:
            return left.both(right)
        case "Or", [_Condition() as left, _Condition() as right]:
            neither = (~left).both(~right)
            return neither and ~neither
    return None


def _filling(value: ir.Value) -> float | None:
    """The one number that a tensor is full of."""
    source = views.origin(value, views.reshaped)
    if node := graphs.producer(source, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return 0 if fill is None else float(fill.numpy().item())
    node = graphs.producer(source, "Expand")
    return views.scalar(node.inputs[0] if node else source)


def _masked(node: ir.Node | None) -> tuple[ir.Value, _Condition, float] | None:
    """For a node that is `kept if condition else number`: those three."""
    if node is not None and graphs.is_op(node, "Where"):
        mask, kept, other = (graphs.operand(node, index) for index in range(3))
        inverted = _filling(other) is None
        kept, other = (other, kept) if inverted else (kept, other)
    elif node is not None and graphs.is_op(node, "ScatterND"):
        kept, places, other = (graphs.operand(node, index) for index in range(3))
        transpose = graphs.producer(places, "Transpose")
        non_zero = transpose and graphs.producer(transpose.inputs[0], "NonZero")
        if not transpose or not non_zero or list(transpose.attributes.get_ints("perm") or (1, 0)) != [1, 0]:
            return None
        if node.attributes.get_string("reduction", "none") != "none":
            return None
        mask, inverted = graphs.operand(non_zero, 0), True
    else:
        return None
    condition, number = _condition(mask), _filling(other)
    if condition is None or number is None or shape_of(mask) is None:
        return None
    if not shape_of(mask) == shape_of(kept) == shape_of(node.outputs[0]):
        return None
    return kept, ~condition if inverted else condition, number


@dataclass(frozen=True)
class ShardMask:
    """`result` is the logit of `labels - start` where `start <= labels < end`, and 0 elsewhere."""

    result: ir.Value
    labels: ir.Value
    start: int
    end: int


def shard_mask_of(pick: Pick) -> ShardMask | None:
    index = _masked(views.origin(pick.labels, views.carried).producer())
    if index is None:
        return None
    column, owned, spare = index
    classes = pick.rows.classes
    if not (
        isinstance(classes, int) and owned.inside and 0 <= owned.start <= owned.end <= owned.start + classes
    ):
        return None
    if _shifted(column) != (owned.labels, -owned.start) or not 0 <= spare < classes:
        return None
    if dtype_of(owned.labels) not in LABEL_TYPES or shape_of(owned.labels) is None:
        return None

    picked = views.aliases(pick.result, views.carried)
    readers = {node for value in picked for node in value.consumers() if node.op_type != "Shape"}
    readers = {node for node in readers if not any(output in picked for output in node.outputs)}
    if len(readers) != 1 or any(value.is_graph_output() for value in picked):
        return None
    [reader] = readers
    zeroed = _masked(reader)
    if zeroed is None or zeroed[0] not in picked or zeroed[1:] != (owned, 0):
        return None
    return ShardMask(reader.outputs[0], owned.labels, int(owned.start), int(owned.end))
