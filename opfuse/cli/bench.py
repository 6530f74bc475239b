"""`opfuse bench`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import opfuse
from opfuse.cli.files import reading
from opfuse.cli.output import say, show_table, showing_progress
from opfuse.core import io, progress
from opfuse.core.graph.facts import Array
from opfuse.core.inference import infer, interface
from opfuse.core.io import arrays
from opfuse.runtime.memory import peak_bytes
from opfuse.runtime.runner import Runner, interleaved_seconds
from opfuse.verification.inputs import Trial, generate

_USUAL = Trial(64)


def _inputs(original: Path, sizes: Mapping[str, int], given: Path | None) -> dict[str, Array]:
    model = io.load(original)
    interface.fix_dimensions(model, sizes)
    if given is not None:
        return interface.conform(model, arrays.read_npz(given))
    infer(model)
    return generate(interface.required_inputs(model), _USUAL)


def run_bench(
    original: Path,
    fused: Path | None,
    sizes: Mapping[str, int],
    given: Path | None,
    threads: int,
    seconds: float,
) -> None:
    models = [original] if fused is None else [original, fused]
    with (
        showing_progress(),
        reading(*models, inputs=given),
        tempfile.TemporaryDirectory(prefix="opfuse-") as folder,
    ):
        feed = _inputs(original, sizes, given)
        if fused is None:
            opfuse.optimize(original, verify=False).save(fused := Path(folder, "fused.onnx"))
        progress.step("Timing both models")
        before, after = Runner(original, threads=threads), Runner(fused, threads=threads)
        times = interleaved_seconds({"Original": lambda: before(feed), "Fused": lambda: after(feed)}, seconds)
        progress.step("Measuring memory")
        is_plain = not io.is_text(original)
        peaks = peak_bytes(original, feed, threads, stock=is_plain), peak_bytes(fused, feed, threads)
    say(
        "Inputs: "
        + ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.flattened(feed).items())
    )
    rows = [
        (name, f"{time * 1e3:.3f}", peak >> 20 if peak else "unknown")
        for (name, time), peak in zip(times.items(), peaks, strict=True)
    ]
    show_table(("Model", "Median time, ms", "Peak memory, MiB"), rows, numeric=True)
    memory = f", in {peaks[1] / peaks[0]:.0%} of the memory" if all(peaks) else ""
    say(f"{times['Original'] / times['Fused']:.2f}x the speed{memory}")
