"""A rule looks at a match and answers with a replacement or a reason. It never edits the graph."""

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import FLOAT_TYPES, dtype_name, facts_of
from opfuse.core.operators.operator import FusedNode
from opfuse.core.patterns import Match, Pattern
from opfuse.errors import OpfuseError

# Each of the graph's values that is to go, and the value that takes its place.
Replacement = Mapping[ir.Value, ir.Value]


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
    # Other sites that stand or fall with this one. They get the same answer without being asked.
    also_at: Sequence[ir.Node] = field(default=(), compare=False)


# A target's say on each fused node that a rule proposes.
Gate = Callable[[FusedNode], Declined | None]


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    pattern: Pattern
    rewrite: Callable[[Match, Builder], Replacement | Declined]
    order: int = 100
    default: bool = True
    # Whether a larger pattern may go first. If not, `order` is the rule's fixed place.
    goes_by_size: bool = False
    # For a rule that surveys a whole graph in place of matching its pattern: the sites there, which share no node.
    # It also gets the target's say on a fused node. Such a rule runs once, after all others.
    sites: Callable[[ir.Graph, Gate], Iterable[Match]] | None = None

    @property
    def built_in(self) -> bool:
        return str(getattr(self.rewrite, "__module__", "")).startswith("opfuse.passes.")


def rule(
    name: str, pattern: Pattern, *, order: int | None = None, default: bool = True
) -> Callable[[Callable[[Match, Builder], Replacement | Declined]], Rule]:
    """Make a rule of a function, whose docstring is the summary that users see."""
    place = _PLACES.get(name, _LAST_PLACE) if order is None else order
    return lambda rewrite: Rule(
        name, (rewrite.__doc__ or "").strip(), pattern, rewrite, place, default, order is None
    )


RULES: dict[str, Rule] = {}

# What an `order` is measured against. Rules that were added since are placed by their size.
_PLACES = {
    "scale": 10,
    "normalize": 20,
    "scale-no-bias": 30,
    "softmax-cross-entropy": 40,
    "log-likelihood": 50,
    "loss-tail": 60,
    "row-statistics": 70,
    "shared-statistics": 75,
    "lm-head": 80,
}
_LAST_PLACE = 100


def in_order(rules: Collection[Rule]) -> list[Rule]:
    """Larger patterns first. No rule moves past one that has an `order`."""
    fixed = sorted((each.order, each.name) for each in rules if not each.goes_by_size and not each.sites)
    placed = [(each.pattern.size, _PLACES[each.name]) for each in rules if each.name in _PLACES]

    def rank(rule: Rule) -> tuple[bool, int, bool, int, int, str]:
        size = rule.pattern.size
        before_smaller = min((place for other, place in placed if other < size), default=_LAST_PLACE)
        place = _PLACES.get(rule.name, before_smaller) if rule.goes_by_size else rule.order
        stage = bisect.bisect_left(fixed, (place, rule.name))
        return rule.sites is not None, stage, not rule.goes_by_size, -size, place, rule.name

    return sorted(rules, key=rank)


def register_rule(new: Rule) -> Rule:
    """A plugin's rule displaces a built-in one, unless that has one of the places, whose names are reserved."""
    holder = RULES.get(new.name, new)
    if holder is not new and (new.built_in or not holder.built_in or new.name in _PLACES):
        raise OpfuseError(f"a pass named {new.name} is already registered")
    RULES[new.name] = new
    for each in in_order(RULES.values()):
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
