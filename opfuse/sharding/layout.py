"""How a rank's model differs from the whole one. It is the same for every rank."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Exchange:
    """Each rank's output `send` comes back to all as the input `receive`: stacked in rank order, or summed."""

    kind: Literal["all_gather", "all_sum"]
    send: str
    receive: str


@dataclass(frozen=True)
class Slice:
    """Each rank has its part of the whole model's `whole`, along `axis`, under the name `piece`."""

    whole: str
    piece: str
    axis: int


@dataclass(frozen=True)
class Layout:
    # In the order in which they happen.
    exchanges: tuple[Exchange, ...]
    inputs: tuple[Slice, ...]
    outputs: tuple[Slice, ...]
    # The stored weights that exist only in slices.
    weights: tuple[Slice, ...]
