"""Writes a fused model as a shard folder. Weights stream."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from opfuse.core import io, progress
from opfuse.core.graph import graphs
from opfuse.core.inference import infer
from opfuse.core.inference.declarations import declare
from opfuse.core.io import atomic, folders
from opfuse.core.io.blobs import Blob
from opfuse.core.io.saving import PAGE_BYTES
from opfuse.core.rules import bodies
from opfuse.errors import OpfuseError, counted
from opfuse.runtime import marking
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
    def __init__(self, data: atomic.DataFile) -> None:
        self._data, self._digest = data, hashlib.sha256()
        self._offsets: dict[Blob, int] = {}
        data.file.write(bytes(manifest.STAMP_BYTES))

    @property
    def name(self) -> str:
        return self._data.path.name

    def holds(self, blob: Blob) -> bool:
        return blob in self._offsets

    def add(self, blob: Blob) -> None:
        if not self.holds(blob):
            padding = bytes(-self._data.file.tell() % PAGE_BYTES)
            self._offsets[blob] = self._data.file.tell() + len(padding)
            for chunk in itertools.chain([padding], blob.chunks()):
                self._data.file.write(chunk)
                self._digest.update(chunk)

    def place(self, blob: Blob) -> tuple[str, int]:
        return self.name, self._offsets[blob]

    def finish(self) -> Stamp:
        stamp = Stamp(self._data.file.tell(), self._digest.hexdigest())
        self._data.file.seek(0)
        self._data.file.write(stamp.sha256.encode())
        return stamp


class _Writer:
    """Writes each graph after its data file. The first one's data serves the later ones too."""

    def __init__(self, folder: folders.Folder) -> None:
        self._folder = folder
        self._shared: _DataFile | None = None
        self.stamps: dict[str, Stamp] = {}

    def write(self, name: str, data_name: str, content: io.Serialized) -> None:
        path = self._folder.path / name
        self._folder.check(path)
        with self._folder.open_data(path.with_name(data_name), path) as data:
            own = _DataFile(data)
            shared = self._shared = self._shared or own
            for blob in content.external_blobs():
                if not shared.holds(blob):
                    own.add(blob)
            stamp = own.finish()
        graph = content.to_bytes(lambda blob: (shared if shared.holds(blob) else own).place(blob))
        self._folder.write(name, graph)
        self.stamps[name] = Stamp(len(graph), hashlib.sha256(graph).hexdigest())
        self.stamps[own.name] = stamp


def _rank_model(whole: ir.Model, rank: int, ranks: int) -> tuple[ir.Model, Layout, list[str]]:
    model = whole.clone()
    infer(model)
    splitter = Splitter(model, rank, ranks)
    layout = splitter.split()
    infer(model)
    bodies.attach_functions(model)
    marking.mark_if_ready(model)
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


def _listed_earlier(folder: Path) -> Mapping[str, Stamp]:
    try:
        return Manifest.read(folder).files
    except OpfuseError as error:
        raise OpfuseError(
            f"cannot write {folder / manifest.NAME}: it is not from an earlier `opfuse shard`; "
            "choose another folder"
        ) from error


def _keep_replaced_files(folder: folders.Folder) -> None:
    """A file that no longer matches the earlier manifest is the user's."""
    if (folder.path / manifest.NAME).exists():
        written = set(folder.names)
        for name, stamp in _listed_earlier(folder.path).items():
            if name not in written and (path := folder.path / name).is_file() and Stamp.of(path) != stamp:
                folder.keep(name)


def write_shards(model: ir.Model, destination: str | os.PathLike[str], ranks: int) -> Shards:
    """The model must be fused, and have its facts. Either every file lands, or none."""
    path = Path(destination)
    first, layout, notes = _rank_model(model, 0, ranks)
    first_serialized = io.serialize(first)
    stages.of(first, layout)  # fails here, and not when it is run
    heads = [
        {"node": graphs.label(head.node), "vocabulary": vocabulary_ranges(head, ranks)}
        for head in heads_of(model)
    ]
    sliced = {each.whole for each in layout.weights}
    replaceable = [value.name or "" for value in model.graph.inputs if value.name in sliced]
    sources = io.files_of(model)
    in_place = FOLDER in model.meta and path.is_dir() and path.samefile(model.meta[FOLDER])
    with folders.writing(path, _listed_earlier, sources, in_place) as folder:
        writer = _Writer(folder)
        whole = io.serialize(_without_sliced_weights(model, layout))
        writer.write(manifest.WHOLE_GRAPH, manifest.SHARED_DATA, whole)
        for rank in range(ranks):
            progress.step(f"Writing rank {rank}")
            content = io.serialize(_rank_model(model, rank, ranks)[0]) if rank else first_serialized
            writer.write(manifest.model_name(rank), manifest.data_name(rank), content)
        listing = Manifest(ranks, layout, heads, replaceable, notes, writer.stamps)
        folder.write(manifest.NAME, listing.to_json())
        _keep_replaced_files(folder)
    return Shards(path, listing)
