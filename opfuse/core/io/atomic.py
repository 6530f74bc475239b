"""Writes that either happen whole or leave the old files as they were."""

import contextlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from opfuse.errors import OpfuseError


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received:
            signal.raise_signal(caught)


def scratch_beside(path: Path) -> Path:
    return path.with_name(f".opfuse-{secrets.token_hex(6)}.tmp")


def _commit(written: dict[Path, Path]) -> None:
    """Move each scratch file to its place. If one cannot go, put back the ones before it."""
    backups: list[Path] = []
    with contextlib.ExitStack() as undo:
        for index, (path, scratch) in enumerate(written.items(), 1):
            if index < len(written) and os.path.lexists(path):
                backups.append(path.rename(scratch_beside(path)))
                undo.callback(backups[-1].replace, path)
            scratch.replace(path)
            undo.callback(path.unlink)
        undo.pop_all()
    for backup in backups:
        backup.unlink()


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[BinaryIO]]:
    """One open file per path. They replace the paths, in order, only if the block succeeds."""
    written: dict[Path, Path] = {}
    try:
        with contextlib.ExitStack() as stack:
            files: list[BinaryIO] = []
            for path in paths:
                if path.exists() and not path.is_file():
                    raise OpfuseError(f"cannot write {path}: it exists and is not a regular file")
                path.parent.mkdir(parents=True, exist_ok=True)
                written[path] = scratch_beside(path)
                files.append(stack.enter_context(written[path].open("xb")))
                if path.is_file():
                    shutil.copymode(path, written[path])
            yield files
        with _interrupts_deferred():
            _commit(written)
    except OSError as error:
        raise OpfuseError(f"cannot write {paths[-1]}: {error.strerror or error}") from error
    finally:
        for scratch in written.values():
            with contextlib.suppress(OSError):
                scratch.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as [file]:
        file.write(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())
