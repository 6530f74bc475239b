"""The files that commands read and write besides the model."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from opfuse.core import io
from opfuse.core.facts import Array
from opfuse.core.io import arrays
from opfuse.core.io.loading import DATA_FILES, MODEL_FILE
from opfuse.errors import BadInputsError, OpfuseError


def read_inputs(path: Path | None) -> dict[str, Array] | None:
    return None if path is None else arrays.read_npz(path)


@contextlib.contextmanager
def naming(inputs: Path | None) -> Iterator[None]:
    """Put the .npz file's name on any error that its arrays cause."""
    try:
        yield
    except BadInputsError as error:
        raise OpfuseError(f"{inputs}: {error}") from error


def refuse_to_overwrite(model: Path, path: Path) -> None:
    if path.exists():
        meta = io.load(model).meta
        if any(os.path.samestat(path.stat(), file.status) for file in (meta[MODEL_FILE], *meta[DATA_FILES])):
            raise OpfuseError(
                f"writing {path} would overwrite the model or its weights; give it another name"
            )
