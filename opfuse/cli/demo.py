"""`opfuse demo`: the main job from end to end, on a model that is built on the spot."""

from pathlib import Path

import opfuse
from opfuse.cli.ascend import show_export
from opfuse.cli.output import say, show_counts
from opfuse.core import io
from opfuse.core.io import arrays
from opfuse.models import tiny_lm
from opfuse.runtime.runner import Runner, interleaved_seconds

_SOC = "Ascend910B3"


def run_demo(folder: Path) -> None:
    original, fused = folder / "original.onnx", folder / "fused.onnx"
    inputs = tiny_lm.sample_inputs()
    io.serialize(io.load(tiny_lm.build())).save(original)
    arrays.write_npz(folder / "inputs.npz", inputs)
    say(f"1. Built a small language model with its loss: {original}", "bold")

    result = opfuse.optimize(original, inputs=inputs)
    result.save(fused)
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
