"""Writes a fused model as a shard folder. Weights stream."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from opfuse.core import bodies, graphs, io, progress
from opfuse.core.inference import infer
from opfuse.core.inference.declarations import declare
from opfuse.core.io import atomic
from opfuse.core.io.blobs import Blob
from opfuse.core.io.loading import DATA_FILES, MODEL_FILE
from opfuse.errors import OpfuseError, counted
from opfuse.runtime import policy
from opfuse.sharding import manifest, stages
from opfuse.sharding.layout import Layout
from opfuse.sharding.manifest import Manifest, Stamp
from opfuse.sharding.reading import FOLDER
from opfuse.sharding.splitting import Splitter, heads_of, vocabulary_ranges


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


def _stale_files(folder: Path, model: ir.Model, names: Sequence[str]) -> list[Path]:
    """What an earlier run wrote here, and this one will not. Nothing else is ever written over."""
    try:
        earlier = Manifest.read(folder).files if (folder / manifest.NAME).exists() else {}
        taken = [name for name in names if name not in earlier and (folder / name).exists()]
    except OpfuseError:
        earlier, taken = {}, [manifest.NAME]
    if taken:
        raise OpfuseError(
            f"cannot write {folder / taken[0]}: it is not from an earlier `opfuse shard`; choose another folder"
        )
    sources = [] if FOLDER in model.meta else [model.meta.get(MODEL_FILE), *model.meta.get(DATA_FILES, ())]
    present = [folder / name for name in earlier if (folder / name).is_file()]
    if any(file and os.path.samestat(path.stat(), file.status) for path in present for file in sources):
        raise OpfuseError(f"cannot write {folder}: it holds the input model; choose another folder")
    return [path for path in present if path.name not in names and Stamp.of(path) == earlier[path.name]]


def write_shards(model: ir.Model, destination: str | os.PathLike[str], ranks: int) -> Shards:
    """The model must be fused, and have its facts. Either every file lands, or none."""
    folder = Path(destination)
    first, layout, notes = _rank_model(model, 0, ranks)
    first_serialized = io.serialize(first)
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
    stale = _stale_files(folder, model, names)
    stamps: dict[str, Stamp] = {}
    with atomic.replacing(*paths) as opened:
        files = dict(zip(names, opened, strict=False))
        shared = _DataFile(manifest.SHARED_DATA, files[manifest.SHARED_DATA])

        def write(name: str, content: io.Serialized, own: _DataFile) -> None:
            data = content.to_bytes(lambda blob: (shared if shared.holds(blob) else own).place(blob))
            files[name].write(data)
            stamps[name] = Stamp(len(data), hashlib.sha256(data).hexdigest())

        write(manifest.WHOLE_GRAPH, io.serialize(_without_sliced_weights(model, layout)), shared)
        stamps[manifest.SHARED_DATA] = shared.finish()
        for rank in range(ranks):
            progress.step(f"Writing rank {rank}")
            own = _DataFile(manifest.data_name(rank), files[manifest.data_name(rank)])
            content = io.serialize(_rank_model(model, rank, ranks)[0]) if rank else first_serialized
            write(manifest.model_name(rank), content, own)
            stamps[manifest.data_name(rank)] = own.finish()
        listing = Manifest(ranks, layout, heads, replaceable, notes, stamps)
        opened[-1].write(listing.to_json().encode())
    for path in stale:
        path.unlink(missing_ok=True)
    return Shards(folder, listing)
