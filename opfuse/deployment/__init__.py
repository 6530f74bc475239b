"""From a model, fused or not, to a folder for a machine with CANN."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opfuse import one_pass, optimizer, plugins
from opfuse import precision as float16
from opfuse.ascend import input_shapes, kernels, manifest, readme, scripts, singleop
from opfuse.ascend import whole_model as models_for_atc
from opfuse.ascend.lowering import contrib
from opfuse.ascend.quirks import branches
from opfuse.ascend.tensors import NodeSpec, Size, checked_size, node_specs
from opfuse.core import io
from opfuse.core.graph import graphs
from opfuse.core.graph.names import Names
from opfuse.core.inference import infer, interface
from opfuse.core.io import folders
from opfuse.core.operators.operator import DOMAIN, fused_nodes
from opfuse.core.operators.ownership import RESERVED
from opfuse.core.rules import bodies
from opfuse.core.rules.inlining import has_local_functions
from opfuse.deployment import edits, operators, whole
from opfuse.deployment.whole import Files as Files
from opfuse.deployment.yardstick import Yardstick
from opfuse.errors import CheckFailedError, OpfuseError, counted
from opfuse.hardware.chips import Chip, require_chip
from opfuse.report.report import Report
from opfuse.sharding.manifest import Manifest, as_folder
from opfuse.sharding.reading import load_ranks

PRECISIONS = ("origin", "fp16")
# It comes last and by itself: the models of standard nodes, and the conversion to float16, do without it.
_GROUPING = "elementwise"
_README, _SPARE_README = "README.md", "README.opfuse.md"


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

    @property
    def readme(self) -> Path:
        return self.folder / (_README if _README in self.manifest["files"] else _SPARE_README)

    def require_none_refused(self) -> None:
        if refused := [each for each in self.manifest["verdicts"] if each["verdict"] == "refused"]:
            raise CheckFailedError(
                f"ATC would refuse or misread {counted(len(refused), 'node')} of the whole model"
            )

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


def _put(folder: folders.Folder, files: Files) -> None:
    for name, content in files.items():
        stored = json.dumps(content, indent=2) + "\n" if isinstance(content, dict | list) else content
        folder.write(name, stored, executable=name.endswith(".sh"))


def _readme_name(folder: folders.Folder) -> str:
    """A README of the user's own stays."""
    try:
        folder.check(folder.path / _README)
    except OpfuseError:
        return _SPARE_README
    return _README


def _models_by_rank(source: io.ModelSource) -> dict[int | None, ir.Model]:
    """A shard folder's models by rank, or a single model under None."""
    if (folder := as_folder(source)) is None:
        return {None: io.load(source)}
    return dict(enumerate(load_ranks(folder, Manifest.read(folder))))


def _prepare(model: ir.Model, sizes: Mapping[str, Size]) -> dict[str, Size]:
    """What lets the passes prove and see more. Returns the sizes that still vary."""
    interface.check_dimension_names(model, sizes)
    checked = {name: checked_size(name, size) for name, size in sizes.items()}
    fixed = {name: size for name, size in checked.items() if isinstance(size, int)}
    interface.fix_dimensions(model, fixed)
    branches.link_returned_values(model.graph, Names(model), {})
    if not has_local_functions(model):
        infer(model)
        contrib.expand(model)
    if any(node.domain == DOMAIN for node in graphs.all_nodes(model.graph)):
        infer(model)
        one_pass.part(model)
        bodies.expand_expressions(model)
    return {name: size for name, size in sizes.items() if name not in fixed}


