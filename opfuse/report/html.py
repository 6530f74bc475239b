"""The report as one HTML file that needs nothing else."""

from collections.abc import Iterable, Sequence
from html import escape

from opfuse.errors import counted
from opfuse.report import pictures
from opfuse.report.findings import Findings, Fusion, Miss, describe_bytes

_STYLE = """
:root { color-scheme: light dark; --line: #8888; --accent: #1a7f5a }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
section { border: 1px solid var(--line); border-radius: 8px; padding: 0 1rem 1rem; margin: 1rem 0 }
p, td, li { overflow-wrap: anywhere }
table { border-collapse: collapse }
th, td { text-align: left; padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid var(--line) }
summary { cursor: pointer }
.pictures { display: flex; flex-wrap: wrap; gap: 1rem }
figure { flex: 1 1 18rem; margin: 0 0 1rem; min-width: 0; text-align: center }
figcaption { opacity: .7; margin-bottom: .5rem }
svg { max-width: 100%; overflow: visible; font: 12px monospace; text-anchor: middle }
path { fill: none; stroke: var(--line) }
rect { fill: Canvas; stroke: CanvasText }
text { fill: CanvasText }
.tensor rect { stroke: var(--line); stroke-dasharray: 3 }
.fused rect { fill: var(--accent); stroke: var(--accent) }
.fused text { fill: white }
"""


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[_tag("th", cell) for cell in headings], *([_tag("td", cell) for cell in row] for row in rows)]
    return "<table>" + "".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"


def _details(summary: str, content: str) -> str:
    return f"<details>{_tag('summary', summary)}{content}</details>"


def _fusions(sites: Sequence[Fusion]) -> str:
    first = sites[0]
    removed = describe_bytes(sum(site.bytes_removed for site in sites))
    figures = "".join(
        f"<figure>{_tag('figcaption', caption)}{pictures.svg(boxes)}</figure>"
        for caption, boxes in (("Before", first.before), ("After", first.after))
    )
    rows = [(site.node, ", ".join(site.replaced_nodes), describe_bytes(site.bytes_removed)) for site in sites]
    return (
        f"<section>{_tag('h3', first.result)}"
        + _tag(
            "p",
            f"{counted(len(sites), 'site')}, by the pass {first.rule}. Removed {removed} of intermediates.",
        )
        + f'<div class="pictures">{figures}</div>'
        + _details("Each site", _table(("Site", "Nodes replaced", "Intermediates removed"), rows))
        + "</section>"
    )


def _misses(group: Sequence[Miss]) -> str:
    first = group[0]
    return (
        f"<section>{_tag('h3', first.reason[:1].upper() + first.reason[1:])}"
        + (_tag("p", f"To fuse: {first.hint}") if first.hint else "")
        + _details(
            f"{counted(len(group), 'site')}, by the pass {first.rule}",
            _table(("Operator", "Node"), ((miss.op_type, miss.node) for miss in group)),
        )
        + "</section>"
    )


def render(report: Findings) -> str:
    misses, verdict = report.grouped_misses(), report.verification
    counts = [
        (name, report.before.get(name, 0), report.after.get(name, 0))
        for name in sorted({*report.before, *report.after})
    ]
    totals = "All nodes", sum(report.before.values()), sum(report.after.values())
    chapters = {
        "Fused": [_fusions(sites) for sites in report.grouped_fusions()] or [_tag("p", "Nothing was fused.")],
        "Near misses": [_misses(group) for group in misses if not group[0].lookalike],
        "Look-alikes": [_misses(group) for group in misses if group[0].lookalike],
        "Worst errors": [
            _table(("Where", "Error"), ((name, f"{error:.2g}") for name, error in verdict.errors.items()))
        ]
        if verdict.errors
        else [],
        "Nodes": [
            _table(("Operator", "Before", "After"), [*(row for row in counts if row[1] != row[2]), totals])
        ],
    }
    opening = f"Target: {report.target}", str(verdict).partition("\n")[0], *report.notes
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>opfuse report</title><style>{_STYLE}</style><h1>opfuse report</h1>\n"
        + "".join(_tag("p", line) for line in opening)
        + "".join("\n".join([_tag("h2", title), *parts]) for title, parts in chapters.items() if parts)
        + "</html>\n"
    )
