"""A shard folder's manifest.json, and the check that its files belong together."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opfuse.core.io import atomic, folders
from opfuse.errors import OpfuseError
from opfuse.sharding.layout import Exchange, Layout, Slice

NAME = folders.MANIFEST
FORMAT_VERSION = 1
PRODUCER = "opfuse shard"
# The whole model without its sliced weights, for `grad` and for sharding anew.
WHOLE_GRAPH = "unsharded.graph"
SHARED_DATA = "shared.data"
# A data file opens with the digest of the rest, so that it is recognised without being read.
STAMP_BYTES = 64


def as_folder(source: object) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) and os.path.isdir(source) else None


def model_name(rank: int) -> str:
    return f"rank{rank}.onnx"


def data_name(rank: int) -> str:
    return f"rank{rank}.data"


@dataclass(frozen=True)
class Stamp:
    size: int
    sha256: str

    @staticmethod
    def of(path: Path) -> Stamp:
        with path.open("rb") as file:
            if path.suffix == ".data":
                return Stamp(path.stat().st_size, file.read(STAMP_BYTES).decode("latin-1"))
            return Stamp(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def _typed(record: type, entry: Any, /, **types: type) -> Any:
    if not all(type(entry[name]) is each for name, each in types.items()):
        raise TypeError(f"{entry} has a field of the wrong type")
    return record(**{name: entry[name] for name in types})


@dataclass(frozen=True)
class Manifest:
    ranks: int
    layout: Layout
    # For each head, its node's name and each rank's vocabulary range.
    heads: list[dict[str, Any]]
    # The sliced weights that the whole model also lists as inputs.
    replaceable: list[str]
    notes: list[str]
    files: Mapping[str, Stamp]

    def to_json(self) -> str:
        fields = asdict(self)
        head = {"format_version": FORMAT_VERSION, "producer": PRODUCER, "ranks": fields.pop("ranks")}
        return json.dumps({**head, **fields.pop("layout"), **fields}, indent=2) + "\n"

    @property
    def identity(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    @staticmethod
    def read(folder: Path) -> Manifest:
        path = folder / NAME
        if folders.was_cut_off(folder):
            raise OpfuseError(
                f"{folder} was being written when its writer was killed; run that command again"
            )
        try:
            fields = json.loads(path.read_bytes())
            if fields["producer"] != PRODUCER:
                raise OpfuseError(f"{folder} is no shard folder: its {NAME} is not from `opfuse shard`")
            if fields["format_version"] > FORMAT_VERSION:
                raise OpfuseError(f"{path} has format version {fields['format_version']}; upgrade opfuse")
            exchanges = tuple(
                _typed(Exchange, each, kind=str, send=str, receive=str) for each in fields["exchanges"]
            )
            slices = (
                tuple(_typed(Slice, each, whole=str, piece=str, axis=int) for each in fields[key])
                for key in ("inputs", "outputs", "weights")
            )
            files = {
                name: _typed(Stamp, each, size=int, sha256=str) for name, each in fields["files"].items()
            }
            rest = fields["heads"], list(fields["replaceable"]), list(fields["notes"]), files
            manifest = Manifest(fields["ranks"], Layout(exchanges, *slices), *rest)
            manifest._require_whole()
        except OSError as error:
            raise OpfuseError(
                f"{folder} is no shard folder: {path} cannot be read: {error.strerror}"
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise OpfuseError(
                f"{path} is damaged ({type(error).__name__}: {error}); shard the model again, into a new folder"
            ) from error
        return manifest

    def _require_whole(self) -> None:
        count = sum(name.endswith(".onnx") for name in self.files)
        if type(self.ranks) is not int or not 0 < self.ranks == count:
            raise ValueError(f"it has {self.ranks!r} ranks and {count} models")
        required = {WHOLE_GRAPH, *map(model_name, range(count))}
        allowed = {*required, SHARED_DATA, *map(data_name, range(count))}
        if not required <= set(map(atomic.wanted_name, self.files)) <= allowed:
            raise ValueError("it lists other files than a shard folder has")
        if not {each.kind for each in self.layout.exchanges} <= {"all_gather", "all_sum"}:
            raise ValueError("it has an exchange of an unknown kind")

    def check_files(self, folder: Path, ranks: Iterable[int]) -> None:
        """Refuse a file of these ranks that is missing, cut short, or from another run of `shard`."""
        needed = {
            WHOLE_GRAPH,
            SHARED_DATA,
            *(name(rank) for rank in ranks for name in (model_name, data_name)),
        }
        for name in [each for each in self.files if atomic.wanted_name(each) in needed]:
            path = folder / name
            try:
                found = Stamp.of(path)
            except OSError as error:
                raise OpfuseError(
                    f"the shard file {path} is missing or unreadable: {error.strerror}"
                ) from error
            if found != self.files[name]:
                raise OpfuseError(
                    f"{path} does not match {NAME}: it is from a different model or rank, or damaged; "
                    "copy the whole folder again"
                )

    def check_contents(self, folder: Path) -> None:
        """Refuse a data file in which any byte has changed. Unlike `check_files`, this reads them whole."""
        for name in [each for each in self.files if each.endswith(".data")]:
            with (folder / name).open("rb") as file:
                file.seek(STAMP_BYTES)
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if digest != self.files[name].sha256:
                raise OpfuseError(
                    f"{folder / name} is damaged: it does not match its digest in {NAME}; copy it again"
                )
