"""Writing a model as a shard folder, and reading one back as a whole model. Weights stream in both."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from opfuse import optimizer, plugins
from opfuse.core import bodies, graphs, io, progress, views, weights
from opfuse.core.inference import infer
from opfuse.core.inference.declarations import declare
from opfuse.core.inference.engine import RANDOM_OPS
from opfuse.core.io import atomic
from opfuse.core.io.blobs import Blob
from opfuse.core.io.loading import DATA_FILES, MODEL_FILE
from opfuse.core.report import Report
from opfuse.errors import OpfuseError, counted
from opfuse.runtime import policy
from opfuse.sharding import manifest, stages
from opfuse.sharding.layout import Layout
from opfuse.sharding.manifest import Manifest, Stamp
from opfuse.sharding.splitting import Splitter, heads_of, vocabulary_ranges

# Key of model.meta: the shard folder that a model was read from.
_FOLDER = "opfuse.folder"


@dataclass(frozen=True)
class Shards:
    folder: Path
    manifest: Manifest

    @property
    def notes(self) -> list[str]:
        return self.manifest.notes

    def __str__(self) -> str:
        lines = []
        for head in self.manifest.heads:
            spans = [f"[{start}, {end})" for start, end in head["vocabulary"]]
            shown = spans if len(spans) <= 8 else [*spans[:3], "...", spans[-1]]
            lines.append(
                f"Split the head '{head['node']}' over {counted(len(spans), 'rank')}: {' '.join(shown)}"
            )
        return "\n".join([*lines, *self.notes])


def load_whole(source: io.ModelSource) -> ir.Model:
    """A model, or the one that a shard folder was made from."""
    if (folder := manifest.as_folder(source)) is None:
        return io.load(source)
    listing = Manifest.read(folder)
    listing.check_files(folder, range(listing.ranks))
    model = io.load(folder / manifest.WHOLE_GRAPH)
    parts = [io.load(folder / manifest.model_name(rank)).graph.initializers for rank in range(listing.ranks)]
    inputs = {value.name: value for value in model.graph.inputs}
    for each in {each.whole: each for each in listing.layout.weights}.values():
        tensors = [tensor for part in parts if (tensor := part[each.piece].const_value) is not None]
        value = inputs[each.whole]
        value.const_value = weights.concatenated(tensors, each.axis)
        model.graph.register_initializer(value)
        if each.whole not in listing.replaceable:
            model.graph.inputs.remove(value)
            value.type = value.shape = None
    model.meta[_FOLDER] = folder
    return model


class _DataFile:
    def __init__(self, name: str, file: BinaryIO) -> None:
        self._name, self._file, self._digest = name, file, hashlib.sha256()
        self._offsets: dict[int, int] = {}
        file.write(bytes(manifest.STAMP_BYTES))

    def holds(self, blob: Blob) -> bool:
        return id(blob) in self._offsets

    def place(self, blob: Blob) -> tuple[str, int]:
        if not self.holds(blob):
            self._offsets[id(blob)] = self._file.tell()
            for chunk in itertools.chain(blob.chunks(), [bytes(-blob.length % manifest.STAMP_BYTES)]):
                self._file.write(chunk)
                self._digest.update(chunk)
        return self._name, self._offsets[id(blob)]

    def finish(self) -> Stamp:
        stamp = Stamp(self._file.tell(), self._digest.hexdigest())
        self._file.seek(0)
        self._file.write(stamp.sha256.encode())
        return stamp


def _rank_model(whole: ir.Model, rank: int, ranks: int) -> tuple[ir.Model, Layout, list[str]]:
    model = whole.clone()
    infer(model)
    splitter = Splitter(model, rank, ranks)
    layout = splitter.split()
    infer(model)
    bodies.attach_functions(model)
    policy.mark_if_ready(model)
    return model, layout, splitter.notes


def _without_sliced_weights(whole: ir.Model, layout: Layout) -> ir.Model:
    model = whole.clone()
    infer(model)
    for name in dict.fromkeys(each.whole for each in layout.weights):
        value = model.graph.initializers.pop(name)
        value.const_value = None
        if not value.is_graph_input():
            declare(value)
            model.graph.inputs.append(value)
    return model


def _earlier_files(folder: Path, model: ir.Model, paths: Sequence[Path]) -> list[Path]:
    """What an earlier run wrote here. Nothing else is ever written over."""
    try:
        earlier = (
            [folder / name for name in Manifest.read(folder).files]
            if (folder / manifest.NAME).exists()
            else []
        )
    except OpfuseError as error:
        raise OpfuseError(
            f"cannot write {folder / manifest.NAME}: it is not from an earlier `opfuse shard`; choose another folder"
        ) from error
    sources = [] if _FOLDER in model.meta else [model.meta.get(MODEL_FILE), *model.meta.get(DATA_FILES, ())]
    for path in filter(Path.exists, {*paths[:-1], *earlier}):
        if path not in earlier or any(
            file and os.path.samestat(path.stat(), file.status) for file in sources
        ):
            raise OpfuseError(
                f"cannot write {path}: it is not from an earlier `opfuse shard`; choose another folder"
            )
    return earlier


def write_shards(model: ir.Model, destination: str | os.PathLike[str], ranks: int) -> Shards:
    """The model must be fused, and have its facts. Either every file lands, or none."""
    folder = Path(destination)
    first, layout, notes = _rank_model(model, 0, ranks)
    stages.of(first, layout)  # fails here, and not when it is run
    heads = [
        {"node": graphs.label(head.node), "vocabulary": vocabulary_ranges(head, ranks)}
        for head in heads_of(model)
    ]
    sliced = {each.whole for each in layout.weights}
    replaceable = [value.name or "" for value in model.graph.inputs if value.name in sliced]
    names = [manifest.WHOLE_GRAPH, manifest.SHARED_DATA]
    names += [name(rank) for rank in range(ranks) for name in (manifest.model_name, manifest.data_name)]
    paths = [folder / name for name in (*names, manifest.NAME)]
    earlier = _earlier_files(folder, model, paths)
    stamps: dict[str, Stamp] = {}
    with atomic.replacing(*paths) as opened:
        files = dict(zip(names, opened, strict=False))
        shared = _DataFile(manifest.SHARED_DATA, files[manifest.SHARED_DATA])

        def write(name: str, content: ir.Model, own: _DataFile) -> None:
            data = io.serialize(content).to_bytes(
                lambda blob: (shared if shared.holds(blob) else own).place(blob)
            )
            files[name].write(data)
            stamps[name] = Stamp(len(data), hashlib.sha256(data).hexdigest())

        write(manifest.WHOLE_GRAPH, _without_sliced_weights(model, layout), shared)
        stamps[manifest.SHARED_DATA] = shared.finish()
        for rank in range(ranks):
            progress.step(f"Writing rank {rank}")
            own = _DataFile(manifest.data_name(rank), files[manifest.data_name(rank)])
            write(manifest.model_name(rank), _rank_model(model, rank, ranks)[0], own)
            stamps[manifest.data_name(rank)] = own.finish()
        listing = Manifest(ranks, layout, heads, replaceable, notes, stamps)
        opened[-1].write(listing.to_json().encode())
    for path in set(earlier) - set(paths):
        path.unlink(missing_ok=True)
    return Shards(folder, listing)


def _require_shardable(model: ir.Model, report: Report) -> None:
    if not heads_of(model):
        misses = sorted(
            (
                each
                for each in report.declined
                if not each.lookalike and each.rule not in ("scale", "normalize")
            ),
            key=lambda each: each.rule != "lm-head",
        )
        reasons = [f"{each.op_type} '{each.node}' was not fused: {each.reason}" for each in misses]
        why = next(
            iter([*reasons, *report.notes]),
            "it needs a MatMul or Gemm whose logits feed only a cross-entropy loss",
        )
        raise OpfuseError(f"the model has no head with a loss to shard in its main graph; {why}")
    for node in graphs.all_nodes(model.graph):
        mode = graphs.optional_operand(node, 2)
        if graphs.is_op(node, *RANDOM_OPS) and (
            node.op_type != "Dropout" or (mode and views.scalar(mode) != 0)
        ):
            raise OpfuseError(
                f"{graphs.describe(node)} is random, so ranks would disagree; export in evaluation mode"
            )


def shard(source: io.ModelSource, folder: str | os.PathLike[str], ranks: int) -> Shards:
    """Write one model per rank, each with its slice of the head. The source may be fused, unfused or a shard folder."""
    if not isinstance(ranks, int | np.integer) or ranks < 1:
        raise OpfuseError(f"--ranks must be 1 or more, not {ranks!r}")
    plugins.load_installed()
    progress.step("Reading the model")
    model = load_whole(source)
    _require_shardable(model, optimizer.rewrite(model))
    return write_shards(model, folder, int(ranks))
