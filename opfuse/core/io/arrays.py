"""`.npz` files of a model's inputs and outputs."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opfuse.core.facts import BFLOAT16, Array
from opfuse.core.io import atomic, reads
from opfuse.errors import OpfuseError


def read_npz(path: Path) -> dict[str, Array]:
    reads.note(path)
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except OSError as error:
        raise OpfuseError(f"{path}: cannot be read: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, RuntimeError) as error:
        raise OpfuseError(
            f"{path}: not an .npz file of plain arrays ({error}); write it with numpy.savez(path, name=array)"
        ) from error


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """The format has no bfloat16, so that is widened to float32, which is exact."""
    with atomic.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise OpfuseError(f"cannot write {path}: the output '{name}' is not a tensor")
            dtype = (
                np.float32
                if array.dtype == BFLOAT16.numpy()
                else str
                if array.dtype == object
                else array.dtype
            )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(dtype, copy=False), allow_pickle=False)
