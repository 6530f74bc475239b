"""`opfuse profile`, and the profile in the report of `opfuse optimize`."""

from collections.abc import Mapping
from pathlib import Path

import opfuse
from opfuse.cli.files import read_inputs, reading, refuse_to_overwrite
from opfuse.cli.output import say, show_table, showing_progress
from opfuse.core.graph.facts import Array
from opfuse.core.io import atomic
from opfuse.errors import OpfuseError
from opfuse.report.profile import Profile
from opfuse.report.shares import STATUSES, milliseconds


def is_page(report: Path) -> bool:
    """Whether `--report` asks for HTML, and not JSON."""
    if report.suffix.lower() not in (".json", ".html", ".htm"):
        raise OpfuseError(f"--report {report}: the name must end in .json or .html")
    return report.suffix.lower() != ".json"


def profile_or_reason(model: Path, inputs: Mapping[str, Array] | None, may_run: bool) -> Profile | str:
    if not may_run:
        return "--no-verify runs no model"
    try:
        return opfuse.profile(model, inputs)
    except (OpfuseError, OSError) as error:  # the model is written by now, so its report must be too
        return str(error)


def _show(profile: Profile) -> None:
    def time(seconds: float) -> tuple[str, str]:
        return milliseconds(seconds), f"{profile.share(seconds):.1%}"

    say(f"{profile.model}: {profile.conditions()}", "bold")
    say(profile.method())
    operators = [
        (
            each.operator,
            each.nodes,
            *time(each.seconds),
            *(time(part)[1] if (part := each.by_status.get(status)) else "" for status in STATUSES),
        )
        for each in profile.main_operators()
    ]
    show_table(("Operator", "Nodes", "ms", "Share", *map(str.capitalize, STATUSES)), operators, numeric=True)
    reasons = list(dict.fromkeys(each.why for each in profile.blocks if each.why))
    blocks = [
        (
            each.kind,
            each.extent,
            *time(each.seconds),
            f"{each.status} ({reasons.index(each.why) + 1})" if each.why else each.status,
        )
        for each in profile.blocks
    ]
    show_table(("Block", "Count", "ms", "Share", "Status"), blocks, numeric=True)
    for number, reason in enumerate(reasons, 1):
        say(f"({number}) {reason}")
    if reasons:
        say()
    say(profile)


def run_profile(
    model: Path,
    inputs: Path | None,
    sizes: Mapping[str, int],
    threads: int,
    as_json: bool,
    report: Path | None,
) -> None:
    wants_page = report is not None and is_page(report)
    with showing_progress(), reading(model, inputs=inputs):
        if report is not None:
            refuse_to_overwrite(model, report)
        profile = opfuse.profile(model, read_inputs(inputs), sizes, threads)
        if report is not None:
            with atomic.replacing(report) as file:
                file.write((profile.to_html() if wants_page else profile.to_json()).encode(errors="replace"))
    if as_json:
        print(profile.to_json(), end="")
    else:
        _show(profile)
