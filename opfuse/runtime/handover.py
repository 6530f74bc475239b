"""Hands ONNX Runtime an edited graph alone, with each weight named as external data where it already lies."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from opfuse.core import wire
from opfuse.core.io import protos
from opfuse.core.io.schema import ModelProto
from opfuse.errors import OpfuseError

FOLDER_SETTING = "session.model_external_initializers_file_folder_path"
# Older versions ignore the setting, but follow absolute locations in a model that has a path.
HAS_FOLDER_SETTING = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 21)
_STDERR = 2
_stderr_lock = threading.Lock()


class Loadable(NamedTuple):
    model: Any
    # Where its external data lies, if ONNX Runtime has to be told.
    folder: str = ""


def config_entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def chosen_folder(options: Any) -> str:
    return config_entry(options, FOLDER_SETTING)


@contextlib.contextmanager
def directed(loadable: Loadable, options: Any) -> Iterator[object]:
    """The model to load. Within the block, the options lead ONNX Runtime to its data."""
    chosen = chosen_folder(options)
    if loadable.folder and not HAS_FOLDER_SETTING:
        with tempfile.TemporaryDirectory(prefix="opfuse-") as folder:
            graph = Path(folder, "graph.onnx")
            graph.write_bytes(loadable.model)
            yield graph
        return
    set_folder(options, loadable.folder or chosen)
    try:
        yield loadable.model
    finally:
        set_folder(options, chosen)


def set_folder(options: Any, folder: str) -> None:
    """An entry can only be overwritten, and ONNX Runtime then prints a warning that no option turns off."""
    if chosen_folder(options) == folder:
        return
    with _stderr_lock, open(os.devnull, "wb") as nowhere:
        stderr = os.dup(_STDERR)
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            options.add_session_config_entry(FOLDER_SETTING, folder)
        finally:
            os.dup2(stderr, _STDERR)
            os.close(stderr)


def data_folder(source: object, options: Any) -> Path:
    """Where a stock session would look for the source's data files."""
    if chosen := chosen_folder(options):
        return Path(chosen)
    return Path(source).parent if isinstance(source, str | os.PathLike) else Path()


def file_at(location: str, source: Any, options: Any) -> Path:
    if location == wire.OWN_FILE:
        return Path(source)
    if protos.leads_outside(location):
        raise OpfuseError(f"the external data '{location}' lies outside the model's folder")
    return data_folder(source, options) / location


def pack(model: ModelProto, source: object, options: Any) -> Loadable:
    """Uses up `model`, which is an edit of `source`. Its large weights may be at `wire.OWN_FILE`."""
    # ONNX Runtime would save a model that refers to the source, and it takes names only in UTF-8.
    if isinstance(source, str | os.PathLike) and (
        options.optimized_model_filepath or not protos.is_utf8(os.path.realpath(source))
    ):
        _read_own_weights(model, Path(source))
    entries = [each for tensor in protos.tensors(model) for each in tensor.external_data]
    locations = [each for each in entries if each.key == "location"]
    if not locations:
        return Loadable(model.SerializeToString())
    names = {each.value for each in locations}
    files = {name: Path(os.path.realpath(file_at(name, source, options))) for name in names}
    # ONNX Runtime follows no link out of the folder, as in a Hugging Face cache, so the folder takes in every file.
    home = Path(os.path.realpath(data_folder(source, options)))
    homes = [home] if names != {wire.OWN_FILE} else []
    folder = Path(os.path.commonpath(homes + [file.parent for file in files.values()]))
    for each in locations:
        file = files[each.value]
        if not HAS_FOLDER_SETTING:
            each.value = str(file)
        elif folder / each.value != file:  # the options may know a file by its spelling
            each.value = file.relative_to(folder).as_posix()
    return Loadable(model.SerializeToString(), str(folder))


def _read_own_weights(model: ModelProto, path: Path) -> None:
    with path.open("rb") as file:
        for tensor in protos.tensors(model):
            place = protos.external_entries(tensor)
            if place.get("location") == wire.OWN_FILE:
                file.seek(int(place["offset"]))
                protos.make_inline(tensor, file.read(int(place["length"])))
