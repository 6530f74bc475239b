"""The statistics that cover some rows of logits: those of the same rows, or of more."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.dims import Dim
from opfuse.core.inference.call import GIVE_UP, Call
from opfuse.core.patterns import Rows, beside, rows
from opfuse.passes.support.statistics import statistics_node

_STATISTICS = statistics_node(rows("logits", full=False))
_MOST_CHOICES = 4
# A tensor that is cut into more parts is not searched for a cover, since each part would look at all the others.
_MOST_PARTS = 64

Cut = list[tuple[int, Dim, Dim, int]]


@dataclass(frozen=True)
class Cover:
    node: ir.Node
    # The node's rows, in the shape that the first choice reads.
    grid: Rows
    # The results of the nodes that choose the covered rows, each with the rows that it reads.
    choices: Sequence[tuple[ir.Value, Rows]] = ()

    def ruler(self, b: Builder) -> Ruler:
        return Ruler(b, self.grid.value, *(whole.value for _, whole in self.choices))

    def chosen(self, b: Builder, ruler: Ruler, vector: ir.Value) -> ir.Value:
        """The covered rows' part of one number per row."""
        for index, (result, whole) in enumerate(self.choices):
            node = result.producer()
            assert node is not None
            if index == 0:
                vector = ruler.reshape(vector, self.grid.column_shape)
            elif whole.value is not self.choices[index - 1][0]:
                vector = ruler.reshape(vector, whole.column_shape)
            attributes = {name: each.value for name, each in node.attributes.items()}
            parts = b.node("", node.op_type, [vector, *node.inputs[1:]], attributes, len(node.outputs))
            vector = parts.outputs[result.index() or 0]
        return b.as_vector(vector)


def _choices(part: Rows) -> list[tuple[ir.Value, Rows]]:
    """In running order."""
    found: list[tuple[ir.Value, Rows]] = []
    while len(found) < _MOST_CHOICES:
        part = part.origin()
        node = graphs.producer(part.value, "Slice", "Split", "Gather", "GatherND")
        whole = node and Rows.of(graphs.operand(node, 0), -1)
        if not node or not whole or part.from_end != -1 or not whole.chosen_by(node):
            break
        found.insert(0, (part.value, whole))
        part = whole
    return found


def _cut(node: ir.Node | None) -> Cut | None:
    try:
        return Call.of(node).slices() if node and graphs.is_op(node, "Slice") else None
    except GIVE_UP:
        return None


def _slices_commute(choices: Sequence[tuple[ir.Value, Rows]]) -> bool:
    cuts = [_cut(result.producer()) for result, _ in choices]
    axes = [axis for cut in cuts for axis, *_ in cut or ()]
    is_direct = all(later[1].value is earlier[0] for earlier, later in itertools.pairwise(choices))
    return is_direct and all(cuts) and len(set(axes)) == len(axes)


def _on(grid: Rows, choices: Sequence[tuple[ir.Value, Rows]]) -> Iterator[Cover]:
    return (Cover(each.root, grid, choices) for each in beside(_STATISTICS, "logits", grid))


def covers_of(part: Rows) -> Iterator[Cover]:
    """Those of the largest tensor come first."""
    choices = _choices(part)
    for index, (_, whole) in enumerate(choices):
        if graphs.use_count(whole.value) > _MOST_PARTS:
            continue
        rest = choices[index:]
        yield from _on(whole, rest)
        if len(rest) > 1 and _slices_commute(rest):
            # x[:n][:, :-1] is also x[:, :-1][:n].
            later = _cut(rest[-1][0].producer())
            for sibling in (each for each in whole.value.consumers() if _cut(each) == later):
                yield from _on(Rows(sibling.outputs[0], whole.axis), rest[:-1])
    yield from _on(part, ())
