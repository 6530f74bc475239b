"""Single fused sites against ONNX Runtime, PyTorch and the hardware's limit. Needs `opfuse[bench]`."""

import os

# OpenMP's idle threads would otherwise spin on while the next job is timed.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")

import argparse
import tempfile
from functools import partial
from pathlib import Path

import chart
import onnx
import torch
from cases import Case, all_cases
from harness import keep_the_heap_warm, memory, milliseconds, print_heading, print_row, session_jobs

import opfuse
from opfuse.runtime.runner import interleaved_seconds

PEERS = ("ONNX Runtime", "torch eager", "torch.compile", "Limit")


def measure(case: Case, original: Path, fused: Path, threads: int, seconds: float) -> dict[str, float]:
    jobs = {**session_jobs(original, fused, case.inputs, threads), "Limit": case.limit(threads)}
    if case.function is not None:
        torch.set_num_threads(threads)
        torch.compiler.reset()
        tensors = case.tensors()
        jobs["torch eager"] = partial(case.function, *tensors)
        jobs["torch.compile"] = partial(torch.compile(case.function, dynamic=False), *tensors)
    return interleaved_seconds(jobs, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each case")
    parser.add_argument("--only", default="", help="only cases whose name contains this")
    parser.add_argument("--chart", type=Path, help="also draw the last thread count's ratios")
    arguments = parser.parse_args()
    keep_the_heap_warm()
    print_heading(["Case", "opfuse, ms", *PEERS, "Peak memory, MiB"], " / ".join(map(str, arguments.threads)))
    ratios = {}
    for name, build in all_cases():
        if arguments.only not in name:
            continue
        with tempfile.TemporaryDirectory() as folder:
            case, original, fused = build(), Path(folder, "original.onnx"), Path(folder, "fused.onnx")
            copy = onnx.ModelProto.FromString(case.model.SerializeToString())
            onnx.save(copy, original, save_as_external_data=True, location="original.data")
            opfuse.optimize(original, verify=False).save(fused)
            runs = [
                measure(case, original, fused, threads, arguments.seconds) for threads in arguments.threads
            ]
            peaks = memory(original, fused, case.inputs, arguments.threads[-1])
        cells = [
            " / ".join(f"{run[peer] / run['opfuse']:.2f}" for run in runs if peer in run) for peer in PEERS
        ]
        print_row([name, " / ".join(milliseconds(run["opfuse"]) for run in runs), *cells, peaks])
        ratios[name] = {peer: runs[-1][peer] / runs[-1]["opfuse"] for peer in PEERS[:3] if peer in runs[-1]}
    if arguments.chart:
        chart.draw(ratios, arguments.threads[-1], arguments.chart)


if __name__ == "__main__":
    main()
