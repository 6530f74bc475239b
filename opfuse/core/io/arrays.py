"""`.npz` files of a model's inputs and outputs."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from opfuse.core.graph.facts import BFLOAT16, Array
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
    except (
        zipfile.BadZipFile,
        zlib.error,
        tokenize.TokenError,
        EOFError,
        ValueError,
        MemoryError,
        RuntimeError,
    ) as error:
        raise OpfuseError(
            f"{path}: not an .npz file of plain arrays ({error}); write it with numpy.savez(path, name=array)"
        ) from error


def flattened(values: Mapping[str, Any]) -> dict[str, Array]:
    """One array per key. A sequence's items are `name/0`, `name/1` and so on; an absent optional has no key."""
    arrays: dict[str, Array] = {}
    for name, value in values.items():
        is_sequence = isinstance(value, list)
        items = (
            {f"{name}/{index}": item for index, item in enumerate(value)} if is_sequence else {name: value}
        )
        for key, item in items.items():
            if is_sequence and key in values:
                raise OpfuseError(f"'{key}' names both an output and an item of the sequence '{name}'")
            if isinstance(item, np.ndarray):
                arrays[key] = item
            elif item is not None:
                raise OpfuseError(
                    f"the output '{name}' is no tensor or sequence of tensors, as an .npz file needs"
                )
    return arrays


def _storable(array: Array) -> Array:
    """The format has no bfloat16, so that is widened, which is exact. Objects would need a pickle."""
    if array.dtype == BFLOAT16.numpy():
        return array.astype(np.float32)
    return array.astype(str) if array.dtype == object else array


def write_into(file: BinaryIO, arrays: Mapping[str, Any]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in flattened(arrays).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _storable(array), allow_pickle=False)


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic.replacing(path) as file:
        write_into(file, arrays)
