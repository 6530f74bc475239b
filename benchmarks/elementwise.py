"""Elementwise chains against ONNX Runtime, torch.compile and a copy of as many bytes. Needs `opfuse[bench]`."""

import os

# OpenMP's idle threads would otherwise spin on while the next job is timed.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import limits
import numpy as np
import onnx
import torch
from harness import keep_the_heap_warm, milliseconds, print_heading, print_row, session_jobs

import opfuse
from opfuse.models.text import from_text
from opfuse.runtime.runner import interleaved_seconds

PEERS = ("ONNX Runtime", "torch.compile", "memcpy")
CONSTANTS = {"half": 0.5, "one": 1, "two": 2}


@dataclass(frozen=True)
class Chain:
    # From x and g to y.
    nodes: str
    function: Callable[[Any, Any], Any]


SNAKE = Chain(
    "a = Mul(g, x) b = Sin(a) c = Pow(b, two) d = Div(c, g) y = Add(x, d)",
    lambda x, g: x + torch.sin(g * x) ** 2 / g,
)
EIGHT_STEPS = Chain(
    "a = Mul(x, half) b = Exp(a) c = Add(b, one) d = Log(c) e = Tanh(d) f = Mul(e, g) h = Sub(f, x) y = Abs(h)",
    lambda x, g: (torch.tanh(torch.log(torch.exp(x * 0.5) + 1)) * g - x).abs(),
)
CHEAP = Chain(
    "a = Sub(x, g) b = Mul(a, a) c = Add(b, x) y = Max(c, half)",
    lambda x, g: ((x - g) * (x - g) + x).clamp(min=0.5),
)
TWO_STEPS = Chain("a = Sub(x, g) y = Mul(a, x)", lambda x, g: (x - g) * x)

Case = tuple[str, Chain, tuple[int, ...], tuple[int, ...], type]


def cases() -> Iterator[Case]:
    large = 2048, 4096
    for shape in (1, 128, 65536), (1, 128, 1201):
        yield "x + sin(g x)^2 / g", SNAKE, shape, (1, 128, 1), np.float32
    yield "Eight steps with Exp, Log and Tanh", EIGHT_STEPS, large, large, np.float32
    for other in large, (4096,), ():
        yield "Four cheap steps", CHEAP, large, other, np.float32
    yield "Four cheap steps, float16", CHEAP, (4096, 4096), (4096, 4096), np.float16
    for other in (3,), (1 << 21, 1):
        yield "Four cheap steps", CHEAP, (1 << 21, 3), other, np.float32
    for size in 1 << 16, 1 << 10, 16:
        yield "Two cheap steps", TWO_STEPS, (size,), (size,), np.float32


def measure(case: Case, threads: int, seconds: float) -> dict[str, float]:
    _, chain, x_shape, g_shape, dtype = case
    random = np.random.default_rng(0)
    x, g = random.standard_normal(x_shape).astype(dtype), np.asarray(random.uniform(0.5, 2, g_shape), dtype)
    name = "float" if dtype == np.float32 else "float16"
    x_type, g_type = (f"{name}{list(each.shape) or ''}" for each in (x, g))
    constants = {key: np.array(value, dtype) for key, value in CONSTANTS.items() if key in chain.nodes}
    model = from_text(f"({x_type} x, {g_type} g) => ({x_type} y) {{ {chain.nodes} }}", **constants)
    with tempfile.TemporaryDirectory() as folder:
        original, fused = Path(folder, "original.onnx"), Path(folder, "fused.onnx")
        onnx.save(model, original)
        opfuse.optimize(original, verify=False).save(fused)
        jobs = session_jobs(original, fused, {"x": x, "g": g}, threads)
    # On small tensors, these two would only time Python.
    if x.size > 1 << 16:
        torch.set_num_threads(threads)
        torch.compiler.reset()
        compiled = torch.compile(chain.function, dynamic=False)
        jobs["torch.compile"] = partial(compiled, torch.from_numpy(x), torch.from_numpy(g))
        # A copy reads and writes each byte.
        jobs["memcpy"] = limits.copy(np.ones(x.nbytes + g.nbytes // 2, np.uint8), threads)
    return interleaved_seconds(jobs, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each case")
    parser.add_argument("--only", default="", help="only cases whose name contains this")
    arguments = parser.parse_args()
    keep_the_heap_warm()
    print_heading(["Case", "opfuse, ms", *PEERS], " / ".join(map(str, arguments.threads)))
    for case in cases():
        name = f"{case[0]}: {list(case[2])} and {list(case[3])}"
        if arguments.only not in name:
            continue
        runs = [measure(case, threads, arguments.seconds) for threads in arguments.threads]
        cells = [
            " / ".join(f"{run[peer] / run['opfuse']:.2f}" for run in runs if peer in run) for peer in PEERS
        ]
        print_row([name, " / ".join(milliseconds(run["opfuse"]) for run in runs), *cells])


if __name__ == "__main__":
    main()
