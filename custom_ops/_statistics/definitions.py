"""Each row statistic, in every form that opfuse needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import filled, only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import FLOAT32, Array
from opfuse.core.operators.shifts import Drift
from opfuse.custom_ops._statistics.arithmetic import Arithmetic, T
from opfuse.custom_ops._statistics.labels import locate

# The shift of a row that is all -inf, so that it has a sum of 0 and merges with other shards.
LOWEST = float(np.finfo(np.float32).min)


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
    Those beyond a loss's three also take the class weights or None, and whether the entropy skips -inf.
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


def _predicted(shifted: Array, owned: Array, column: Array, *_: Any) -> Array:
    return np.where(owned, shifted[np.arange(len(shifted)), column], 0)


def _predicted_body(
    b: Builder, shifted: ir.Value, target: ir.Value, shard: range | None, *_: Any
) -> ir.Value:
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


def _weighted(shifted: Array, _owned: Array, _column: Array, _weights: Array | None, skips: bool) -> Array:
    return np.asarray((np.exp(shifted) * (np.maximum(shifted, LOWEST) if skips else shifted)).sum(axis=1))


def _weighted_body(
    b: Builder,
    shifted: ir.Value,
    _target: ir.Value,
    _shard: range | None,
    _weights: ir.Value | None,
    skips: bool,
) -> ir.Value:
    factor = b.Max(shifted, LOWEST) if skips else shifted
    return b.reduce("ReduceSum", b.Mul(b.Exp(shifted), factor), [1])


def _weighted_moved(a: Arithmetic[T], move: Move[T]) -> T:
    # In this order, the huge gap of a shard that is all -inf meets a 0 first, in the gradient too.
    factor = a.exp(move.gap)
    added = a.multiply(a.multiply(a.at_least(move.gap, LOWEST), factor), move.before[TOTAL])
    return a.add(a.multiply(move.before[WEIGHTED], factor), added)


WEIGHTED: Statistic = Statistic(
    compute=_weighted,
    body=_weighted_body,
    moved=_weighted_moved,
    merged=lambda a, sums: a.sum_of_shards(sums),
)


def _sum_of_logits(shifted: Array, _owned: Array, _column: Array, weights: Array | None, *_: Any) -> Array:
    return np.asarray((shifted if weights is None else shifted * weights).sum(axis=1))


def _sum_of_logits_body(
    b: Builder, shifted: ir.Value, _target: ir.Value, _shard: range | None, weights: ir.Value | None, *_: Any
) -> ir.Value:
    return b.reduce("ReduceSum", shifted if weights is None else b.Mul(shifted, weights), [1])


SUM_OF_LOGITS: Statistic = Statistic(
    compute=_sum_of_logits,
    body=_sum_of_logits_body,
    moved=lambda a, move: a.add(
        move.before[SUM_OF_LOGITS], a.multiply(move.gap, move.before[SUM_OF_WEIGHTS])
    ),
    merged=lambda a, sums: a.sum_of_shards(sums),
)


def _sum_of_weights(shifted: Array, _owned: Array, _column: Array, weights: Array | None, *_: Any) -> Array:
    return np.full(len(shifted), shifted.shape[1] if weights is None else weights.sum(), shifted.dtype)


def _sum_of_weights_body(
    b: Builder, shifted: ir.Value, target: ir.Value, _shard: range | None, weights: ir.Value | None, *_: Any
) -> ir.Value:
    if weights is None:
        total = b.cast(b.Gather(b.Shape(shifted), b.constant(1)), FLOAT32)
    else:
        total = b.reduce("ReduceSum", weights, [0])
    return b.Add(filled(b, 0, target, FLOAT32), total)


SUM_OF_WEIGHTS: Statistic = Statistic(
    compute=_sum_of_weights,
    body=_sum_of_weights_body,
    moved=lambda _, move: move.before[SUM_OF_WEIGHTS],
    merged=lambda a, sums: a.sum_of_shards(sums),
)

# The float outputs of RowStatistics.
ALL_STATISTICS = *STATISTICS, WEIGHTED, SUM_OF_LOGITS, SUM_OF_WEIGHTS
