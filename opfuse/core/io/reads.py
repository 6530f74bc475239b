"""Which files a command has read, so that it never writes over one."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

_noted: ContextVar[set[Path] | None] = ContextVar("opfuse.reads", default=None)


@contextlib.contextmanager
def tracking(paths: Iterable[Path] = ()) -> Iterator[None]:
    """Within the block, no output may replace one of the paths, or a file that was read in it."""
    token = _noted.set({path.absolute() for path in paths})
    try:
        yield
    finally:
        _noted.reset(token)


def note(path: Path) -> None:
    if (noted := _noted.get()) is not None:
        noted.add(path.absolute())


def noted() -> list[Path]:
    return list(_noted.get() or ())


def identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Of the files that exist. All names of one file, links included, give the same identity."""
    found = set()
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            status = path.stat()
            found.add((status.st_dev, status.st_ino))
    return found
