"""The findings as text, JSON and HTML."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from opfuse.errors import counted
from opfuse.report import html
from opfuse.report.findings import Findings, describe_bytes
from opfuse.report.findings import Fusion as Fusion
from opfuse.report.findings import Miss as Miss
from opfuse.report.findings import Verdict as Verdict
from opfuse.report.shares import Shares

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report(Findings):
    def with_verdict(self, verdict: Verdict) -> "Report":
        return replace(self, verification=verdict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            **asdict(replace(self, fused=())),
            "fused": [fusion.to_dict() for fusion in self.fused],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def to_html(self, profile: Shares | str = "") -> str:
        """`profile` is that of the result, from `opfuse.profile`, or the reason why there is none."""
        return html.render(self, profile)

    def __str__(self) -> str:
        return f"{self.decisions()}\n{self.verification}"

    def decisions(self) -> str:
        lines = []
        for sites in self.grouped_fusions():
            one = sites[0]
            replaced = ", ".join(
                name if count == 1 else f"{count} {name}" for name, count in one.replaced.items()
            )
            removed = sum(site.bytes_removed for site in sites)
            lines += [
                f"Fused {counted(len(sites), 'site')} into {one.result} ({one.rule}), at '{one.node}'{_others(sites)}",
                f"  Replaced {replaced or 'no whole node'}; removed {describe_bytes(removed)} of intermediates",
            ]
        lines = lines or ["Nothing was fused"]
        for group in self.grouped_misses():
            first = group[0]
            where = f"{first.op_type} '{first.node}'{_others(group)}"
            what = counted(len(group), "look-alike" if first.lookalike else "site")
            lines.append(f"Left {what} alone ({first.rule}), at {where}: {first.reason}")
            if first.hint:
                lines.append(f"  To fuse: {first.hint}")
        return "\n".join([*lines, *self.notes])


def _others(group: Sequence[object]) -> str:
    return " and others" if len(group) > 1 else ""
