"""What the Ascend commands print."""

import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opfuse.ascend import summary
from opfuse.ascend.checking import Checked
from opfuse.cli.output import complain, say, show_table
from opfuse.deployment import Export, atc_verdicts
from opfuse.errors import CheckFailedError, OpfuseError, counted


def _tiling_cells(tiling: dict[str, Any]) -> list[str]:
    if tiling["source"] == "none":
        return ["", "", tiling["reason"]]
    return [tiling["block_dim"], f"{tiling['busy_share']:.0%}", tiling["source"]]


def show_export(export: Export) -> None:
    amount = f"{counted(len(export.entries), 'signature')} for {counted(export.node_count, 'node')}"
    if export.entries:
        say(f"Wrote {export.folder / 'ops.json'}: {amount} on {export.chip.name}")
    else:
        say(
            f"Wrote {export.folder}. ops.json is empty, since {export.chip.name} runs no fused node of this model."
        )
    nodes = export.manifest["nodes"]
    by_entry = {node["entry"]: node for node in nodes if "entry" in node}
    uses = Counter(node.get("entry") for node in nodes)
    if by_entry:
        show_table(
            ("Entry", "Nodes", "Status", "Block dim", "Cores busy", "Tiling"),
            [
                (name, uses[name], node["status"], *_tiling_cells(node["tiling"]))
                for name, node in by_entry.items()
            ],
        )
    left = Counter((node["reason"], node.get("hint")) for node in nodes if "entry" not in node)
    for (reason, hint), count in left.items():
        say(f"Not exported ({counted(count, 'node')}): {reason}" + (f"; {hint}" if hint else ""))
    for line in (*summary.findings(export.manifest), *export.notes):
        say(line)
    if routes := summary.routes(export.manifest):
        command, what = routes[0]
        script, *arguments = command.split()
        line = shlex.join([str(export.folder / script), *arguments])
        say(f"{export.readme} has every route, and what is unconfirmed. The first compiles {what}.")
        say(f"Copy {export.folder} to a machine with CANN, and run: {line}")


def verdicts_or_none(
    model: Path, soc: str, sizes: Mapping[str, int]
) -> tuple[list[dict[str, Any]], int] | None:
    """A model that cannot be lowered for ATC still has its report."""
    try:
        return atc_verdicts(model, soc, sizes)
    except OpfuseError as error:
        complain(f"{model}: there are no verdicts of ATC's parser, since {error}")
        return None


def show_check(checked: Checked, path: Path) -> None:
    for name in checked.om_names:
        say(name)
    for finding in checked.findings:
        complain(f"{path}: {finding}")
    if checked.errors:
        raise CheckFailedError(f"{path} has {counted(len(checked.errors), 'error')}")
