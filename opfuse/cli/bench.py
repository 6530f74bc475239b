"""`opfuse bench`."""

import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import opfuse
from opfuse.cli.files import reading
from opfuse.cli.output import say, show_table, showing_progress
from opfuse.core import io, progress
from opfuse.core.graph.facts import BFLOAT16, Array
from opfuse.core.inference import infer, interface
from opfuse.core.io import arrays
from opfuse.core.operators.operator import DOMAIN
from opfuse.profiling.inputs import runnable_inputs
from opfuse.runtime.memory import peak_bytes
from opfuse.runtime.ratios import Ratio
from opfuse.runtime.runner import Runner
from opfuse.runtime.timing import Job, Timing, compare_speed


def _inputs(original: Path, sizes: Mapping[str, int], given: Path | None) -> Mapping[str, Array]:
    model = io.load(original)
    interface.fix_dimensions(model, sizes)
    if given is not None:
        return interface.conform(model, arrays.read_npz(given))
    infer(model)
    return runnable_inputs(model, Runner(original))


def _timing(original: Path, fused: Path, feed: Mapping[str, Array], threads: int, seconds: float) -> Timing:
    def opened(model: Path) -> Job:
        return partial(Runner(model, threads=threads), feed)

    return compare_speed(partial(opened, original), partial(opened, fused), seconds)


def _runs_in_stock(path: Path) -> bool:
    """Stock ONNX Runtime cannot exchange bfloat16 with NumPy, in either direction."""
    model = io.load(path)
    has_bfloat16 = any(value.dtype == BFLOAT16 for value in (*model.graph.inputs, *model.graph.outputs))
    return not has_bfloat16 and DOMAIN not in model.opset_imports


def _peaks(
    models: Sequence[Path], feed: Mapping[str, Array], threads: int, seconds: float
) -> list[tuple[int, ...]]:
    """Each model's peaks in three processes, or two if time is up. Only one that needs opfuse pays for it."""
    stock = list(map(_runs_in_stock, models))
    deadline = time.perf_counter() + seconds
    rounds: list[list[int]] = []
    while len(rounds) < (3 if time.perf_counter() < deadline else 2):
        rounds.append([peak_bytes(m, feed, threads, each) for m, each in zip(models, stock, strict=True)])
    return list(zip(*rounds, strict=True))


def _in_binary(model: Path, copy: Path) -> Path:
    """Reading text imports onnx, which would count as the model's memory."""
    if not io.is_text(model):
        return model
    io.serialize(io.load(model)).save(copy)
    return copy


def describe_speed(speed: Ratio) -> str:
    interval = " to ".join(f"{each / 100:.2f}x" for each in speed.percents)
    if speed.is_measurable:
        return f"{speed.value:.2f}x the speed ({interval})"
    return f"no measurable difference ({interval} the speed)"


def _describe_memory(share: Ratio) -> str:
    interval = " to ".join(f"{each}%" for each in share.percents)
    if share.is_measurable:
        return f"{share.value:.0%} of the memory ({interval})"
    return f"the same within the noise ({interval} of the memory)"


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
        original, fused = (
            _in_binary(original, Path(folder, "a.onnx")),
            _in_binary(fused, Path(folder, "b.onnx")),
        )
        progress.step("Timing both models")
        timing = _timing(original, fused, feed, threads, seconds)
        progress.step("Measuring memory")
        before, after = _peaks([original, fused], feed, threads, seconds)
    say(
        "Inputs: "
        + ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.flattened(feed).items())
    )
    rows = [
        (name, f"{run * 1e3:.3f}", statistics.median_low(peaks) >> 20 or "unknown")
        for name, run, peaks in (("Original", timing.before, before), ("Fused", timing.after, after))
    ]
    show_table(("Model", "Median time, ms", "Peak memory, MiB"), rows, numeric=True)
    say(f"Time: {describe_speed(timing.speed)}")
    if all(before + after):
        say(f"Memory: {_describe_memory(Ratio.between(after, before))}")
    if not timing.is_narrow:
        say(f"Time was up after {timing.rounds} rounds. More --seconds would narrow the interval.")
