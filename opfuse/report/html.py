"""A report or a profile as one HTML file that needs nothing else."""

from collections import Counter
from collections.abc import Sequence

from opfuse.core.operators.operator import DOMAIN
from opfuse.errors import counted
from opfuse.report import charts, pictures
from opfuse.report.findings import Findings, Fusion, Miss, describe_bytes
from opfuse.report.markup import details, page, sentence, table, tag
from opfuse.report.shares import NOTABLE, Shares

_MOST_HINTS = 2


def _form(sites: Sequence[Fusion]) -> str:
    """Sites that replace the same nodes."""
    first = sites[0]
    removed = describe_bytes(sum(site.bytes_removed for site in sites))
    figures = "".join(
        f"<figure>{tag('figcaption', caption)}{pictures.svg(boxes)}</figure>"
        for caption, boxes in (("Before", first.before), ("After", first.after))
    )
    rows = [(site.node, ", ".join(site.replaced_nodes), describe_bytes(site.bytes_removed)) for site in sites]
    return (
        tag("h3", f"{counted(len(sites), 'site')} of {counted(len(first.replaced_nodes), 'node')}")
        + tag("small", f"By the pass {first.rule}. Removed {removed} of intermediates.")
        + f'<div class="pictures">{figures}</div>'
        + details("Each site", "", table(("Site", "Nodes replaced", "Intermediates removed"), rows))
    )


def _fusions(report: Findings) -> str:
    forms: dict[str, list[list[Fusion]]] = {}
    for sites in sorted(report.grouped_fusions(), key=len, reverse=True):
        forms.setdefault(sites[0].result, []).append(sites)
    return "".join(
        details(sentence(result), counted(sum(map(len, groups)), "site"), "".join(map(_form, groups)))
        for result, groups in forms.items()
    )


def _misses(group: Sequence[Miss]) -> str:
    first = group[0]
    return details(
        sentence(first.reason),
        f"{counted(len(group), 'site')}, by the pass {first.rule}",
        (tag("p", f"To fuse: {first.hint}") if first.hint else "")
        + table(("Operator", "Node"), ((miss.op_type, miss.node) for miss in group)),
    )


def _appendix(report: Findings) -> str:
    before, after, errors = report.before, report.after, report.verification.errors or {}
    counts = [(name, before.get(name, 0), after.get(name, 0)) for name in sorted({*before, *after})]
    totals = "All nodes", sum(before.values()), sum(after.values())
    nodes = table(("Operator", "Before", "After"), [*(row for row in counts if row[1] != row[2]), totals])
    worst = table(("Where", "Error"), ((name, f"{error:.2g}") for name, error in errors.items()))
    lookalikes = [group for group in report.grouped_misses() if group[0].lookalike]
    aside = f"{counted(sum(map(len, lookalikes)), 'site')} with nothing to gain"
    return (
        details("Nodes", f"{totals[1]} before, {totals[2]} after", nodes)
        + (details("Worst errors", f"up to {max(errors.values()):.2g}", worst) if errors else "")
        + (details("Look-alikes", aside, "".join(map(_misses, lookalikes))) if lookalikes else "")
    )


def _what_was_fused(report: Findings) -> str:
    if not report.fused:
        return "Nothing was fused."
    # Counted in the result, since a later pass may take in what an earlier one made.
    made = Counter(
        {
            name: report.after.get(f"{DOMAIN}::{name}", 0) - report.before.get(f"{DOMAIN}::{name}", 0)
            for site in report.fused
            for name in site.operators
        }
    )
    operators = ", ".join(f"{count} {name}" for name, count in (+made).most_common())
    nodes = f"{sum(report.before.values())} nodes became {sum(report.after.values())}."
    return f"{operators or counted(len(report.fused), 'site') + ' in standard nodes'}. {nodes}"


def _handed_back(shares: Shares) -> list[str]:
    count = sum(block.count for block in shares.blocks if block.handed_back)
    line = f"On a CPU, the session runs {count} of the fused nodes as plain nodes, since ONNX Runtime does better."
    return [line] if count else []


def _next_steps(report: Findings, shares: Shares | None) -> list[str]:
    if shares:
        steps = shares.advice()[:_MOST_HINTS]
        if (left := shares.share(shares.by_status["fusable"])) >= NOTABLE:
            steps.append(f"The default passes and target would fuse another {left:.0%} of the time.")
    else:
        fixable = [group for group in report.grouped_misses() if group[0].hint and not group[0].lookalike]
        steps = [
            f"To fuse {counted(len(each), 'more site')}: {each[0].hint}." for each in fixable[:_MOST_HINTS]
        ]
        steps.append("See where the time goes with opfuse profile.")
    if report.fused and report.verification.status != "passed":
        steps.insert(0, "Compare the two models on real inputs, with opfuse verify --inputs.")
    if any(site.operators for site in report.fused) and shares and not shares.by_status["fused"]:
        steps.append("Expect no gain on a CPU: no time goes to fused nodes there.")
    elif report.fused:
        steps.append("Measure the gain with opfuse bench, and run the result in opfuse.InferenceSession.")
    return steps or ["Keep the model as it is: opfuse finds nothing more to gain."]


def _time(shares: Shares) -> list[str]:
    return [f"{shares.conditions()}.", *([f"{shares.totals()}."] if shares.node_seconds else [])]


def render(report: Findings, profile: Shares | str = "") -> str:
    shares = profile if isinstance(profile, Shares) else None
    summary = {
        "Fused": [_what_was_fused(report), *(_handed_back(shares) if shares and report.fused else ())],
        "Verdict": [str(report.verification).partition("\n")[0]],
        "Time": _time(shares) if shares else [f"Not profiled: {profile}"] if profile else [],
        "Try next": _next_steps(report, shares),
    }
    chapters = {
        "Where the result's time goes": charts.render(shares) + tag("p", shares.bound()) if shares else "",
        "Notes": "".join(tag("p", note) for note in report.notes),
        "What was fused, rewrite by rewrite": _fusions(report),
        "Near misses": "".join(_misses(each) for each in report.grouped_misses() if not each[0].lookalike),
        "Details": _appendix(report),
    }
    return page(report.model or "Unnamed model", f"opfuse report, target {report.target}", summary, chapters)


def render_profile(shares: Shares) -> str:
    steps = shares.advice()[:_MOST_HINTS]
    if shares.share(shares.by_status["fusable"]) >= NOTABLE:
        steps.insert(0, "Fuse it with opfuse optimize, and measure the gain with opfuse bench.")
    summary = {
        "Time": _time(shares),
        "Verdict": [shares.bound()],
        "Try next": steps or ["Keep the model as it is: opfuse finds too little to gain at these sizes."],
    }
    chapters = {"Where the time goes": charts.render(shares)}
    return page(shares.model or "Unnamed model", "opfuse profile", summary, chapters)
