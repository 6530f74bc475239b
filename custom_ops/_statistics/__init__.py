"""Row statistics: the few numbers per row of logits from which a loss follows.

They are taken after subtracting a shift from the row, at first its own maximum. `definitions` has each
statistic. The functions here work on a list of them, `which`, and take and give values in its order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import Array
from opfuse.core.operators.shifts import Drift
from opfuse.custom_ops._statistics.arithmetic import Arithmetic, T, in_nodes
from opfuse.custom_ops._statistics.definitions import (
    ALL_STATISTICS,
    LOWEST,
    MAXIMUM,
    STATISTICS,
    Move,
    Statistic,
)

__all__ = [
    "ALL_STATISTICS",
    "LOWEST",
    "STATISTICS",
    "Arithmetic",
    "Statistic",
    "drifts",
    "entropy",
    "in_nodes",
    "merged",
    "merged_argmax",
    "of_array",
    "of_value",
    "shift_for",
    "shifted",
    "sum_of_log_probabilities",
]


def shift_for(b: Builder, maximum: ir.Value) -> ir.Value:
    """What is subtracted from each row."""
    return b.Max(maximum, LOWEST)


def of_array(
    logits: Array, owned: Array, column: Array, forms: Sequence[Callable[..., Array]], *more: Any
) -> list[Array]:
    """The statistics in NumPy. The logits are shifted in place, since fresh memory costs more than the sums.

    `forms` has each statistic's `compute`, because msopst's files can hold only functions.
    """
    maximum = forms[0](logits)
    logits -= np.maximum(maximum, LOWEST)[:, None]
    return [maximum, *(form(logits, owned, column, *more) for form in forms[1:])]


def of_value(
    b: Builder,
    logits: ir.Value,
    target: ir.Value,
    shard: range | None,
    which: Sequence[Statistic] = STATISTICS,
    *more: Any,
) -> list[ir.Value]:
    """The statistics in standard nodes. Without a shard, the logits are the whole vocabulary."""
    maximum = MAXIMUM.body(b, logits)
    rest = b.Sub(logits, b.unsqueeze(shift_for(b, maximum), [1]))
    return [maximum, *(each.body(b, rest, target, shard, *more) for each in which[1:])]


def _moved(
    a: Arithmetic[T], values: Sequence[T], gap: T, owned: T | None, which: Sequence[Statistic]
) -> list[T]:
    move = Move(dict(zip(which, values, strict=True)), gap, owned)
    return [each.moved(a, move) for each in which]


def shifted(
    b: Builder,
    values: Sequence[ir.Value],
    shift: ir.Value,
    owned: ir.Value | None = None,
    which: Sequence[Statistic] = STATISTICS,
) -> list[ir.Value]:
    """The statistics, had `shift` been subtracted instead of the maximum. The maximum itself stays.

    For a shard, `owned` says whether each row's target lies in it.
    """
    return _moved(in_nodes(b), values, b.Sub(values[0], shift), owned, which)


def merged(
    a: Arithmetic[T], values: Sequence[T], owned: T, which: Sequence[Statistic] = STATISTICS
) -> list[T]:
    """The whole vocabulary's statistics from its shards'. `owned` and each of `values` are [shards, rows]."""
    maximum = MAXIMUM.merged(a, values[0])
    gap = a.subtract(a.at_least(values[0], LOWEST), a.at_least(maximum, LOWEST))
    moved = _moved(a, values, gap, owned, which)
    return [maximum, *(each.merged(a, value) for each, value in zip(which[1:], moved[1:], strict=True))]


def merged_argmax(a: Arithmetic[T], maxima: T, argmaxes: T) -> T:
    """Both are [shards, rows]. Ties go to the first shard."""
    return a.at_largest(maxima, argmaxes)


def entropy(a: Arithmetic[T], total: T, weighted: T) -> T:
    return a.subtract(a.log(total), a.divide(weighted, total))


def sum_of_log_probabilities(a: Arithmetic[T], total: T, sum_logits: T, sum_weights: T) -> T:
    """Each times its class's weight."""
    return a.subtract(sum_logits, a.multiply(sum_weights, a.log(total)))


def drifts(owns_every_target: bool, which: Sequence[Statistic] = STATISTICS) -> list[Drift | None]:
    """A statistic that is 0 in some rows, whatever is subtracted, has no one drift."""
    return [each.drift if owns_every_target or not each.needs_target else None for each in which]
