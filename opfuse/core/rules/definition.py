"""A rule looks at a match and answers with a replacement or a reason. It never edits the graph."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT_TYPES, dtype_name, facts_of
from opfuse.core.patterns import Match, Pattern
from opfuse.errors import OpfuseError

# Each of the graph's values that is to go, and the value that takes its place.
Replacement = Mapping[ir.Value, ir.Value]

WITHOUT_THAT_READER = "export the model without that use, if you do not need it"


@dataclass(frozen=True)
class Declined:
    """Why a site stays as it is. The reason names no node, so that repeats can be grouped."""

    reason: str
    # What the user could change to get the site fused.
    hint: str = ""
    # The site only resembles the operator, as GELU's scalar arithmetic resembles Scale.
    lookalike: bool = False
    # The fused operator that the target turned away, if that is the reason.
    refused: str = ""


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    pattern: Pattern
    rewrite: Callable[[Match, Builder], Replacement | Declined]
    # Rules run in rising order.
    order: int = 100
    default: bool = True


def rule(
    name: str, pattern: Pattern, *, order: int = 100, default: bool = True
) -> Callable[[Callable[[Match, Builder], Replacement | Declined]], Rule]:
    """Make a rule of a function, whose docstring is the summary that users see."""
    return lambda rewrite: Rule(name, (rewrite.__doc__ or "").strip(), pattern, rewrite, order, default)


RULES: dict[str, Rule] = {}


def register_rule(new: Rule) -> Rule:
    if RULES.setdefault(new.name, new) is not new:
        raise OpfuseError(f"a pass named {new.name} is already registered")
    for each in sorted(RULES.values(), key=lambda each: (each.order, each.name)):
        RULES[each.name] = RULES.pop(each.name)
    return new


def decline_unless_float(value: ir.Value, role: str) -> Declined | None:
    """The fused operators need a known rank and one of three float types."""
    facts = facts_of(value)
    if facts.dtype is not None and facts.dtype not in FLOAT_TYPES:
        if not facts.dtype.is_floating_point():
            return Declined("this is integer arithmetic", lookalike=True)
        return Declined(f"{role} is {dtype_name(facts.dtype)}; only float32, float16 and bfloat16 are fused")
    if facts.dtype is None or facts.shape is None:
        return Declined(
            f"the {'dtype' if facts.dtype is None else 'rank'} of {role} is unknown",
            "declare it in the model's value_info",
        )
    return None


def other_reader(value: ir.Value, inside: Iterable[ir.Node]) -> str | None:
    """What else needs the value's contents, in words. A Shape node needs only its dimensions."""
    if value.is_graph_output():
        return "a graph output"
    ours = inside if isinstance(inside, Set) else set(inside)
    for reader in graphs.readers(value):
        if reader not in ours and not (graphs.is_op(reader, "Shape") and reader.graph is value.graph):
            return f"read by {reader.op_type}"
    return None


def surviving_reader(
    values: Sequence[ir.Value], replacement: Replacement, ignore_shapes: bool = False
) -> str | None:
    """What would still need one of these values after the replacement, in words.

    With `ignore_shapes`, a rule can ask before it goes through all their readers to replace the Shape nodes.
    """
    gone: set[ir.Node] = set()
    among = set(values)

    def staying(value: ir.Value) -> Iterator[ir.Node]:
        excused = ("Shape",) if ignore_shapes and value in among else ()
        return (
            each for each in graphs.readers(value) if each not in gone and not graphs.is_op(each, *excused)
        )

    def is_needed(value: ir.Value) -> bool:
        return value not in replacement and (
            value.is_graph_output() or next(staying(value), None) is not None
        )

    pending = list(replacement)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in gone and not any(map(is_needed, node.outputs)):
            gone.add(node)
            pending.extend(graphs.values_read(node))

    for value in filter(is_needed, values):
        if value.is_graph_output():
            return "a graph output"
        # A reader that is itself one of the values has a reader of its own to name.
        for reader in staying(value):
            if among.isdisjoint(reader.outputs):
                return f"read by {reader.op_type}"
    return None
