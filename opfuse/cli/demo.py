"""`opfuse demo`: the main job from end to end, on a model that is built on the spot."""

import contextlib
import json
import os
from pathlib import Path

import onnx

import opfuse
from opfuse import plugins
from opfuse.cli.ascend import show_export
from opfuse.cli.output import say, show_counts
from opfuse.core import io
from opfuse.core.io import arrays, atomic, folders
from opfuse.errors import OpfuseError
from opfuse.models import tiny_lm
from opfuse.runtime.runner import Runner, interleaved_seconds

_SOC = "Ascend910B3"
_PRODUCER = "opfuse demo"
_FILES = ["original.onnx", "fused.onnx", "inputs.npz"]
_MANIFEST = json.dumps({"format_version": 1, "producer": _PRODUCER, "files": _FILES}, indent=2) + "\n"


def _listed_earlier(folder: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if json.loads((folder / folders.MANIFEST).read_bytes())["producer"] == _PRODUCER:
            return _FILES
    raise OpfuseError(
        f"cannot write {folder / folders.MANIFEST}: it is not from a demo; choose another folder"
    )


def _adopt_older_demo(folder: Path, model: onnx.ModelProto) -> None:
    """Earlier versions wrote no manifest. Their folder is known by its model."""
    if not os.path.lexists(folder / folders.MANIFEST):
        with contextlib.suppress(OpfuseError):
            if (
                io.serialize(io.load(folder / _FILES[0])).to_proto()
                == io.serialize(io.load(model)).to_proto()
            ):
                atomic.write_text(folder / folders.MANIFEST, _MANIFEST)


def run_demo(folder: Path) -> None:
    original, fused, feed = (folder / name for name in _FILES)
    model, inputs = tiny_lm.build(), tiny_lm.sample_inputs()
    _adopt_older_demo(folder, model)
    with folders.writing(folder, _listed_earlier, plugins.loaded_files()) as files:
        files.write(original.name, io.serialize(io.load(model)))
        with files.open(feed) as file:
            arrays.write_into(file, inputs)
        say(f"1. Built a small language model with its loss: {original}", "bold")

        result = opfuse.optimize(model, inputs=inputs)
        files.write(fused.name, result.model.SerializeToString())
        files.write(folders.MANIFEST, _MANIFEST)
    say(f"2. Fused it and compared the outputs: {fused}", "bold")
    show_counts(result.report.before, result.report.after)
    say(result.report)

    before, after = Runner(original), Runner(fused)
    seconds = interleaved_seconds({"before": lambda: before(inputs), "after": lambda: after(inputs)})
    say("\n3. Timed both in ONNX Runtime", "bold")
    say(
        f"original {seconds['before'] * 1e3:.1f} ms, fused {seconds['after'] * 1e3:.1f} ms on the "
        f"{after.session.backend} back end: {seconds['before'] / seconds['after']:.1f}x the speed"
    )

    say(f"\n4. Exported the fused operators for {_SOC} (nothing ran on an NPU)", "bold")
    batch, seq = inputs["labels"].shape
    show_export(opfuse.export_atc(fused, folder / "atc", _SOC, {"batch": batch, "seq": seq}))
