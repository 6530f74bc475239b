"""The collectives on mpi4py. Needs `opfuse[mpi]`."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from opfuse.core.graph.facts import Array
from opfuse.errors import OpfuseError

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


def launcher_rank() -> int | None:
    """The rank that mpiexec gave this process, if it started it. Asking MPI itself would open a port."""
    return next(
        (int(os.environ[name]) for name in _RANK_VARIABLES if os.environ.get(name, "").isdecimal()), None
    )


class Mpi:
    """A communicator, by default the whole job's."""

    def __init__(self, communicator: Any = None) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise OpfuseError(
                f"running under mpiexec needs opfuse's `mpi` extra: {str(error).splitlines()[0]}"
            ) from error
        self.communicator = MPI.COMM_WORLD if communicator is None else communicator
        self.size: int = self.communicator.size
        self.ranks: Sequence[int] = [self.communicator.rank]
        if communicator is None and launcher_rank() not in (None, self.communicator.rank):
            raise OpfuseError(
                "this mpiexec is of another MPI than mpi4py's; use the one beside opfuse's Python"
            )
        self._by_host = MPI.COMM_TYPE_SHARED

    def all_gather(self, parts: Sequence[Array]) -> Array:
        [part] = parts
        result = np.empty((self.size, *part.shape), part.dtype)
        self.communicator.Allgather(np.ascontiguousarray(part), result)
        return result

    def all_sum(self, parts: Sequence[Array]) -> Array:
        [part] = parts
        result = np.empty(part.shape, part.dtype)
        self.communicator.Allreduce(np.ascontiguousarray(part), result)
        return result

    def join_on_first(self, part: Array, axis: int) -> Array | None:
        """Rank 0 gets every rank's slice, joined along the axis."""
        shapes = self.all_gather([np.array(part.shape, np.int64)])
        if self.ranks[0]:
            self.communicator.Send(np.ascontiguousarray(part).view(np.uint8), 0)
            return None
        parts = [part, *(np.empty(shape, part.dtype) for shape in shapes[1:])]
        for rank in range(1, self.size):
            self.communicator.Recv(parts[rank].view(np.uint8), rank)
        return np.concatenate(parts, axis)

    def fair_threads(self) -> int:
        """This rank's share of its host's cores."""
        host = self.communicator.Split_type(self._by_host)
        share: int = (os.cpu_count() or 1) // host.size
        host.Free()
        return max(1, min(share, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else share)
