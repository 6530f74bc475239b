"""A user may tune the generated kernels by hand. A later export to the folder loses none of that."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from opfuse.ascend.kernels import FOLDER
from opfuse.core.io import folders

# The manifest's key for the digest of each file as it was generated.
DIGESTS = "kernel_digests"


@dataclass(frozen=True)
class Merged:
    files: dict[str, str | bytes]
    # Copies that are the user's from now on, so the manifest must not list them.
    saved: dict[str, bytes]
    notes: list[str]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digests(generated: Mapping[str, str]) -> dict[str, str]:
    return {name: _digest(text.encode()) for name, text in generated.items()}


def _earlier_digests(folder: Path) -> dict[str, str]:
    with contextlib.suppress(FileNotFoundError, LookupError, AttributeError):
        listed = json.loads((folder / folders.MANIFEST).read_bytes())[DIGESTS].items()
        return {name: each for name, each in listed if name.startswith(f"{FOLDER}/") and ".." not in name}
    return {}


def merge(folder: Path, generated: Mapping[str, str]) -> Merged:
    """An edit stays if the file that it started from is still the right one. Otherwise it is put aside."""
    earlier, current = _earlier_digests(folder), digests(generated)
    present = {name: (folder / name).read_bytes() for name in earlier if os.path.isfile(folder / name)}
    edited = {name: content for name, content in present.items() if _digest(content) != earlier[name]}
    kept = {name: content for name, content in edited.items() if current.get(name) == earlier[name]}
    places = (f"{FOLDER}/edited/{number}" for number in itertools.count(1))
    aside = next(place for place in places if not os.path.lexists(folder / place))
    moved = {name: aside + name.removeprefix(FOLDER) for name in edited if name not in kept}
    notes = [f"Your edits to {name} are kept." for name in kept]
    for name, copy in moved.items():
        fate = "has been generated anew" if name in generated else "is no longer needed"
        notes.append(f"{name} {fate}. Your edited version is now {copy}.")
    return Merged({**generated, **kept}, {copy: edited[name] for name, copy in moved.items()}, notes)
