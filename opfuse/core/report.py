"""What was fused, what was not, and why."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from opfuse.errors import counted

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Fusion:
    rule: str
    # The name of the last node of the site, in the original model.
    node: str
    operators: tuple[str, ...]
    # How many nodes of each type the site no longer needs.
    replaced: Mapping[str, int]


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
    # The largest absolute difference in each output.
    errors: Mapping[str, float] | None = None

    def __str__(self) -> str:
        if self.status == "passed":
            return f"Verified: {self.detail}"
        return f"Not verified: {self.detail}"


@dataclass(frozen=True)
class Report:
    target: str
    fused: Sequence[Fusion]
    declined: Sequence[Miss]
    # Node counts by operator, subgraphs included.
    before: Mapping[str, int]
    after: Mapping[str, int]
    verification: Verdict
    notes: Sequence[str] = ()

    def with_verdict(self, verdict: Verdict) -> "Report":
        return replace(self, verification=verdict)

    def grouped_misses(self) -> list[list[Miss]]:
        """Declined sites with the same reason together, near misses first."""
        groups: dict[tuple[str, str], list[Miss]] = {}
        for miss in self.declined:
            groups.setdefault((miss.rule, miss.reason), []).append(miss)
        return sorted(groups.values(), key=lambda group: (group[0].lookalike, -len(group)))

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, ensure_ascii=False) + "\n"

    def __str__(self) -> str:
        made = Counter(
            (fusion.rule, " + ".join(dict.fromkeys(fusion.operators)) or "standard nodes")
            for fusion in self.fused
        )
        lines = [f"Fused {_sites(count)} into {what} ({rule})" for (rule, what), count in made.items()]
        lines = lines or ["Nothing was fused"]
        for group in self.grouped_misses():
            first = group[0]
            where = f"{first.op_type} '{first.node}'" + (" and others" if len(group) > 1 else "")
            lines.append(f"Left {_sites(len(group))} alone ({first.rule}), at {where}: {first.reason}")
            if first.hint:
                lines.append(f"  To fuse: {first.hint}")
        return "\n".join([*lines, *self.notes, str(self.verification)])


def _sites(count: int) -> str:
    return counted(count, "site")
