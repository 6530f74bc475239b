"""Writes that either happen whole or leave the old files as they were. `folders` builds on this."""

import contextlib
import filecmp
import glob
import hashlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from opfuse.core import signals
from opfuse.core.io import reads
from opfuse.errors import OpfuseError

SCRATCH_PATTERN = ".opfuse-*.tmp"
_DIGEST_LETTERS = 12


def scratch_beside(path: Path) -> Path:
    return path.with_name(SCRATCH_PATTERN.replace("*", secrets.token_hex(6)))


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OpfuseError(f"cannot write {path}: {error.strerror or error}") from error


@dataclass
class DataFile:
    file: BinaryIO
    # Final only once the file is written, since it depends on the contents.
    path: Path


def _names_for_data(wanted: Path, scratch: Path) -> Iterator[Path]:
    yield wanted
    with scratch.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LETTERS]
    yield wanted.with_suffix(f".{digest}{wanted.suffix}")
    for number in itertools.count(1):
        yield wanted.with_suffix(f".{digest}-{number}{wanted.suffix}")


def wanted_name(name: str) -> str:
    """A data file's name without the digest that `Outputs.open_data` may have put in."""
    return re.sub(rf"\.[0-9a-f]{{{_DIGEST_LETTERS}}}(-[0-9]+)?(?=\.data\Z)", "", name)


def _can_stand_for(path: Path, scratch: Path) -> bool:
    # ONNX refuses a data file that is a link of either kind.
    is_plain = path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1
    return is_plain and os.access(path, os.R_OK) and filecmp.cmp(path, scratch, shallow=False)


def _twin_of(scratch: Path, wanted: Path) -> Path | None:
    """A data file with the same contents that an earlier run wrote for `wanted`."""
    others = wanted.parent.glob(f"{glob.escape(wanted.stem)}.*{wanted.suffix}")
    candidates = [wanted, *sorted(each for each in others if wanted_name(each.name) == wanted.name)]
    return next((each for each in candidates if _can_stand_for(each, scratch)), None)


class Outputs:
    """Files that are written under scratch names, to be moved into place together.

    None may replace one of `sources` or a file that `reads` has noted, unless it is also `replaceable`.
    """

    def __init__(self, sources: Iterable[Path] = (), replaceable: Iterable[Path] = ()) -> None:
        self._protected = reads.identities([*sources, *reads.noted()]) - reads.identities(replaceable)
        # Each finished file's scratch name, by its place. None if the same data is there already.
        self._staged: dict[Path, Path | None] = {}
        self._scratch: list[Path] = []

    def _is_protected(self, path: Path) -> bool:
        return bool(self._protected & reads.identities([path]))

    def check(self, path: Path) -> None:
        """Raises OpfuseError if the path may not be written."""
        if self._is_protected(path):
            raise OpfuseError(
                f"writing {path} would overwrite the model or another input; give it another name"
            )
        if os.path.exists(path) and not path.is_file():
            raise OpfuseError(f"cannot write {path}: it exists and is not a regular file")

    def _scratch_for(self, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        return scratch_beside(path)

    @contextlib.contextmanager
    def _opened(self, path: Path, like: Path) -> Iterator[tuple[Path, BinaryIO]]:
        self._scratch.append(scratch := self._scratch_for(path))
        with scratch.open("xb") as file:
            if like.is_file():
                shutil.copymode(like, scratch)
            yield scratch, file

    @contextlib.contextmanager
    def open(self, path: Path, executable: bool = False) -> Iterator[BinaryIO]:
        """The file that will replace `path`, and inherit its permissions."""
        self.check(path)
        with explaining(path), self._opened(path, path) as (scratch, file):
            if executable:
                mode = scratch.stat().st_mode
                scratch.chmod(mode | (mode & 0o444) >> 2)
            yield file
        self._staged[path] = scratch

    @contextlib.contextmanager
    def open_data(self, wanted: Path, graph: Path) -> Iterator[DataFile]:
        """A file of weights, to be written before the `graph` that names it.

        It never replaces a file, which the old graph or a copy of it may name. If `wanted` holds the
        same bytes, that file serves. If it holds others, a digest of the contents goes into the name.
        """
        with self._opened(wanted, graph) as (scratch, file):
            yield (data := DataFile(file, wanted))
        twin = _twin_of(scratch, wanted)
        data.path = twin or next(
            each for each in _names_for_data(wanted, scratch) if not os.path.lexists(each)
        )
        self._staged[data.path] = None if twin else scratch

    def _commit(self) -> None:
        """Only the last file may replace another, so that one rename decides."""
        with contextlib.ExitStack() as undo:
            for path, scratch in self._staged.items():
                if scratch is not None:
                    scratch.replace(path)
                    undo.callback(path.unlink)
            undo.pop_all()

    def _discard(self) -> None:
        for scratch in self._scratch:
            with contextlib.suppress(OSError):
                scratch.unlink()

    @contextlib.contextmanager
    def landing(self, path: Path) -> Iterator[None]:
        """What the block writes lands only if it succeeds. Errors name `path`."""
        with signals.cleaning_up(), explaining(path):
            try:
                yield
                with signals.deferred():
                    self._commit()
            finally:
                with signals.deferred():
                    self._discard()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An open file that replaces the path only if the block succeeds."""
    outputs = Outputs()
    with outputs.landing(path), outputs.open(path) as file:
        yield file


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())
