"""From a model, fused or not, to the files that Ascend's ATC compiler takes."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from opfuse import optimizer
from opfuse.ascend import singleop
from opfuse.ascend.chips import CHIPS, Chip, find_chip
from opfuse.ascend.tensors import Size, node_specs
from opfuse.core import io
from opfuse.core.io import atomic
from opfuse.core.operator import OPERATORS
from opfuse.core.report import Report
from opfuse.errors import OpfuseError, did_you_mean


@dataclass(frozen=True)
class Export:
    chip: Chip
    report: Report
    entries: list[singleop.Entry]
    node_count: int
    notes: list[str]


def export_atc(
    source: io.ModelSource, folder: str | os.PathLike[str], soc: str, dims: Mapping[str, Size] | None = None
) -> Export:
    """Write `ops.json` in the folder. `dims` gives named input dimensions a size or a (low, high) range."""
    chip = find_chip(soc)
    if chip is None:
        raise OpfuseError(f"there is no chip '{soc}'{did_you_mean(soc, CHIPS, 3)}; `opfuse info` lists them")
    model = io.load(source)
    report = optimizer.rewrite(model, chip.name)
    specs = node_specs(model, dims or {})
    entries = list(singleop.entries(specs).values())
    atomic.write_text(Path(folder) / "ops.json", json.dumps(entries, indent=2) + "\n")
    notes = [
        f"Huawei documents {name} for aclnn only: whether ATC compiles it is unconfirmed."
        for name in dict.fromkeys(entry["op"] for entry in entries)
        if not OPERATORS[name].has_graph_prototype
    ]
    return Export(chip, report, entries, len(specs), notes)
