"""Times a model against what `opfuse.optimize` makes of it, interleaved in one process."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import opfuse
from opfuse.runtime import library
from opfuse.runtime.memory import peak_bytes
from opfuse.runtime.runner import interleaved_seconds


def options(threads: int) -> ort.SessionOptions:
    chosen = ort.SessionOptions()
    chosen.intra_op_num_threads = threads
    chosen.log_severity_level = 3
    # An idle session's threads would otherwise spin, and slow the other one.
    chosen.add_session_config_entry("session.force_spinning_stop", "1")
    return chosen


def race(original: Path, fused: Path, inputs: Mapping[str, Any], threads: int, seconds: float) -> list[str]:
    """Cells for stock ONNX Runtime's time, opfuse's, and their ratio. The outputs must agree."""
    stock = ort.InferenceSession(original, options(threads), providers=["CPUExecutionProvider"])
    ours = opfuse.InferenceSession(fused, options(threads))
    for want, got in zip(stock.run(None, inputs), ours.run(None, inputs), strict=True):
        tolerance = 1e-2 if want.dtype == np.float16 else 1e-3
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    jobs = {"stock": lambda: stock.run(None, inputs), "opfuse": lambda: ours.run(None, inputs)}
    times = interleaved_seconds(jobs, seconds)
    return [
        *(f"{time * 1e3:.3g}" if time < 1 else f"{time * 1e3:.0f}" for time in times.values()),
        f"{times['stock'] / times['opfuse']:.2f}x",
    ]


def memory(original: Path, fused: Path, inputs: Mapping[str, Any], threads: int) -> str:
    before, after = peak_bytes(original, inputs, threads, stock=True), peak_bytes(fused, inputs, threads)
    return f"{before >> 20} → {after >> 20} ({after / before:.0%})"


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(columns: Sequence[str], threads: int) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    print(
        f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores, {library.instruction_set()}, "
        f"ONNX Runtime {ort.__version__}, {threads} threads\n"
    )
    print_row(columns)
    print_row(["---"] * len(columns))
