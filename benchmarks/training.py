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
SMOOTHING, SOFTCAP, Z_LOSS = 0.1, 30.0, 1e-4
# Each case's title, its default sizes, and its peers.
CASES = {
    "plain": ("Forward and backward", [2048, 768, 50257], PEERS),
    "options": ("With smoothing, soft cap and z-loss", [1024, 768, 50257], PEERS[:3]),
}


def step(case: str, peer: str, model: Path, sizes: list[int], threads: int) -> Callable[[], Any]:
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

    def with_options(x: Any, weight: Any, target: Any) -> Any:
        logits = SOFTCAP * torch.tanh(torch.nn.functional.linear(x, weight) / SOFTCAP)
        loss = torch.nn.functional.cross_entropy(logits, target, label_smoothing=SMOOTHING)
        return loss + Z_LOSS * logits.logsumexp(-1).square().mean()

    function: Any = plain if case == "plain" else with_options
    if peer == "torch.compile":
        function = torch.compile(function)
    if peer == "opfuse.torch":
        options = (
            {} if case == "plain" else {"label_smoothing": SMOOTHING, "softcap": SOFTCAP, "z_loss": Z_LOSS}
        )
        function = partial(opfuse.torch.linear_cross_entropy, **options)

    def job() -> Any:
        loss = function(*leaves, target)
        return [each.detach().numpy() for each in (loss, *torch.autograd.grad(loss, leaves))]

    return job


def compare(case: str, sizes: list[int], threads: int) -> None:
    title, _, peers = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "grad.onnx")
        if PEERS[-1] in peers:
            fused = opfuse.optimize(sites.head_with_given_weight(*sizes[1:]), verify=False).model
            onnx.save(opfuse.grad(fused, "loss", ["hidden", "weight"]).model, model)
        commands = {peer: (__file__, *sys.argv[1:], "--alone", peer, model) for peer in peers}
        peaks = {peer: peak for peer, (_, peak) in measure_processes(commands, 1).items()}
        keep_the_heap_warm()
        jobs = {peer: step(case, peer, model, sizes, threads) for peer in peers}
    expected = jobs[PEERS[0]]()
    for peer in peers[2:]:
        for got, want in zip(jobs[peer](), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * abs(want).max())
    times = interleaved_seconds(jobs)
    print_heading([title, "ms", "Speed", "Peak memory, MiB"], threads)
    for peer in peers:
        speed, share = times[PEERS[0]] / times[peer], peaks[peer] / peaks[PEERS[0]]
        print_row([peer, milliseconds(times[peer]), f"{speed:.2f}x", f"{peaks[peer]:.0f} ({share:.0%})"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--case", choices=CASES, default="plain", help="options: smoothing, soft cap and z-loss"
    )
    parser.add_argument("--sizes", type=int, nargs=3, help="tokens, hidden, vocabulary")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--alone", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sizes = arguments.sizes or CASES[arguments.case][1]
    if arguments.alone:
        job = step(arguments.case, *arguments.alone, sizes, arguments.threads)
        for _ in range(2):
            job()
    else:
        compare(arguments.case, sizes, arguments.threads)


if __name__ == "__main__":
    main()
