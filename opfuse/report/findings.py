"""What was fused, what was not, and why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from opfuse.core.graph.dims import Dim, is_unknown


@dataclass(frozen=True)
class Box:
    """One node or tensor in the picture of a site."""

    label: str
    kind: Literal["tensor", "standard", "fused"]
    # The boxes that it reads, by their place in the picture.
    sources: tuple[int, ...] = ()


def _json_size(size: Dim) -> int | str | None:
    if is_unknown(size):
        return None
    return size if isinstance(size, int) else str(size)


@dataclass(frozen=True)
class Fusion:
    rule: str
    # The name of the last node of the site, in the original model.
    node: str
    operators: tuple[str, ...]
    # How many nodes of each type the site no longer needs, and their names.
    replaced: Mapping[str, int]
    replaced_nodes: tuple[str, ...] = ()
    # The float tensors that are no longer computed; a formula where their sizes are dynamic.
    # If one has a size without a name, this is an unknown dimension, and so is any sum that it enters.
    bytes_removed: Dim = 0
    before: tuple[Box, ...] = field(default=(), repr=False)
    after: tuple[Box, ...] = field(default=(), repr=False)

    @property
    def result(self) -> str:
        return " + ".join(dict.fromkeys(self.operators)) or "standard nodes"

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("rule", "node")},
            "operators": list(self.operators),
            "replaced": dict(self.replaced),
            "replaced_nodes": list(self.replaced_nodes),
            "bytes_removed": _json_size(self.bytes_removed),
        }


@dataclass(frozen=True)
class Miss:
    rule: str
    op_type: str
    node: str
    reason: str
    hint: str = ""
    lookalike: bool = False
    # The fused operator that the target turned away, if that is the reason.
    refused: str = ""


@dataclass(frozen=True)
class Verdict:
    """The outcome of comparing the result with the original. A mismatch raises instead."""

    status: Literal["passed", "skipped", "not possible"]
    detail: str = ""
    # The largest absolute difference in each output, or at each site.
    errors: Mapping[str, float] | None = None
    scope: Literal["model", "sites", ""] = ""

    def __str__(self) -> str:
        lines = [f"{'Verified' if self.status == 'passed' else 'Not verified'}: {self.detail}"]
        if self.scope == "model":
            lines += [f"  {name}: worst error {error:.2g}" for name, error in (self.errors or {}).items()]
        return "\n".join(lines)


def describe_bytes(size: Dim) -> str:
    if is_unknown(size):
        return "an unknown amount"
    if isinstance(size, int) and size >= 1 << 20:
        return f"{size / (1 << 20):.1f} MiB"
    return f"{size} bytes"


@dataclass(frozen=True)
class Findings:
    """All that a report holds."""

    target: str
    fused: Sequence[Fusion]
    declined: Sequence[Miss]
    # Node counts by operator, subgraphs included.
    before: Mapping[str, int]
    after: Mapping[str, int]
    verification: Verdict
    notes: Sequence[str] = ()
    # The file's name, or the graph's if it came from memory.
    model: str = ""

    def grouped_fusions(self) -> list[list[Fusion]]:
        """Sites of one kind together."""
        groups: dict[object, list[Fusion]] = {}
        for fusion in self.fused:
            groups.setdefault((fusion.rule, fusion.operators, *sorted(fusion.replaced.items())), []).append(
                fusion
            )
        return list(groups.values())

    def grouped_misses(self) -> list[list[Miss]]:
        """Declined sites with the same reason together, near misses first."""
        groups: dict[tuple[str, str, str], list[Miss]] = {}
        for miss in self.declined:
            groups.setdefault((miss.rule, miss.reason, miss.hint), []).append(miss)
        return sorted(groups.values(), key=lambda group: (group[0].lookalike, -len(group)))
