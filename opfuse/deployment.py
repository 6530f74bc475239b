"""From a model, fused or not, to a folder for a machine with CANN."""

import json
import os
import shutil
import subprocess
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opfuse import optimizer
from opfuse.ascend import (
    input_shapes,
    manifest,
    mindspore,
    msopgen,
    msopst,
    plugin,
    scripts,
    singleop,
    whole_model,
)
from opfuse.ascend.tensors import NodeSpec, Size, node_specs
from opfuse.core import io
from opfuse.core.io import folders
from opfuse.errors import CheckFailedError, OpfuseError
from opfuse.hardware.chips import Chip, require_chip
from opfuse.report.report import Report
from opfuse.sharding.manifest import Manifest, as_folder
from opfuse.sharding.reading import load_ranks

# Contents by path within the folder. A dict or a list is written as JSON.
Files = dict[str, str | bytes | dict[str, Any] | list[Any] | io.Serialized]


@dataclass(frozen=True)
class Export:
    folder: Path
    chip: Chip
    report: Report
    entries: list[singleop.Entry]
    manifest: dict[str, Any]

    @property
    def notes(self) -> list[str]:
        return list(self.manifest["notes"])

    @property
    def node_count(self) -> int:
        return sum("entry" in node for node in self.manifest["nodes"])

    @property
    def has_whole_model(self) -> bool:
        return scripts.WHOLE_MODEL_SCRIPT in self.manifest["files"]

    def compile(self) -> None:
        """Run compile.sh: on the entries, or on the whole model if there are none.

        Raises CheckFailedError if atc fails or leaves an entry's .om out.
        """
        script = self.folder / "compile.sh"
        if not self.entries and not self.has_whole_model:
            raise OpfuseError(scripts.nothing_to_compile(self.chip))
        if shutil.which("atc") is None:
            raise OpfuseError(f"{scripts.NO_ATC}. The files are written: run {script} on such a machine")
        if status := subprocess.run(["sh", script.absolute()], check=False).returncode:
            raise CheckFailedError(f"{script} failed with status {status}")


def _operator_files(specs: Mapping[str, NodeSpec], chip: Chip) -> tuple[Files, list[str]]:
    files: Files = {"msopst/msopst.ini": msopst.SETTINGS} if specs else {}
    notes = []
    cases: dict[str, list[Any]] = {}
    for name, spec in specs.items():
        operator = spec.fused.operator
        if operator.name not in cases:
            files[f"msopgen/{operator.name}.json"] = msopgen.definition(operator, chip)
            files[f"mindspore/{operator.name}.json"] = mindspore.op_info(operator, chip)
            files.update({f"msopst/{path}": source for path, source in msopst.plugin_files(operator).items()})
            files[f"msopst/expect_{operator.name}.py"] = msopst.expect_file(operator)
            files[f"msopst/{operator.name}_case.json"] = cases[operator.name] = []
        try:
            case, data = msopst.case(spec, name)
        except msopst.NoCaseError as reason:
            notes.append(f"{name} has no msopst case: {reason}.")
            continue
        cases[operator.name].append(case)
        files.update({f"msopst/{path}": array.tobytes() for path, array in data.items()})
    return files, notes


def _whole_model_files(model: ir.Model, chip: Chip, sizes: Mapping[str, Size]) -> tuple[Files, list[str]]:
    shapes = input_shapes.prepare(model, chip, sizes)
    models = whole_model.whole_models(model)
    notes = [*models.notes, *shapes.notes]
    opsets = sorted({*whole_model.DOCUMENTED_OPSETS, models.opset})
    files: Files = {"whole_model/expanded.onnx": models.expanded} if models.expanded else {}
    files[scripts.WHOLE_MODEL_SCRIPT] = scripts.whole_model_script(chip, shapes, notes)
    for operator in models.kept:
        files["whole_model/fused.onnx"] = models.fused
        stem = operator.name.lower()
        while f"whole_model/{stem}_plugin.cc" in files:  # as for a plugin's RMSNorm beside RmsNorm
            stem += "_"
        files[f"whole_model/{stem}_plugin.cc"] = plugin.source(operator, opsets)
    return files, notes


def _put(folder: folders.Folder, files: Files) -> None:
    for name, content in files.items():
        stored = json.dumps(content, indent=2) + "\n" if isinstance(content, dict | list) else content
        folder.write(name, stored, executable=name.endswith(".sh"))


def _models_by_rank(source: io.ModelSource) -> dict[int | None, ir.Model]:
    """A shard folder's models by rank, or a single model under None."""
    if (folder := as_folder(source)) is None:
        return {None: io.load(source)}
    return dict(enumerate(load_ranks(folder, Manifest.read(folder))))


def export_atc(
    source: io.ModelSource,
    folder: str | os.PathLike[str],
    soc: str,
    dims: Mapping[str, Size] | None = None,
    whole_model: bool = True,
) -> Export:
    """Write the deployment folder. `dims` gives named input dimensions a size or a (low, high) range.

    Without `whole_model`, the two copies of the model for `atc --framework=5` are left out. For a shard
    folder, `ops.json` covers every rank.
    """
    chip = require_chip(soc)
    models = _models_by_rank(source)
    reports = {rank: optimizer.rewrite(model, chip.name) for rank, model in models.items()}
    by_rank = {rank: node_specs(model, dims or {}, chip) for rank, model in models.items()}
    specs = [spec for each in by_rank.values() for spec in each]
    model, report = next(iter(models.values())), next(iter(reports.values()))
    by_signature: dict[Hashable, singleop.Entry] = singleop.entries(
        [s for s in specs if not manifest.obstacle(s, chip)]
    )
    distinct: dict[str, NodeSpec] = {}
    nodes = []
    for rank in models:
        records = []
        for spec in by_rank[rank]:
            if name := by_signature.get(singleop.signature(spec), {}).get("name"):
                distinct[name] = spec
            records.append(manifest.node_record(spec, chip, name))
        records += [manifest.refusal_record(miss) for miss in reports[rank].declined if miss.refused]
        nodes += records if rank is None else [{"rank": rank, **record} for record in records]

    caveats = list(
        dict.fromkeys(filter(None, (manifest.caveat(spec.fused.operator) for spec in distinct.values())))
    )
    entries = list(by_signature.values())
    if entries:
        script = scripts.singleop_script(chip, list(distinct), caveats)
    else:
        script = scripts.script_without_entries(chip, whole_model and None in models)
    operator_files, operator_notes = _operator_files(distinct, chip)
    files: Files = {"ops.json": entries, "compile.sh": script, **operator_files}
    notes = [*caveats, *report.notes, *operator_notes]
    if None not in models:
        notes.append(
            "Each node lists its rank. There is no whole model, since ranks exchange values partway through."
        )
    elif whole_model:
        more_files, more_notes = _whole_model_files(model, chip, dims or {})
        files, notes = files | more_files, notes + more_notes
    sources = [path for each in models.values() for path in io.files_of(each)]
    with folders.writing(Path(folder), manifest.listed_earlier, sources) as output:
        _put(output, files)
        summary = manifest.manifest(chip, nodes, notes, output.names)
        _put(output, {folders.MANIFEST: summary})
    return Export(Path(folder), chip, report, entries, summary)
