"""Where each row's label lies in a vocabulary, or in one shard of it."""

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import INT64, dtype_of
from opfuse.core.patterns import Var, op, views


def locate(b: Builder, target: ir.Value, start: int, end: int) -> tuple[ir.Value, ir.Value]:
    """Whether each target lies in the shard, and its int64 column there, or else 0."""
    target, first = b.cast(target, INT64), b.constant(start)
    owned = b.And(b.Not(b.Less(target, first)), b.Less(target, b.constant(end)))
    return owned, b.Where(owned, b.Sub(target, first), b.constant(0))


def checked_labels(b: Builder, labels: ir.Value, classes: int, what: str = "label") -> ir.Value:
    """Labels from 0 up. One out of range fails in the Gather, whose only valid indices are 0 and -1."""
    count = b.like(classes, labels)
    wrapped = b.Mod(labels, count)
    zero = b.Gather(b.constant([0], dtype_of(labels)), b.Div(b.Sub(labels, wrapped), count))
    b.nodes[-1].name = f"{what} out of range"
    return b.Add(wrapped, zero)


_CHECKED = op.Add(op.Mod(Var("labels"), Var("count")), op.Gather(Var("zeros"), Var("index")))


def owns_every_label(target: ir.Value, start: int, end: int) -> bool:
    """Whether the target comes from `checked_labels` for this very range."""
    match = _CHECKED.first(views.origin(target, views.carried))
    return (
        match is not None
        and (views.scalar(match["zeros"]), views.scalar(match["count"])) == (start, end)
        and start == 0
        and not any(node.attributes.get_int("fmod") for node in match.nodes)
    )
