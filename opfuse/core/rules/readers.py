"""Who else needs the values that a rewrite wants to do away with."""

from collections.abc import Collection, Iterable, Iterator, Sequence, Set

import onnx_ir as ir

from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.rules.definition import Declined, Replacement

WITHOUT_THAT_READER = "export the model without that use, if you do not need it"


def other_reader(value: ir.Value, inside: Iterable[ir.Node]) -> str | None:
    """What else needs the value's contents, in words. A Shape node needs only its dimensions."""
    if value.is_graph_output():
        return "a graph output"
    ours = inside if isinstance(inside, Set) else set(inside)
    for reader in graphs.readers(value):
        if reader not in ours and not (graphs.is_op(reader, "Shape") and reader.graph is value.graph):
            return f"read by {reader.op_type}"
    return None


class _Aftermath:
    """The nodes that die with the `replaced` values. Shape nodes that read one of `measured` do not count."""

    def __init__(self, replaced: Collection[ir.Value], measured: Collection[ir.Value] = ()) -> None:
        self._replaced, self._measured = replaced, measured
        self.gone: set[ir.Node] = set()
        pending = list(replaced)
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in self.gone and not any(map(self.is_needed, node.outputs)):
                self.gone.add(node)
                pending.extend(graphs.values_read(node))

    def staying(self, value: ir.Value) -> Iterator[ir.Node]:
        excused = ("Shape",) if value in self._measured else ()
        return (
            each
            for each in graphs.readers(value)
            if each not in self.gone and not graphs.is_op(each, *excused)
        )

    def is_needed(self, value: ir.Value) -> bool:
        if value in self._replaced:
            return False
        return value.is_graph_output() or next(self.staying(value), None) is not None


def dying_nodes(replacement: Replacement) -> set[ir.Node]:
    return _Aftermath(replacement).gone


def surviving_reader(
    values: Sequence[ir.Value], replacement: Collection[ir.Value], ignore_shapes: bool = False
) -> str | None:
    """What would still need one of these values after the replacement, in words."""
    among = set(values)
    after = _Aftermath(replacement, among if ignore_shapes else ())
    for value in filter(after.is_needed, values):
        if value.is_graph_output():
            return "a graph output"
        # A reader that is itself one of the values has a reader of its own to name.
        for reader in after.staying(value):
            if among.isdisjoint(reader.outputs):
                return f"read by {reader.op_type}"
    return None


def without(
    values: Sequence[ir.Value],
    reason: str,
    replacement: Replacement,
    ruler: Ruler,
    also_measured: Iterable[ir.Value] = (),
) -> Replacement | Declined:
    """The replacement if it does away with these large values, and otherwise why not.

    What still needs them goes into the `{}` of `reason`.
    Shape nodes that read them, or the `also_measured`, get their sizes from the ruler.
    """
    reader = surviving_reader(values, replacement, ignore_shapes=True)
    if reader is None:
        measured = [*values, *also_measured]
        if any(graphs.is_op(node, "Shape") for value in measured for node in graphs.readers(value)):
            replacement = {**replacement, **ruler.for_shape_readers(measured)}
            reader = surviving_reader(values, replacement)
    if reader is None:
        return replacement
    return Declined(reason.format(reader), WITHOUT_THAT_READER)
