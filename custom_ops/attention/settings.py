"""Attention's attributes."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

_Item = TypeVar("_Item")

STANDARD = "BNSD"
LAYOUTS = (STANDARD, "BSND", "SBND", "NBSD", "NSBD", "SNBD")
CAUSAL = ("none", "top_left", "bottom_right")


class Settings(NamedTuple):
    """They apply to the scores in this order, with `bias` after the cap and `second_bias` after the mask."""

    scale: float = 1.0
    # Above 0, the scores become softcap * tanh(scores / softcap).
    softcap: float = 0.0
    # What a score becomes where `mask` is false.
    mask_value: float = -math.inf
    # Adds -inf above the diagonal that goes through this corner of the scores.
    causal: str = "none"
    # Probabilities that are NaN, as those of a row of -inf are, count as 0.
    nan_to_zero: bool = False
    # How many neighbouring heads share one head of key and value.
    heads_per_key: int = 1
    query_layout: str = STANDARD
    key_layout: str = STANDARD
    value_layout: str = STANDARD
    output_layout: str = STANDARD


def permutation(source: str, target: str) -> list[int]:
    """Transpose's `perm` from one layout to another."""
    return [source.index(axis) for axis in target]


def permuted(items: Sequence[_Item], source: str, target: str) -> tuple[_Item, ...]:
    return tuple(items[axis] for axis in permutation(source, target))
