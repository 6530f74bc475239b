"""How values depend on the shift: the number that was subtracted from each row of logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Drift(NamedTuple):
    """Had d more been subtracted, a value v would be v + added * d, or v * exp(scaled * d)."""

    added: int = 0
    scaled: int = 0


STEADY = Drift()


@dataclass(frozen=True)
class ShiftRule:
    """An operator's part in the proof that a result does not depend on the shift. None is an unknown drift."""

    # FusedNode -> the drifts of its first outputs, for an operator that subtracts a shift itself.
    # Its `bprop` then gets the proof's outcome as `max_cancels`.
    starts: Callable[..., Sequence[Drift | None]] | None = None
    # The inputs' drifts -> the outputs', for an operator that reads such values.
    passes_on: Callable[..., Sequence[Drift | None]] | None = None
    # What the gradient does for want of the proof, if the user should be told.
    cost: str = ""
