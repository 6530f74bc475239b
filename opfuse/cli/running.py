"""`opfuse run`: a model, a shard folder, or one rank of a shard folder under mpiexec."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opfuse.cli import BAD_INPUT, report_error
from opfuse.cli.files import reading
from opfuse.cli.output import say
from opfuse.core import io, signals
from opfuse.core.graph.facts import Array
from opfuse.core.inference import interface
from opfuse.core.io import arrays, atomic, reads
from opfuse.errors import OpfuseError
from opfuse.runtime.runner import Runner
from opfuse.sharding import manifest, mpi
from opfuse.sharding.collectives import RefusedError, require_same, together
from opfuse.sharding.session import ShardedSession

# If every rank fails alike, rank 0 ends the job in this time, and the error is shown once.
_HEAD_START_SECONDS = 0.5


def _write(output: Path, results: Mapping[str, Any]) -> None:
    arrays.write_npz(output, results)
    for name, array in arrays.flattened(results).items():
        say(f"{name}: {array.dtype}{list(array.shape)}")
    say(f"Wrote {output}")


def run_model(model: Path, inputs: Path, output: Path, backend: str, threads: int) -> None:
    with reading(model, inputs=inputs):
        feed = interface.conform(io.load(model), arrays.read_npz(inputs))
        atomic.Outputs().check(output)
        _write(output, Runner(model, backend, threads).run(feed))


def _read_feed(session: ShardedSession, folder: Path, inputs: Path, output: Path) -> dict[str, Array]:
    shards = [folder / name for name in (manifest.NAME, *session.manifest.files)]
    if reads.identities([output]) & reads.identities(shards):
        raise OpfuseError(f"writing {output} would overwrite a shard; give it another name")
    with reading(folder, inputs=inputs):
        atomic.Outputs().check(output)
        return session.conform(arrays.read_npz(inputs))


def _digest(feed: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.flattened(feed).items()):
        digest.update(repr((name, array.shape)).encode())
        digest.update(
            repr(array.tolist()).encode() if array.dtype == object else np.ravel(array).view(np.uint8).data
        )
    return digest.hexdigest()


@contextlib.contextmanager
def _ending_the_job(job: mpi.Mpi) -> Iterator[None]:
    """A rank that just exited would leave the others waiting for it."""
    [rank] = job.ranks
    try:
        yield
    except RefusedError as error:
        if rank == 0:
            report_error(error, "")
        job.communicator.Barrier()
        sys.exit(BAD_INPUT)
    except BaseException as error:
        time.sleep(_HEAD_START_SECONDS * bool(rank))
        report_error(error, f"rank {rank}: ")
        time.sleep(0.1)  # the launcher drops what it has not yet passed on
        job.communicator.Abort(BAD_INPUT)


def run_shards(folder: Path, inputs: Path, output: Path, backend: str, threads: int) -> None:
    if mpi.launcher_rank() is None:
        with reading(folder, inputs=inputs):
            session = ShardedSession(folder, backend, threads, keep_loaded=False)
            _write(output, session.run_by_name(_read_feed(session, folder, inputs, output)))
        return
    signals.end_at_once()  # a rank may wait inside MPI for good
    job = mpi.Mpi()
    with _ending_the_job(job):
        session = ShardedSession(folder, backend, threads or job.fair_threads(), job, keep_loaded=False)
        feed = together(job, lambda: _read_feed(session, folder, inputs, output))
        require_same(job, _digest(feed), f"different arrays in {inputs}; copy one file to every host")
        named = session.run_by_name(feed)
        for each in session.manifest.layout.outputs:
            named[each.whole] = job.join_on_first(named[each.whole], each.axis)
        job.communicator.Barrier()  # nothing is written unless every rank got this far
        if job.ranks[0] == 0:
            _write(output, named)
