"""Turns a fused model into one rank's. What crosses ranks leaves it as an output, and returns as an input."""

from collections.abc import Sequence
from typing import Literal

import onnx_ir as ir

from opfuse.core.building.adjoints import only_where
from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import (
    FLOAT32,
    INT64,
    Facts,
    dtype_of,
    facts_of,
    known_shape,
    set_facts,
    shape_of,
)
from opfuse.core.graph.names import Names
from opfuse.core.inference.declarations import declare
from opfuse.core.operators.operator import DOMAIN, FusedNode, skip_unread_outputs
from opfuse.core.patterns import views
from opfuse.core.rules.editing import Editor
from opfuse.custom_ops import _statistics as statistics
from opfuse.custom_ops._statistics.labels import checked_labels, locate
from opfuse.custom_ops.linear_cross_entropy_loss_grad import LINEAR_CROSS_ENTROPY_LOSS_GRAD, as_flags
from opfuse.custom_ops.linear_online_max_sum import LINEAR_ONLINE_MAX_SUM, mask_and_column
from opfuse.custom_ops.linear_row_statistics import LINEAR_ROW_STATISTICS
from opfuse.custom_ops.linear_row_statistics_grad import LINEAR_ROW_STATISTICS_GRAD
from opfuse.errors import OpfuseError
from opfuse.sharding.layout import Exchange, Layout, Slice
from opfuse.sharding.pieces import Pieces, input_axes, span_of, vocabulary_size

# The statistics that each kind of head gives first.
_HEADS = {
    LINEAR_ONLINE_MAX_SUM.name: statistics.STATISTICS,
    LINEAR_ROW_STATISTICS.name: statistics.ALL_STATISTICS,
}
_RANGE = "vocab_start_index", "vocab_end_index"
# A column crosses ranks as a float32.
_MOST_COLUMNS = 2**24


def heads_of(model: ir.Model) -> list[FusedNode]:
    return [FusedNode.of(node) for node in model.graph if node.domain == DOMAIN and node.op_type in _HEADS]


def vocabulary_ranges(head: FusedNode, ranks: int) -> list[tuple[int, int]]:
    """Each rank's start and end. Rows of the weight beyond the head's own range are padding."""
    start, end = head.attributes["vocab_start_index"], head.attributes["vocab_end_index"]
    classes = vocabulary_size(graphs.operand(head.node, 1), 0, ranks)
    spans = (span_of(classes, rank, ranks) for rank in range(ranks))
    return [(min(start + span.start, end), min(start + span.stop, end)) for span in spans]


def _is_embedding(node: ir.Node) -> bool:
    if not graphs.is_op(node, "Gather") or shape_of(graphs.operand(node, 1)) is None:
        return False
    return facts_of(graphs.operand(node, 0)).rank == 2 and node.attributes.get_int("axis", 0) in (0, -2)


