"""A tiling, and its twin that runs on a CPU."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opfuse.core.graph.facts import Array

UB_BLOCK_BYTES = 32
# Tiles are widened to float32, whatever the tensors hold.
ELEMENT_BYTES = 4


@dataclass(frozen=True)
class Tile:
    core: int
    # A part of the plan's `shape`.
    index: tuple[slice, ...]


@dataclass(frozen=True)
class Plan:
    # False only where the algorithm is Huawei's published one for this chip.
    is_estimate: bool
    # The shape of what is cut up.
    shape: tuple[int, ...]
    cores: int
    block_dim: int
    # What is shared out among the cores, "rows" or "tiles", and how many each core gets.
    unit: str
    shares: tuple[int, ...]
    # Elements in a full tile, and in the shorter one that ends a run of them; 0 if there is none.
    tile_length: int
    tail_length: int
    buffer_bytes: tuple[int, ...]
    # The algorithm's own figures, under Huawei's names where it is theirs.
    fields: Mapping[str, int]
    tiles: Callable[[], Iterator[Tile]]
    # (The tiles, the inputs) -> the outputs, holding one tile at a time.
    twin: Callable[..., Sequence[Array]]

    @property
    def busy_share(self) -> float:
        """The work over what all the chip's cores could do in the busiest one's time."""
        return sum(self.shares) / (self.cores * max(self.shares)) if any(self.shares) else 0.0

    def execute(self, *inputs: Array | None) -> Sequence[Array]:
        return self.twin(self.tiles(), *inputs)

    def to_dict(self) -> dict[str, Any]:
        return {
            "source": "estimate" if self.is_estimate else "published",
            "shape": list(self.shape),
            "block_dim": self.block_dim,
            f"{self.unit}_per_core": {"most": max(self.shares), "fewest": min(self.shares)},
            "tile_length": self.tile_length,
            "tail_length": self.tail_length,
            "busy_share": round(self.busy_share, 4),
            "ub_bytes_used": sum(self.buffer_bytes),
            "fields": dict(self.fields),
        }


# (Chip, each input's shape or None, attributes) -> Plan
Planner = Callable[..., Plan]


def share_out(count: int, cores: int) -> tuple[int, ...]:
    """Even shares; the first cores take one more."""
    return tuple(count // cores + (core < count % cores) for core in range(cores))


def pieces(start: int, stop: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, stop)) for first in range(start, stop, length)]


def row_tiles(shares: Sequence[int], rows_at_once: int, *columns: Sequence[slice]) -> Iterator[Tile]:
    """Each core's rows, some at a time, and for each of those every piece of the other axis, if there is one."""
    start = 0
    for core, share in enumerate(shares):
        for rows in pieces(start, start + share, rows_at_once):
            yield from (Tile(core, (rows, *rest)) for rest in itertools.product(*columns))
        start += share
