"""All that ranks say to each other. MPI and torch.distributed carry it; opfuse has no transport of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from opfuse.core.graph.facts import Array
from opfuse.errors import OpfuseError

_T = TypeVar("_T")
_MESSAGE_BYTES = 1024


class Collective(Protocol):
    """`parts` has one array for each rank that this process plays. Every process gets the same result."""

    size: int
    ranks: Sequence[int]

    def all_gather(self, parts: Sequence[Array]) -> Array:
        """Every rank's array, stacked in rank order."""

    def all_sum(self, parts: Sequence[Array]) -> Array: ...


class InProcess:
    """Plays every rank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ranks: Sequence[int] = range(size)

    def all_gather(self, parts: Sequence[Array]) -> Array:
        return np.stack(parts)

    def all_sum(self, parts: Sequence[Array]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(functools.reduce(np.add, parts))


class RefusedError(OpfuseError):
    """Every rank raises this together, so none is left waiting."""


def gather_text(collective: Collective, text: str) -> list[str]:
    encoded = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    rows = collective.all_gather([np.frombuffer(bytearray(encoded), np.uint8)] * len(collective.ranks))
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows]


def together(collective: Collective, action: Callable[[], _T]) -> _T:
    """The action's result, unless it fails on any rank. It must itself use no collective."""
    try:
        result = action()
    except OpfuseError as error:
        raise _refusal(gather_text(collective, str(error))) from error
    if any(complaints := gather_text(collective, "")):
        raise _refusal(complaints)
    return result


def _refusal(complaints: Sequence[str]) -> RefusedError:
    rank = next(rank for rank, complaint in enumerate(complaints) if complaint)
    return RefusedError(complaints[rank] if len(set(complaints)) == 1 else f"rank {rank}: {complaints[rank]}")


def require_same(collective: Collective, text: str, what: str) -> None:
    texts = gather_text(collective, text)
    if others := [rank for rank, each in enumerate(texts) if each != texts[0]]:
        raise RefusedError(f"ranks 0 and {others[0]} have {what}")
