"""What a quirk is, and what its entries share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of

# The values that replace a node's leading outputs, or None if no equivalent is proven.
Mended = ir.Value | Sequence[ir.Value] | None
Mend = Callable[[ir.Node, Builder], Mended]
# Its answer counts as true or false.
Test = Callable[[ir.Node], object]

DECLARE_SHAPES = "declare the input's type and shape, or fix its sizes with --dim"
USE_OPSET_17 = "export with opset 17"


@dataclass(frozen=True)
class Quirk:
    applies: Test
    reason: str
    # What the user can do about a node that stays as it is.
    cure: str
    mend: Mend | None = None


_QUIRKS: dict[str, list[Quirk]] = {}


def quirk(op_types: str, applies: Test, reason: str, cure: str) -> Callable[[Mend], Mend]:
    """Enter a form of these space-separated operators. The decorated function builds its equivalent."""

    def enter(mend: Mend) -> Mend:
        _enter(op_types, Quirk(applies, reason, cure, mend))
        return mend

    return enter


def limit(op_types: str, applies: Test, reason: str, cure: str) -> None:
    """Enter a form that is only reported."""
    _enter(op_types, Quirk(applies, reason, cure))


def _enter(op_types: str, entry: Quirk) -> None:
    for op_type in op_types.split():
        _QUIRKS.setdefault(op_type, []).append(entry)


def quirks_of(node: ir.Node) -> Iterator[Quirk]:
    """Those that apply to a node, which must have its facts."""
    if node.domain in ("", "npu"):
        yield from (each for each in _QUIRKS.get(node.op_type, ()) if each.applies(node))


def rebuilt(
    node: ir.Node,
    b: Builder,
    inputs: Sequence[ir.Value | None] | None = None,
    output_count: int | None = None,
    **changes: Any,
) -> Sequence[ir.Value]:
    """The outputs of a copy of the node with these changes. An attribute that is set to None is left out."""
    attributes = {name: value for name, value in {**node.attributes, **changes}.items() if value is not None}
    inputs = node.inputs if inputs is None else inputs
    return b.node("", node.op_type, inputs, attributes, output_count or len(node.outputs)).outputs


def first(node: ir.Node) -> ir.Value:
    return graphs.operand(node, 0)


def rank(node: ir.Node) -> int | None:
    """That of the first input."""
    return facts_of(first(node)).rank


def opset(node: ir.Node) -> int:
    return node.version or 1


def has_input(node: ir.Node, index: int) -> bool:
    return graphs.optional_operand(node, index) is not None


def has_output(node: ir.Node, index: int) -> bool:
    return index < len(node.outputs) and bool(node.outputs[index].name)


def uses_output(node: ir.Node, index: int) -> bool:
    return index < len(node.outputs) and graphs.is_used(node.outputs[index])


def numbers(value: ir.Value | None) -> list[Any] | None:
    """The elements of a small constant, flattened."""
    if value is None or not facts_of(value).constant:
        return None
    elements = facts_of(value).elements
    return None if elements is None else list(elements.ravel().tolist())


def size(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    """The length of one axis, as a scalar."""
    shape = facts_of(x).shape
    if shape is not None and isinstance(length := shape[axis], int):
        return b.constant(length)
    return b.Gather(b.Shape(x), b.constant(axis))
