"""The files that commands read and write besides the model."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from opfuse import plugins
from opfuse.core import io
from opfuse.core.graph.facts import Array
from opfuse.core.io import arrays, atomic, reads
from opfuse.errors import BadInputsError, CheckFailedError, OpfuseError

# How a message starts if an output or an option is at fault.
_NOT_ABOUT_THE_MODEL = ("cannot write ", "writing ", "--", "the plugin ")


def read_inputs(path: Path | None) -> dict[str, Array] | None:
    return None if path is None else arrays.read_npz(path)


def _names_one_of(message: str, paths: list[Path]) -> bool:
    return any(message.startswith((f"{path}:", f"{path} ")) or f"{path}{os.sep}" in message for path in paths)


@contextlib.contextmanager
def reading(*models: Path, inputs: Path | None = None) -> Iterator[None]:
    """A command's work on these files. No output replaces what it reads, and a refusal names its file."""
    given = [*models, inputs] if inputs else [*models]
    try:
        with reads.tracking([*given, *plugins.loaded_files()]):
            yield
    except OpfuseError as error:
        message = str(error)
        is_clear = message.startswith(_NOT_ABOUT_THE_MODEL) or _names_one_of(message, given)
        if not is_clear and not isinstance(error, CheckFailedError):
            culprits = [inputs] if inputs and isinstance(error, BadInputsError) else models
            error.args = (f"{' and '.join(map(str, culprits))}: {message}",)
        raise


def refuse_to_overwrite(model: Path, path: Path) -> None:
    """Writing would refuse too, but only after all the work."""
    if os.path.exists(path):
        atomic.Outputs(io.files_of(io.load(model))).check(path)
