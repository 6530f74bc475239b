"""One rank's piece of a value that spans the vocabulary, built from pieces of what that value is made of."""

from dataclasses import dataclass, field

import onnx_ir as ir

from opfuse.core.building import weights
from opfuse.core.building.adjoints import only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Facts, dtype_of, known_shape, set_facts, shape_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import stored_tensor
from opfuse.core.inference.declarations import declare
from opfuse.core.patterns import views
from opfuse.custom_ops._statistics.labels import locate
from opfuse.errors import OpfuseError

_ELEMENTWISE = ("Identity", "Cast", "Neg", "Add", "Sub", "Mul", "Div")


def span_of(size: int, rank: int, ranks: int) -> range:
    """The first `size % ranks` ranks get one more."""
    share, extra = divmod(size, ranks)
    return range(rank * share + min(rank, extra), (rank + 1) * share + min(rank + 1, extra))


def vocabulary_size(value: ir.Value, axis: int, ranks: int) -> int:
    size = known_shape(value)[axis]
    if not isinstance(size, int):
        raise OpfuseError(f"the vocabulary size of '{value.name}' is not fixed; fix it with optimize --dim")
    if size < ranks:
        raise OpfuseError(f"--ranks {ranks} is more than the {size} classes of '{value.name}'")
    return size


def input_axes(node: ir.Node, axis: int) -> dict[int, int] | None:
    """Which inputs to cut along which axis, so that the node gives that piece of its result. None if it cannot."""
    operands = [*node.inputs, node.outputs[0]]
    if node.domain or not node.inputs or any(each is None or shape_of(each) is None for each in operands):
        return None
    *given, result = (known_shape(each) for each in operands if each)
    if node.op_type == "Transpose":
        return {0: views.permutation(node)[axis]}
    if node.op_type in _ELEMENTWISE:
        places = {index: axis - len(result) + len(shape) for index, shape in enumerate(given)}
        return {index: place for index, place in places.items() if place >= 0 and given[index][place] != 1}
    if views.reshaped(node.outputs[0]) is node.inputs[0] and dims.as_ints(result) is not None:
        before = dims.product(result[:axis]), result[axis]
        found = [
            place for place, size in enumerate(given[0]) if (dims.product(given[0][:place]), size) == before
        ]
        return {0: found[0]} if found else None
    return None


@dataclass
class Pieces:
    b: Builder
    names: Names
    rank: int
    ranks: int
    built: dict[tuple[ir.Value, int], ir.Value] = field(default_factory=dict)
    # The weights and inputs among them.
    roots: dict[tuple[ir.Value, int], ir.Value] = field(default_factory=dict)

    def span(self, value: ir.Value, axis: int = 0) -> range:
        return span_of(vocabulary_size(value, axis, self.ranks), self.rank, self.ranks)

    def of(self, value: ir.Value, axis: int = 0) -> ir.Value:
        if (value, axis) not in self.built:
            shape, span = known_shape(value), self.span(value, axis)
            self.built[value, axis] = self._build(
                value, axis, span, (*shape[:axis], len(span), *shape[axis + 1 :])
            )
        return self.built[value, axis]

    def _build(self, value: ir.Value, axis: int, span: range, shape: dims.Shape) -> ir.Value:
        b, node, sizes = self.b, value.producer(), dims.as_ints(shape)
        if node is None or stored_tensor(value) is not None:
            self.roots[value, axis] = self._root(value, axis, span, shape)
            return self.roots[value, axis]
        if axes := input_axes(node, axis):
            inputs = [
                self.of(each, axes[index]) if each and index in axes else each
                for index, each in enumerate(node.inputs)
            ]
            if node.op_type not in ("Transpose", *_ELEMENTWISE):
                return b.reshape(self.of(graphs.operand(node, 0), axes[0]), b.constant(sizes or ()), shape)
            return b.node("", node.op_type, inputs, dict(node.attributes)).outputs[0]
        if sizes is not None and graphs.is_op(node, "Expand") and shape_of(graphs.operand(node, 0)) == ():
            return b.Expand(node.inputs[0], b.constant(sizes))
        if axis == 0 and _adds_rows(node):
            owned, rows = locate(b, graphs.operand(node, 1), span.start, span.stop)
            amounts = only_where(b, owned, graphs.operand(node, 2))
            return b.ScatterElements(self.of(graphs.operand(node, 0)), rows, amounts, axis=0, reduction="add")
        return b.Slice(value, b.constant([span.start]), b.constant([span.stop]), b.constant([axis]))

    def _root(self, value: ir.Value, axis: int, span: range, shape: dims.Shape) -> ir.Value:
        name, whole = f"{value.name}/slice", stored_tensor(value) or value.const_value
        tensor = None if whole is None else weights.sliced(whole, axis, span)
        if tensor is not None and not value.is_graph_input():
            return self.b.stored(tensor, name)
        piece = ir.Value(name=self.names.fresh(name), const_value=tensor)
        set_facts(piece, Facts(dtype_of(value), shape))
        declare(piece)
        return piece


def _adds_rows(node: ir.Node) -> bool:
    """Whether it is an embedding's gradient, whose indices come from a Mod and so are not negative."""
    if not graphs.is_op(node, "ScatterElements") or node.attributes.get_string("reduction") != "add":
        return False
    expand = graphs.producer(node.inputs[1], "Expand")
    mod = expand and graphs.producer(views.origin(graphs.operand(expand, 0), views.reshaped), "Mod")
    return (
        mod is not None
        and not (node.attributes.get_int("axis") or mod.attributes.get_int("fmod"))
        and views.scalar(mod.inputs[1]) == known_shape(node.outputs[0])[0]
    )
