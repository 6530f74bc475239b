"""Forward and backward of an LM head with its loss, against PyTorch. Needs `opfuse[bench]`."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from harness import keep_the_heap_warm, measure_processes, milliseconds, print_heading, print_row

import opfuse
from opfuse.models import sites
from opfuse.runtime.runner import interleaved_seconds, quiet_options

PEERS = ("torch eager", "torch.compile", "opfuse.torch", "opfuse grad, in ONNX Runtime")


def step(peer: str, model: Path, sizes: list[int], threads: int) -> Callable[[], Any]:
    """A job that gives the loss, and the gradients of the input and of the [vocabulary, hidden] weight."""
    rows, hidden, vocabulary = sizes
    random = np.random.default_rng(0)
    x, labels = random.standard_normal((rows, hidden), np.float32), random.integers(0, vocabulary, rows)
    weight = random.standard_normal((vocabulary, hidden), np.float32)
    weight /= hidden**0.5
    if peer == PEERS[-1]:
        session = opfuse.InferenceSession(model, quiet_options(threads))
        return partial(session.run, None, {"hidden": x, "labels": labels, "weight": weight})

    import torch

    torch.set_num_threads(threads)
    leaves, target = (
        [torch.from_numpy(each).requires_grad_() for each in (x, weight)],
        torch.from_numpy(labels),
    )

    def plain(x: Any, weight: Any, target: Any) -> Any:
        return torch.nn.functional.cross_entropy(torch.nn.functional.linear(x, weight), target)

    function = opfuse.torch.linear_cross_entropy if peer == "opfuse.torch" else plain
    function = torch.compile(plain) if peer == "torch.compile" else function

    def job() -> Any:
        loss = function(*leaves, target)
        return [each.detach().numpy() for each in (loss, *torch.autograd.grad(loss, leaves))]

    return job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", type=int, nargs=3, default=[2048, 768, 50257], help="tokens, hidden, vocabulary"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--alone", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.alone:
        job = step(*arguments.alone, arguments.sizes, arguments.threads)
        for _ in range(2):
            job()
        return
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "grad.onnx")
        fused = opfuse.optimize(sites.head_with_given_weight(*arguments.sizes[1:]), verify=False).model
        onnx.save(opfuse.grad(fused, "loss", ["hidden", "weight"]).model, model)
        commands = {peer: (__file__, *sys.argv[1:], "--alone", peer, model) for peer in PEERS}
        peaks = {peer: peak for peer, (_, peak) in measure_processes(commands, 1).items()}
        keep_the_heap_warm()
        jobs = {peer: step(peer, model, arguments.sizes, arguments.threads) for peer in PEERS}
    expected = jobs[PEERS[0]]()
    for peer in PEERS[2:]:
        for got, want in zip(jobs[peer](), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * abs(want).max())
    times = interleaved_seconds(jobs)
    print_heading(["Forward and backward", "ms", "Speed", "Peak memory, MiB"], arguments.threads)
    for peer in PEERS:
        speed, share = times[PEERS[0]] / times[peer], peaks[peer] / peaks[PEERS[0]]
        print_row([peer, milliseconds(times[peer]), f"{speed:.2f}x", f"{peaks[peer]:.0f} ({share:.0%})"])


if __name__ == "__main__":
    main()
