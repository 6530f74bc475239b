"""Each row statistic, in every form that opfuse needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import Array
from opfuse.core.operators.shifts import Drift
from opfuse.custom_ops._statistics.arithmetic import Arithmetic, T
from opfuse.custom_ops._statistics.labels import locate


@dataclass(frozen=True)
class Move(Generic[T]):
    """Statistics on their way to another shift."""

    before: Mapping[Statistic, T]
    # The old shift minus the new one.
    gap: T
    # Whether each row's target lies in the shard, or None if all do.
    owned: T | None


@dataclass(frozen=True)
class Statistic:
    """One number for each row of logits.

    The maximum's `compute` and `body` take only the logits. The others' take the shifted logits.
    """

    # (Shifted, whether each row's target lies among them, its column) -> the statistic, in NumPy.
    compute: Callable[..., Array]
    # (Builder, shifted, target, the shard's range or None) -> the same in standard nodes.
    body: Callable[..., ir.Value]
    # (Arithmetic, Move) -> its value under the new shift.
    moved: Callable[[Arithmetic[Any], Move[Any]], Any]
    # (Arithmetic, every shard's value under one shift) -> that of the whole vocabulary.
    merged: Callable[[Arithmetic[Any], Any], Any]
    # What `moved` comes to in the proof that spares the maximum a gradient. None if it has no such form.
    drift: Drift | None = None
    # Whether it is 0 in a shard that lacks the row's target.
    needs_target: bool = False


def _maximum(logits: Array) -> Array:
    return np.asarray(logits.max(axis=1))


MAXIMUM: Statistic = Statistic(
    compute=_maximum,
    body=lambda b, logits: b.reduce("ReduceMax", logits, [1]),
    moved=lambda _, move: move.before[MAXIMUM],
    merged=lambda a, maxima: a.max_of_shards(maxima),
    # To its readers it stands for the shift.
    drift=Drift(added=1),
)


def _total(shifted: Array, *_: Array) -> Array:
    return np.asarray(np.exp(shifted).sum(axis=1))


TOTAL: Statistic = Statistic(
    compute=_total,
    body=lambda b, shifted, *_: b.reduce("ReduceSum", b.Exp(shifted), [1]),
    moved=lambda a, move: a.multiply(move.before[TOTAL], a.exp(move.gap)),
    merged=lambda a, totals: a.sum_of_shards(totals),
    drift=Drift(scaled=-1),
)


def _predicted(shifted: Array, owned: Array, column: Array) -> Array:
    return np.where(owned, shifted[np.arange(len(shifted)), column], 0)


def _predicted_body(b: Builder, shifted: ir.Value, target: ir.Value, shard: range | None) -> ir.Value:
    owned, column = (None, target) if shard is None else locate(b, target, shard.start, shard.stop)
    picked = b.squeeze(b.GatherElements(shifted, b.unsqueeze(column, [1]), axis=1), [1])
    return picked if owned is None else only_where(b, owned, picked)


def _predicted_moved(a: Arithmetic[T], move: Move[T]) -> T:
    predicted = a.add(move.before[PREDICTED], move.gap)
    return predicted if move.owned is None else a.only_where(move.owned, predicted)


PREDICTED: Statistic = Statistic(
    compute=_predicted,
    body=_predicted_body,
    moved=_predicted_moved,
    merged=lambda a, predicted: a.sum_of_shards(predicted),
    drift=Drift(added=-1),
    needs_target=True,
)

# What a loss needs, in the order of the operators' outputs. Any such list starts with the maximum.
STATISTICS = MAXIMUM, TOTAL, PREDICTED
