"""Reads a shard folder back as a whole model, whose weights stay in their slices on disk."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from opfuse.core import io
from opfuse.core.building import weights
from opfuse.core.io import folders, reads
from opfuse.sharding import manifest
from opfuse.sharding.manifest import Manifest

# Key of model.meta: the shard folder that a model was read from.
FOLDER = "opfuse.folder"


def load_ranks(folder: Path, listing: Manifest) -> list[ir.Model]:
    for name in manifest.NAME, *listing.files:
        reads.note(folder / name)
    listing.check_files(folder, range(listing.ranks))
    return [io.load(folder / manifest.model_name(rank)) for rank in range(listing.ranks)]


def load_whole(source: io.ModelSource) -> ir.Model:
    """A model, or the one that a shard folder was made from."""
    if (folder := manifest.as_folder(source)) is None:
        return io.load(source)
    folders.recover(folder)
    listing = Manifest.read(folder)
    parts = [each.graph.initializers for each in load_ranks(folder, listing)]
    listing.check_contents(folder)
    model = io.load(folder / manifest.WHOLE_GRAPH)
    inputs = {value.name: value for value in model.graph.inputs}
    for each in {each.whole: each for each in listing.layout.weights}.values():
        tensors = [tensor for part in parts if (tensor := part[each.piece].const_value) is not None]
        value = inputs[each.whole]
        value.const_value = weights.concatenated(tensors, each.axis)
        model.graph.register_initializer(value)
        if each.whole not in listing.replaceable:
            model.graph.inputs.remove(value)
            value.type = value.shape = None
    model.meta[FOLDER] = folder
    return model
