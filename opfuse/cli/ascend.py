"""What the Ascend commands print."""

import shlex
from pathlib import Path

from opfuse.cli.output import say
from opfuse.deployment import Export
from opfuse.errors import counted


def show_export(export: Export, folder: Path) -> None:
    path = folder / "ops.json"
    amount = f"{counted(len(export.entries), 'signature')} for {counted(export.node_count, 'node')}"
    say(f"Wrote {path}: {amount} on {export.chip.name}")
    for note in export.notes:
        say(note)
    for group in export.report.grouped_misses():
        if not group[0].lookalike:
            say(f"Not exported ({len(group)}, {group[0].rule}): {group[0].reason}")
    if not export.entries:
        say("The model has no fused node that this chip runs, so there is nothing to compile.")
        return
    say("On a machine with CANN:")
    arguments = f"--singleop={path}", f"--output={folder / 'op_models'}", f"--soc_version={export.chip.name}"
    say(f"  {shlex.join(['atc', *arguments, '--precision_mode_v2=origin'])}")
