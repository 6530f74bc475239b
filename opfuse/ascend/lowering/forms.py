"""A form is what stands in for one node: new nodes that give its outputs, or the reason why there are none."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import dtype_of, facts_of, shape_of
from opfuse.core.inference import constant_of
from opfuse.core.rules import Declined
from opfuse.core.rules.editing import Editor

# One value for each of the node's outputs, in order. Those that nothing reads may be None or left out.
Results = Sequence[ir.Value | None]
Form = Callable[[Builder, ir.Node], Results]


class NoFormError(Exception):
    """Says why a node must stay as it is."""


def operands(node: ir.Node, count: int) -> list[ir.Value | None]:
    return [graphs.optional_operand(node, index) for index in range(count)]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return dict(node.attributes)


def need_dtype(value: ir.Value) -> ir.DataType:
    if (dtype := dtype_of(value)) is None:
        raise NoFormError("the dtype of an input is unknown")
    return dtype


def need_shape(value: ir.Value) -> dims.Shape:
    if (shape := shape_of(value)) is None:
        raise NoFormError("the rank of an input is unknown")
    return shape


def need_size(value: ir.Value, axis: int, role: str) -> int:
    shape = need_shape(value)
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    if not isinstance(size, int):
        raise NoFormError(f"{role} is not a constant")
    return size


def need_ints(value: ir.Value, role: str) -> list[int]:
    elements = constant_of(value)
    if elements is None:
        elements = facts_of(value).elements
    ints = None if elements is None else dims.as_ints(elements.ravel().tolist())
    if ints is None:
        raise NoFormError(f"its input `{role}` is not a constant")
    return ints


def replacement_of(node: ir.Node, results: Results) -> dict[ir.Value, ir.Value]:
    replacement: dict[ir.Value, ir.Value] = {}
    for index, old in enumerate(node.outputs):
        new = results[index] if index < len(results) else None
        if new is None and graphs.is_used(old):
            raise NoFormError(f"its output {index} is read")
        if new is not None and (graphs.is_used(old) or (old.name and not replacement)):
            replacement[old] = new
    return replacement


def put_in(editor: Editor, node: ir.Node, replacement: dict[ir.Value, ir.Value], b: Builder) -> None:
    """The node that now gives the first output takes over the name, by which users and ATC's flags know it."""
    graph, read = node.graph, list(graphs.values_read(node))
    assert graph is not None
    edit = editor.apply(node, replacement, b)
    assert not isinstance(edit, Declined), edit
    if node.graph is not None:  # the editor never removes a node of another domain
        graphs.remove(node, graph)
        editor.remove_dead(read)
    for new in edit.added:
        new.meta.update(node.meta)
    heir = next(iter(replacement.values())).producer()
    if node.name and heir is not None and heir in edit.added:
        heir.name = node.name


def grouped(refusals: Iterable[tuple[ir.Node, str]]) -> list[tuple[str, str]]:
    """The nodes in words, and the reason, once for each operator and reason."""
    groups: dict[tuple[str, str], list[ir.Node]] = defaultdict(list)
    for node, reason in refusals:
        groups[node.op_type, reason].append(node)
    found = []
    for (_, reason), (first, *others) in groups.items():
        more = f" (and {len(others)} more)" if others else ""
        found.append((graphs.describe(first) + more, reason))
    return found
