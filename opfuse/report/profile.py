"""A profile as JSON and HTML."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from opfuse.report import html
from opfuse.report.shares import Shares

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Profile(Shares):
    def to_dict(self) -> dict[str, Any]:
        derived = "node_seconds", "by_status", "max_speedup", "max_speedup_keeping_products"
        return {
            "format_version": FORMAT_VERSION,
            **asdict(self),
            **{name: getattr(self, name) for name in derived},
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def to_html(self) -> str:
        return html.render_profile(self)

    def __str__(self) -> str:
        return "\n".join([f"Time: {self.totals() or 'no node runs'}", *self.advice(), self.bound()])
