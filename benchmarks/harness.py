"""Times a model against what `opfuse.optimize` makes of it, interleaved in one process."""

import ctypes
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

import opfuse
from opfuse.runtime import bfloat16, library
from opfuse.runtime.memory import peak_bytes
from opfuse.runtime.runner import quiet_options
from opfuse.verification.comparison import Tolerance, compare

# A small parent, because a child's peak counts from its parent's size.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""
Command = Sequence[str | Path]


def keep_the_heap_warm() -> None:
    """With glibc's defaults, page faults would make PyTorch's large outputs several times slower."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def session_jobs(
    original: Path, fused: Path, inputs: Mapping[str, Any], threads: int
) -> dict[str, Callable[[], Any]]:
    """A run of each model. Their outputs must agree, or else the model must be shown to magnify rounding."""
    stock = ort.InferenceSession(original, quiet_options(threads), providers=["CPUExecutionProvider"])
    ours = opfuse.InferenceSession(fused, quiet_options(threads))
    # ONNX Runtime's own `run` takes no bfloat16 array.
    has_bfloat16 = any(array.dtype.kind == "V" for array in inputs.values())
    run_stock = partial(bfloat16.run, stock) if has_bfloat16 else stock.run
    for want, got in zip(run_stock(None, inputs), ours.run(None, inputs), strict=True):
        if fault := compare(want, got, Tolerance(rtol=2e-2 if want.itemsize == 2 else 1e-3)).fault:
            if opfuse.verify(original, fused, inputs).status != "passed":
                raise AssertionError(f"an output of {fused} {fault}")
            break
    return {"ONNX Runtime": partial(run_stock, None, inputs), "opfuse": partial(ours.run, None, inputs)}


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def memory(original: Path, fused: Path, inputs: Mapping[str, Any], threads: int) -> str:
    if any(array.dtype.kind == "V" for array in inputs.values()):
        return ""  # a stock session cannot be fed
    before, after = peak_bytes(original, inputs, threads, stock=True), peak_bytes(fused, inputs, threads)
    return f"{before >> 20} → {after >> 20} ({after / before:.0%})"


def measure_processes(commands: Mapping[str, Command], rounds: int) -> dict[str, tuple[float, float]]:
    """The median seconds and peak MiB of each Python command line. They take turns."""
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            start = time.perf_counter()
            peak = subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *command])
            runs[name].append((time.perf_counter() - start, int(peak)))
    return {
        name: (statistics.median(each[0] for each in samples), statistics.median(each[1] for each in samples))
        for name, samples in runs.items()
    }


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(columns: Sequence[str], threads: object) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    dots = " with bfloat16 dot products" if library.uses_bfloat16_dots() else ""
    print(
        f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores, {library.instruction_set()}{dots}, "
        f"ONNX Runtime {ort.__version__}, {threads} threads\n"
    )
    print_row(columns)
    print_row(["---"] * len(columns))
