"""Writes a folder of files that belong together, with a manifest that lists them.

    with folders.writing(path, listed_earlier, sources=io.files_of(model)) as folder:
        folder.write("compile.sh", script, executable=True)
        folder.write("whole_model/fused.onnx", io.serialize(model))
        folder.write(folders.MANIFEST, json.dumps({"files": folder.names}))

Everything goes to a scratch folder first. Then the old manifest leaves, the files are exchanged, and the
new manifest arrives, so no manifest ever stands in a mixed folder. `recover` undoes a killed exchange.
"""

import contextlib
import json
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from opfuse.core.io import atomic
from opfuse.core.io.saving import Serialized
from opfuse.errors import OpfuseError

MANIFEST = "manifest.json"
# In the scratch folder while files are exchanged: each rename, relative to the folder.
_PLAN = "plan.json"

Move = tuple[Path, Path]


def _is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path.parent), path.name).is_relative_to(os.path.realpath(folder))


def _undo(moves: list[Move]) -> None:
    """Safe to repeat, wherever the moves or an earlier undoing broke off."""
    for source, target in reversed(moves):
        if os.path.lexists(target) and not os.path.lexists(source):
            target.rename(source)


def _clear_up(folder: Path, scratch: Path) -> None:
    """Remove a scratch folder, after undoing its exchange if that is unfinished."""
    plan = scratch / _PLAN
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, IndexError):  # nothing had moved
        moves = [(folder / source, folder / target) for source, target in json.loads(plan.read_bytes())]
        if os.path.lexists(moves[-1][0]):
            _undo([move for move in moves if all(_is_inside(path, folder) for path in move)])
    plan.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _taken_over(folder: Path) -> Iterator[None]:
    """Keeps other writers out, so any scratch folder that is here belongs to a dead one."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        for scratch in list(folder.glob(atomic.SCRATCH_PATTERN)):
            if scratch.is_dir() and not scratch.is_symlink():
                _clear_up(folder, scratch)
        yield


def was_cut_off(folder: Path) -> bool:
    return not os.path.exists(folder / MANIFEST) and any(folder.glob(f"{atomic.SCRATCH_PATTERN}/{_PLAN}"))


def recover(folder: Path) -> None:
    """Put the earlier output back, if a writer was killed while it exchanged the files."""
    if was_cut_off(folder):
        with atomic.explaining(folder), _taken_over(folder):
            pass


def _named_by(path: Path, names: Iterable[str]) -> set[str]:
    """Those of the names that the file mentions, if it opens as an ONNX model does."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(1) == b"\x08":
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                return {name for name in names if mapped.find(os.fsencode(name)) >= 0}
    return set()


class Folder(atomic.Outputs):
    """What `writing` yields. `open` and `open_data` stream a file, and take whole paths."""

    def __init__(self, path: Path, earlier: Iterable[str], sources: Iterable[Path], in_place: bool) -> None:
        self.path = path
        self._earlier = {path / name for name in (*earlier, MANIFEST)}
        super().__init__(sources, self._earlier if in_place else ())
        self._area = atomic.scratch_beside(path / MANIFEST)
        self._kept: set[Path] = set()

    @property
    def names(self) -> list[str]:
        """The files written so far, in order, with the data files of models. The manifest must list them."""
        return [path.relative_to(self.path).as_posix() for path in self._staged]

    def write(self, name: str, content: str | bytes | Serialized, executable: bool = False) -> None:
        """`name` is relative to the folder, with `/` between its parts."""
        if isinstance(content, Serialized):
            content.write(self, self.path / name)
            return
        with self.open(self.path / name, executable) as file:
            file.write(content.encode() if isinstance(content, str) else content)

    def keep(self, name: str) -> None:
        """Do not remove this file of the earlier run, although this run has no such file."""
        self._kept.add(self.path / name)

    def check(self, path: Path) -> None:
        if self._is_protected(path):
            raise OpfuseError(
                f"cannot write {path}: it is the input model or another input; choose another folder"
            )
        if os.path.lexists(path) and path not in self._earlier:
            raise OpfuseError(f"cannot write {path}: it is not from an earlier run; choose another folder")
        super().check(path)

    def _scratch_for(self, path: Path) -> Path:
        self._area.mkdir(exist_ok=True)
        return self._area / f"new{len(self._scratch)}"

    def _stale(self) -> list[Path]:
        """The earlier run's files that have no successor, and that no model left behind still names."""
        stale = {
            path
            for path in self._earlier - self._staged.keys() - self._kept
            if os.path.isfile(path) and _is_inside(path, self.path) and not self._is_protected(path)
        }
        for parent in {path.parent for path in stale if path.suffix == ".data"}:
            data = [path.name for path in stale if path.parent == parent and path.suffix == ".data"]
            for other in set(parent.iterdir()) - stale - self._staged.keys():
                if other.is_file():
                    stale -= {parent / name for name in _named_by(other, data)}
        return sorted(stale)

    def _commit(self) -> None:
        manifest, stale = self.path / MANIFEST, self._stale()
        arriving = [(scratch, path) for path, scratch in self._staged.items() if scratch is not None]
        if manifest not in self._staged:
            raise ValueError(f"a folder needs its {MANIFEST}")
        arriving.sort(key=lambda move: move[1] == manifest)
        leaving = [path for _, path in reversed(arriving) if os.path.lexists(path)] + stale
        moves = [(path, self._area / f"old{index}") for index, path in enumerate(leaving)] + arriving
        plan = [[path.relative_to(self.path).as_posix() for path in move] for move in moves]
        (self._area / _PLAN).write_text(json.dumps(plan), "ascii")
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
        emptied = {self.path / each for path in stale for each in path.relative_to(self.path).parents[:-1]}
        for path in sorted(emptied, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()

    def _discard(self) -> None:
        _clear_up(self.path, self._area)


@contextlib.contextmanager
def writing(
    path: Path,
    listed_earlier: Callable[[Path], Iterable[str]],
    sources: Iterable[Path] = (),
    in_place: bool = False,
) -> Iterator[Folder]:
    """A folder whose files all land if the block succeeds, or else none. The block must write `MANIFEST`.

    If the folder has a manifest, `listed_earlier` gets the folder's path. It returns the names that the
    manifest lists, or raises OpfuseError if the manifest is somebody else's. Only those files are
    replaced, or removed if this run has no such file. `sources`, and all that the command has read, are
    neither, unless the folder is its own source and so is written `in_place`.
    """
    is_new = not os.path.lexists(path)
    try:
        with atomic.explaining(path):
            path.mkdir(parents=True, exist_ok=True)
            with _taken_over(path):
                earlier = listed_earlier(path) if os.path.lexists(path / MANIFEST) else ()
                folder = Folder(path, earlier, sources, in_place)
                with folder.landing(path):
                    yield folder
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise
