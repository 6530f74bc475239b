"""A sharded head under MPI: speed, memory and traffic. Needs `opfuse[mpi]`; start it through tests/isolated.sh."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from harness import milliseconds, print_heading, print_row

import opfuse
from opfuse.models import sites

# With these, all traffic goes through the loopback interface, where the kernel counts it.
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def work(folder: str, tokens: int, hidden: int, runs: int) -> None:
    """One rank. Rank 0 prints what the job measured."""
    from opfuse.sharding.mpi import Mpi

    job, random = Mpi(), np.random.default_rng(0)
    session = opfuse.ShardedSession(folder, threads=1, collective=job)
    classes = session.manifest.heads[0]["vocabulary"][-1][1]
    feed = {
        "hidden": random.standard_normal((tokens, hidden), np.float32),
        "labels": random.integers(0, classes, tokens),
    }
    loss, seconds, traffic = session.run(None, feed)[0], [], []
    for _ in range(runs):
        before = loopback_bytes()
        job.communicator.Barrier()
        start = time.perf_counter()
        session.run(None, feed)
        job.communicator.Barrier()
        seconds.append(time.perf_counter() - start)
        traffic.append(loopback_bytes() - before)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
    peak = int(job.all_gather([np.array([peak])]).max())
    if job.ranks[0] == 0:
        print(
            json.dumps(
                {"loss": float(loss), "seconds": seconds, "peak": peak, "bytes": statistics.median(traffic)}
            )
        )


def launch(folder: Path, ranks: int, tokens: int, hidden: int, **environment: str) -> dict:
    command = [
        Path(sys.executable).with_name("mpiexec"),
        "-n",
        ranks,
        sys.executable,
        __file__,
        "--work",
        folder,
        tokens,
        hidden,
        3,
    ]
    return json.loads(subprocess.check_output(list(map(str, command)), env={**os.environ, **environment}))


def speed(folder: Path, tokens: int, hidden: int, vocabulary: int, rounds: int) -> None:
    onnx.save(sites.head_and_loss(hidden, vocabulary), folder / "head.onnx")
    jobs: dict[int, list[dict]] = {1: [], 2: []}
    for ranks in jobs:
        opfuse.shard(folder / "head.onnx", folder / str(ranks), ranks)
    os.sync()
    for _ in range(rounds):
        for ranks, results in jobs.items():
            results.append(launch(folder / str(ranks), ranks, tokens, hidden))
    np.testing.assert_allclose(jobs[2][0]["loss"], jobs[1][0]["loss"], rtol=1e-6)
    seconds = {ranks: statistics.median(s for job in jobs[ranks] for s in job["seconds"]) for ranks in jobs}
    peaks = {ranks: max(job["peak"] for job in jobs[ranks]) for ranks in jobs}
    print_heading(["Ranks", "ms", "Speed", "Fastest run, ms", "Peak memory of a rank, MiB"], 1)
    for ranks in jobs:
        fastest = min(min(job["seconds"]) for job in jobs[ranks])
        memory = f"{peaks[ranks]} ({peaks[ranks] / peaks[1]:.0%})"
        print_row(
            [
                ranks,
                milliseconds(seconds[ranks]),
                f"{seconds[1] / seconds[ranks]:.2f}x",
                milliseconds(fastest),
                memory,
            ]
        )


def traffic(folder: Path, tokens: int, hidden: int) -> None:
    """It does not depend on the vocabulary, so a small one will do."""
    loss = opfuse.optimize(sites.head_and_loss(hidden, 256), verify=False).model
    models = loss, opfuse.grad(loss, "loss", ["hidden", "weight"]).model
    print()
    print_row(["Ranks", "Loss: bytes sent per token and rank", "With gradients"])
    print_row(["---"] * 3)
    for ranks in 2, 4, 8:
        folders = [
            opfuse.shard(model, folder / f"small{index}", ranks).folder for index, model in enumerate(models)
        ]
        sent = [launch(each, ranks, tokens, hidden, **OVER_TCP)["bytes"] / tokens / ranks for each in folders]
        print_row([ranks, *(f"{each:.1f}" for each in sent)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", type=int, nargs=3, default=[256, 2048, 151936], help="tokens, hidden, vocabulary"
    )
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--work", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        work(arguments.work[0], *map(int, arguments.work[1:]))
        return
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder), *arguments.sizes, arguments.rounds)
        traffic(Path(folder), 4096, arguments.sizes[1])


if __name__ == "__main__":
    main()