def _to_float16(model: ir.Model, yardstick: Yardstick) -> list[dict[str, Any]]:
    """Returns the nodes that stay float32."""
    if yardstick.obstacle:
        raise OpfuseError(f"--precision fp16 has to run the model, but {yardstick.obstacle}")
    # ATC takes an input with a default for a constant, so it can be stored in float16 like any weight.
    for value in list(model.graph.inputs):
        if value.is_initializer() and value.name not in yardstick.samples[0].feed:
            model.graph.inputs.remove(value)
    # A fused node computes in float32 inside, so its operands can be float16.
    optimizer.rewrite(model, skip=[_GROUPING])
    models_for_atc.inline_functions(model)
    contrib.expand(model)
    kept = float16.to_float16(model, [sample.feed for sample in yardstick.samples])
    return [dataclasses.asdict(each) for each in kept]


def _group(model: ir.Model, chip: Chip, earlier: Report) -> Report:
    later = optimizer.rewrite(model, chip.name, [_GROUPING])
    # Both rewrites name a node that lost a fact, each with its own count of sites. Once is enough.
    notes: dict[str, str] = {}
    for note in *earlier.notes, *later.notes:
        notes.setdefault(re.sub(r"\d+ sites?", "", note), note)
    return dataclasses.replace(
        earlier,
        fused=[*earlier.fused, *later.fused],
        declined=[*earlier.declined, *later.declined],
        after=later.after,
        notes=list(notes.values()),
    )


def _seniority(spec: NodeSpec) -> int:
    """An entry's number is in its file's name, so it must not depend on which later operators opfuse has."""
    if spec.kernel is not None and spec.kernel.is_renamed:
        return 2
    operator = (spec.source or spec.fused).operator
    return int(operator.built_in and operator.name not in RESERVED)


def _single_operators(
    models: Mapping[int | None, ir.Model],
    reports: Mapping[int | None, Report],
    chip: Chip,
    sizes: Mapping[str, Size],
    generated: kernels.Kernels,
) -> tuple[list[singleop.Entry], dict[str, NodeSpec], list[dict[str, Any]]]:
    """The entries of ops.json, a node for each entry's name, and the manifest's records of all nodes."""
    by_rank = {rank: node_specs(model, sizes, chip, generated.by_node) for rank, model in models.items()}
    specs = sorted((spec for each in by_rank.values() for spec in each), key=_seniority)
    by_signature: dict[Hashable, singleop.Entry] = singleop.entries(
        [s for s in specs if not manifest.obstacle(s, chip)]
    )
    distinct: dict[str, NodeSpec] = {}
    nodes = []
    for rank in models:
        records = []
        for spec in sorted(by_rank[rank], key=_seniority):
            if name := by_signature.get(singleop.signature(spec), {}).get("name"):
                distinct[name] = spec
            records.append(manifest.node_record(spec, chip, name))
        records += [manifest.refusal_record(miss) for miss in reports[rank].declined if miss.refused]
        nodes += records if rank is None else [{"rank": rank, **record} for record in records]
    return list(by_signature.values()), distinct, nodes