class Splitter:
    """The model must have its facts, and is used up."""

    def __init__(self, model: ir.Model, rank: int, ranks: int) -> None:
        self._graph, self._names, self._rank, self._ranks = model.graph, Names(model), rank, ranks
        self._b = Builder(model.opset_imports.get("", 1))
        self._pieces = Pieces(self._b, self._names, rank, ranks)
        self._replacement: dict[ir.Value, ir.Value] = {}
        # The values that no rank has whole, each with the axis that is cut.
        self._scattered: dict[ir.Value, int] = {}
        self._exchanges: dict[ir.Node, tuple[Exchange, ir.Value, ir.Value]] = {}
        self.notes: list[str] = []

    def _exchange(
        self, site: ir.Node, kind: Literal["all_gather", "all_sum"], what: str, value: ir.Value
    ) -> ir.Value:
        sent = self._b.Cast(value, to=int(FLOAT32))
        sent.name = self._names.fresh(f"{what}/sent")
        received = ir.Value(name=self._names.fresh(f"{what}/received"))
        stacked = (self._ranks,) if kind == "all_gather" else ()
        set_facts(received, Facts(FLOAT32, (*stacked, *known_shape(value))))
        self._exchanges[site] = Exchange(kind, sent.name, received.name or ""), sent, received
        return received

    def _summed(self, site: ir.Node, what: str, value: ir.Value) -> ir.Value:
        return self._b.cast(self._exchange(site, "all_sum", what, value), dtype_of(value))

    def _scatter(self, whole: ir.Value, axis: int, piece: ir.Value) -> None:
        self._scattered[whole], self._pieces.built[whole, axis] = axis, piece

    def _merged(self, head: FusedNode, of_ranks: list[ir.Value]) -> list[ir.Value]:
        """The whole vocabulary's statistics. After the ranks' own, `of_ranks` may have their largest columns."""
        b, which, arithmetic = self._b, _HEADS[head.operator.name], statistics.in_nodes(self._b)
        ranges = vocabulary_ranges(head, self._ranks)
        starts, ends = (b.constant([[each[side]] for each in ranges]) for side in (0, 1))
        labels = b.cast(graphs.operand(head.node, 2), INT64)
        is_owner = b.And(b.Not(b.Less(labels, starts)), b.Less(labels, ends))
        merged = statistics.merged(arithmetic, of_ranks[: len(which)], is_owner, which)
        for columns in of_ranks[len(which) :]:
            classes = vocabulary_size(graphs.operand(head.node, 1), 0, self._ranks)
            if classes > self._ranks * _MOST_COLUMNS:
                raise OpfuseError(f"a rank can have at most {_MOST_COLUMNS} of the {classes} classes")
            firsts = [
                [ranges[0][0] + span_of(classes, rank, self._ranks).start] for rank in range(self._ranks)
            ]
            argmaxes = b.Add(b.cast(columns, INT64), b.constant(firsts))
            merged.append(statistics.merged_argmax(arithmetic, of_ranks[0], argmaxes))
        return merged

    def _split_head(self, head: FusedNode) -> None:
        b, count = self._b, len(_HEADS[head.operator.name])
        hidden, weight, target = (graphs.operand(head.node, index) for index in range(3))
        if shape_of(target) is None:
            raise OpfuseError(f"the rank of the labels '{target.name}' is unknown; declare it in value_info")
        start, end = vocabulary_ranges(head, self._ranks)[self._rank]
        by_class = (each and self._pieces.of(each) for each in head.inputs[3:])
        attributes = head.attributes | dict(zip(_RANGE, (start, end), strict=True))
        local = b.fused(head.operator, hidden, self._pieces.of(weight), target, *by_class, **attributes)
        has_argmax = head.operator is LINEAR_ROW_STATISTICS
        sent = [*local[:count], *([b.cast(b.Sub(local[count], start), FLOAT32)] if has_argmax else [])]
        stacked = b.Concat(*(b.unsqueeze(each, [0]) for each in sent), axis=0)
        gathered = self._exchange(head.node, "all_gather", "statistics", stacked)
        merged = self._merged(
            head, [b.Gather(gathered, b.constant(index), axis=1) for index in range(len(sent))]
        )
        # The sizes of what comes back are unknown to whoever reads the saved model, so they are measured.
        merged = [b.reshape(each, b.Shape(target), known_shape(target)) for each in merged]
        if not has_argmax:
            merged += mask_and_column(b, target, **{name: head.attributes[name] for name in _RANGE})
            for whole, piece in zip(head.node.outputs[5:], local[5:], strict=False):
                self._scatter(whole, 1, piece)
        self._replacement.update(zip(head.node.outputs, merged, strict=False))

    def _split_gradient(self, fused: FusedNode) -> None:
        b, node, pieces = self._b, fused.node, self._pieces
        grad, hidden, weight, mask, column = (graphs.operand(node, index) for index in range(5))
        maximum, total, softmax, bias = fused.inputs[5:]
        span = pieces.span(weight)
        owned, column = locate(b, column, span.start, span.stop)
        mask = b.Or(as_flags(b, mask, grad), b.Not(owned))
        operands = mask, column, maximum, total, softmax and pieces.of(softmax, 1), bias and pieces.of(bias)
        local = b.fused(LINEAR_CROSS_ENTROPY_LOSS_GRAD, grad, hidden, pieces.of(weight), *operands)
        self._join_gradients(node, local)

    def _split_statistics_gradient(self, fused: FusedNode) -> None:
        weight = graphs.operand(fused.node, 1)
        span, (first, last) = self._pieces.span(weight), (fused.attributes[name] for name in _RANGE)
        start, end = first + span.start, min(first + span.stop, last)
        operands = [
            self._pieces.of(each) if each and slot.name in ("weight", "bias", "class_weight") else each
            for slot, each in zip(fused.operator.inputs, fused.inputs, strict=True)
        ]
        attributes = fused.attributes | dict(zip(_RANGE, (start, max(start, end)), strict=True))
        self._join_gradients(fused.node, self._b.fused(fused.operator, *operands, **attributes))

    def _join_gradients(self, node: ir.Node, local: Sequence[ir.Value]) -> None:
        """Every rank has a term of the input's gradient, and a slice of the others."""
        if graphs.is_used(node.outputs[0]):
            self._replacement[node.outputs[0]] = self._summed(node, "input_grad", local[0])
        for whole, piece in zip(node.outputs[1:], local[1:], strict=False):
            self._scatter(whole, 0, piece)

    def _split_embedding(self, node: ir.Node) -> None:
        """Each rank looks up the ids that it has, and gives zeros for the rest."""
        b, table, ids = self._b, graphs.operand(node, 0), graphs.operand(node, 1)
        span, rank = self._pieces.span(table), len(known_shape(ids))
        ids = checked_labels(b, b.cast(ids, INT64), vocabulary_size(table, 0, self._ranks), "token id")
        owned, rows = locate(b, ids, span.start, span.stop)
        found = b.cast(b.Gather(self._pieces.of(table), rows), FLOAT32)
        own = only_where(b, b.unsqueeze(owned, [rank]), found)
        total = b.reshape(self._summed(node, "embedding", own), b.Shape(own), known_shape(node.outputs[0]))
        self._replacement[node.outputs[0]] = b.cast(total, dtype_of(table))
        self.notes.append(
            f"The embedding {graphs.describe(node)} is tied to the head, and is sharded with it."
        )

    def _follow_scattered(self, node: ir.Node) -> None:
        """A node that reads a value which no rank has whole must itself work piece by piece."""
        cut = {
            value: self._scattered[value] for value in graphs.values_read(node) if value in self._scattered
        }
        if not cut or graphs.is_op(node, "Shape"):
            return
        wanted = {index: cut[value] for index, value in enumerate(node.inputs) if value in cut}
        for axis in range(facts_of(node.outputs[0]).rank or 0):
            if wanted and wanted.items() <= (input_axes(node, axis) or {}).items():
                self._scatter(node.outputs[0], axis, self._pieces.of(node.outputs[0], axis))
                return
        raise OpfuseError(
            f"{graphs.describe(node)} needs all of '{next(iter(cut)).name}', of which each rank has a slice"
        )

    def split(self) -> Layout:
        nodes = list(self._graph)
        splitters = dict.fromkeys(_HEADS, self._split_head) | {
            LINEAR_CROSS_ENTROPY_LOSS_GRAD.name: self._split_gradient,
            LINEAR_ROW_STATISTICS_GRAD.name: self._split_statistics_gradient,
        }
        for node in nodes:
            if node.domain == DOMAIN and node.op_type in splitters:
                splitters[node.op_type](FusedNode.of(node))
            else:
                self._follow_scattered(node)
        sizes = {known_shape(value)[axis] for value, axis in self._pieces.roots}
        for node in filter(_is_embedding, nodes):
            table = views.origin(graphs.operand(node, 0), views.copied)
            if (table, 0) in self._pieces.built and table not in self._scattered:
                self._split_embedding(node)
            elif table.producer() is None and known_shape(table)[0] in sizes:
                self.notes.append(
                    f"The embedding '{table.name}' is a weight of its own, so it stays whole on every rank."
                )
        self._replacement |= Ruler(self._b).for_shape_readers(value for value, _ in self._pieces.built)
        outputs = [
            (value, self._scattered[value]) for value in self._graph.outputs if value in self._scattered
        ]
        self._replacement |= {value: self._pieces.of(value, axis) for value, axis in outputs}
        exchanges = [self._exchanges[node] for node in nodes if node in self._exchanges]
        sliced_outputs = tuple(Slice(value.name or "", value.name or "", axis) for value, axis in outputs)
        inputs, weights = self._edit(exchanges)
        return Layout(tuple(each for each, _, _ in exchanges), inputs, sliced_outputs, weights)

    def _edit(
        self, exchanges: list[tuple[Exchange, ir.Value, ir.Value]]
    ) -> tuple[tuple[Slice, ...], tuple[Slice, ...]]:
        graph, b, editor = self._graph, self._b, Editor(self._graph, self._names)
        replacement = {
            old: b.Identity(new) if old.is_graph_output() or not new.producer() else new
            for old, new in self._replacement.items()
        }
        for old, new in replacement.items():
            if old.is_graph_output():
                new.name, old.name = old.name, self._names.fresh("unused")
                new.type, new.shape = (None, None) if old in self._scattered else (old.type, old.shape)
                declare(new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        for _, sent, received in exchanges:
            declare(sent)
            declare(received)
            graph.outputs.append(sent)
            graph.inputs.append(received)
        for (whole, _), piece in self._pieces.roots.items():
            if whole.is_graph_input():
                graph.inputs.append(piece)
                if piece.const_value is not None:
                    graph.register_initializer(piece)
        editor.append(b, graph.outputs, "shard")
        editor.remove_dead([*replacement, *self._scattered, *replacement.values()])
        skip_unread_outputs(b.nodes)
        graphs.sort(graph)

        inputs, weights = [], []
        for (whole, axis), piece in self._pieces.roots.items():
            entry, is_stored = Slice(whole.name or "", piece.name or "", axis), piece.is_initializer()
            inputs += [entry] * piece.is_graph_input()
            if graphs.is_used(whole):
                reader = next(map(graphs.describe, whole.consumers()), "an output")
                self.notes.append(
                    f"'{whole.name}' also stays whole on every rank, since {reader} needs all of it."
                )
                continue
            weights += [entry] * (is_stored and whole.producer() is None)
            if whole.is_graph_input():
                graph.inputs.remove(whole)
                editor.remove_dead([whole])
        return tuple(inputs), tuple(weights)
