"""Recognises a shard's masking: labels outside its range read any column, and the logit is then zeroed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import LABEL_TYPES, dtype_of, shape_of
from opfuse.core.patterns import Var, op, views
from opfuse.passes.support.picks import Pick

_MAX_DEPTH = 6

labels, amount, mask, kept = Var("labels"), Var("amount"), Var("mask"), Var("kept")
filler = Var("filler").only(lambda value: views.filling(value) is not None)
_SHIFT = labels + amount | (labels - amount).named("minus")
_MASKED = (
    op.Where(mask, kept, filler).named("kept if true")
    | op.Where(mask, filler, kept)
    | op.ScatterND(kept, op.Transpose(op.NonZero(mask), perm=[1, 0]), filler).where(
        lambda match: match.root.attributes.get_string("reduction", "none") == "none"
    )
)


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
    for match in _SHIFT.matches(source):
        if (amount := views.scalar(match["amount"])) is not None:
            return views.origin(match["labels"], views.carried), -amount if "minus" in match else amount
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


def _masked(value: ir.Value) -> tuple[ir.Value, _Condition, float] | None:
    """For a value that is `kept if condition else number`: those three."""
    match = next(_MASKED.matches(value), None)
    if match is None or not shape_of(match["mask"]) == shape_of(match["kept"]) == shape_of(value) is not None:
        return None
    condition, number = _condition(match["mask"]), views.filling(match["filler"])
    if condition is None or number is None:
        return None
    return match["kept"], condition if "kept if true" in match else ~condition, number


@dataclass(frozen=True)
class ShardMask:
    """`result` is the logit of `labels - start` where `start <= labels < end`, and 0 elsewhere."""

    result: ir.Value
    labels: ir.Value
    start: int
    end: int


def shard_mask_of(pick: Pick) -> ShardMask | None:
    index = _masked(views.origin(pick.labels, views.carried))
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

    picked = list(views.aliases(pick.result, views.carried))
    readers = {node for value in picked for node in value.consumers() if node.op_type != "Shape"}
    readers = {node for node in readers if not any(output in picked for output in node.outputs)}
    if len(readers) != 1 or any(value.is_graph_output() for value in picked):
        return None
    [reader] = readers
    zeroed = _masked(reader.outputs[0]) if reader.outputs else None
    if zeroed is None or zeroed[0] not in picked or zeroed[1:] != (owned, 0):
        return None
    return ShardMask(reader.outputs[0], owned.labels, int(owned.start), int(owned.end))