def export_atc(
    source: io.ModelSource,
    folder: str | os.PathLike[str],
    soc: str,
    dims: Mapping[str, Size] | None = None,
    whole_model: bool = True,
    precision: str = "origin",
    inputs: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> Export:
    """Write the deployment folder. `dims` gives named input dimensions a size, a (low, high) range or a set of gears.

    Each whole model is verified on `inputs`, or on generated ones, and a difference raises CheckFailedError.
    The `precision` fp16 converts the model, by the ranges that it has on those inputs. With `strict`, a node that ATC
    would refuse raises CheckFailedError too, once the folder is written.

    Without `whole_model`, the models for `atc --framework=5` are left out. For a shard folder, `ops.json` covers
    every rank.
    """
    plugins.load_installed()
    chip, sizes, is_float16 = require_chip(soc), dims or {}, precision == "fp16"
    if precision not in PRECISIONS:
        raise OpfuseError(f"the precision must be {' or '.join(PRECISIONS)}, not {precision!r}")
    models = _models_by_rank(source)
    has_whole_model = whole_model and None in models
    if not has_whole_model and (is_float16 or strict or inputs is not None):
        cause = "--no-whole-model leaves out" if None in models else "a shard folder lacks"
        raise OpfuseError(f"--precision fp16, --inputs and --strict need the whole model, which {cause}")
    for each in models.values():
        varying = _prepare(each, sizes)
    keys: dict[str, Any] = {"precision": precision, "kept_float32": []}
    if has_whole_model:
        shapes = input_shapes.prepare(io.load(source), chip, sizes)
        given = None if inputs is None else interface.conform(models[None], inputs)
        yardstick = Yardstick(source, input_shapes.samples(sizes), given)
        if is_float16:
            keys["kept_float32"] = _to_float16(models[None], yardstick)

    reports = {rank: optimizer.rewrite(model, chip.name, skip=[_GROUPING]) for rank, model in models.items()}
    ungrouped = models_for_atc.clone(models[None]) if has_whole_model else None
    reports = {rank: _group(model, chip, reports[rank]) for rank, model in models.items()}
    report = next(iter(reports.values()))
    generated = kernels.choose(models.values(), chip)
    entries, distinct, nodes = _single_operators(models, reports, chip, varying, generated)
    caveats = list(dict.fromkeys(filter(None, map(manifest.caveat_for, distinct.values()))))
    if entries:
        script = scripts.singleop_script(chip, list(distinct), caveats)
    else:
        script = scripts.script_without_entries(chip, has_whole_model)
    operator_files, operator_notes = operators.files(distinct, generated, chip)
    files: Files = {"ops.json": entries, "compile.sh": script, **operator_files}
    notes = [
        *caveats,
        *report.notes,
        *operator_notes,
        *generated.notes,
        *kernels.notes(generated.distinct, chip),
    ]
    if None not in models:
        notes.append(
            "Each node lists its rank. There is no whole model, since ranks exchange values partway through."
        )
    if is_float16 and inputs is None:
        notes.append(
            "Float16 was checked on generated inputs, and real ones can overflow sooner: pass --inputs."
        )
    elif is_float16 and varying:
        notes.append(
            "Float16 was checked at the sizes of the given inputs only. Sums grow with the sizes, so give the largest."
        )
    built = (
        whole.NOTHING
        if ungrouped is None
        else whole.build(ungrouped, models[None], generated, chip, varying, shapes, yardstick, is_float16)
    )
    opsets = {
        *models_for_atc.DOCUMENTED_OPSETS,
        *(each["opset"] for each in built.keys["whole_models"].values()),
    }
    kernel_files = kernels.files(generated.distinct, chip, sorted(opsets))
    keys |= {
        "kernels": list(map(kernels.record, generated.distinct)),
        edits.DIGESTS: edits.digests(kernel_files),
    }

    sources = [path for each in models.values() for path in io.files_of(each)]
    with folders.writing(Path(folder), manifest.listed_earlier, sources) as output:
        merged = edits.merge(output.path, kernel_files)
        _put(output, {**files, **built.files, **merged.files})
        readme_name = _readme_name(output)
        summary = manifest.manifest(
            chip, nodes, notes + built.notes + merged.notes, [*output.names, readme_name]
        )
        summary |= keys | built.keys
        _put(output, {**merged.saved, readme_name: readme.text(summary), folders.MANIFEST: summary})
    export = Export(Path(folder), chip, report, entries, summary)
    if strict:
        export.require_none_refused()
    return export


def atc_verdicts(
    source: io.ModelSource, soc: str, dims: Mapping[str, int] | None = None
) -> tuple[list[dict[str, Any]], int]:
    """The manifest's `verdicts` that `export_atc` would write, and the number of nodes that were judged."""
    chip, model = require_chip(soc), io.load(source)
    _prepare(model, dims or {})
    optimizer.rewrite(model, chip.name, skip=[_GROUPING])
    models_for_atc.prepared(model)
    expanded, _ = models_for_atc.expanded_model(model)
    return whole.judged(expanded, [each.operator for each in fused_nodes(model.graph)])
