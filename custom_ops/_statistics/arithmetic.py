"""The few steps in which statistics are shifted and merged, so that one formula serves ONNX, NumPy and PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import onnx_ir as ir

from opfuse.core.building.adjoints import only_where
from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import Array

T = TypeVar("T")


@dataclass(frozen=True)
class Arithmetic(Generic[T]):
    add: Callable[[T, T], T]
    subtract: Callable[[T, T], T]
    multiply: Callable[[T, T], T]
    exp: Callable[[T], T]
    at_least: Callable[[T, float], T]
    # (Condition, values) -> the values, with 0 where the condition is false.
    only_where: Callable[[T, T], T]
    # These two reduce [shards, rows] to [rows].
    max_of_shards: Callable[[T], T]
    sum_of_shards: Callable[[T], T]
    divide: Callable[[T, T], T]
    log: Callable[[T], T]
    # True for NaN.
    is_nonzero: Callable[[T], T]
    # (Keys, values), both [shards, rows] -> each row's value in the first shard with the largest key.
    at_largest: Callable[[T, T], T]


def times(a: Arithmetic[T], factor: T, values: T) -> T:
    """A product in which a factor of 0 also silences NaN and infinities."""
    return a.multiply(factor, a.only_where(a.is_nonzero(factor), values))


IN_NUMPY: Arithmetic[Array] = Arithmetic(
    add=np.add,
    subtract=np.subtract,
    multiply=np.multiply,
    exp=np.exp,
    at_least=np.maximum,
    only_where=lambda condition, values: np.where(condition, values, 0),
    max_of_shards=lambda values: values.max(axis=0),
    sum_of_shards=lambda values: values.sum(axis=0),
    divide=np.divide,
    log=np.log,
    is_nonzero=lambda values: values != 0,
    at_largest=lambda keys, values: np.take_along_axis(values, keys.argmax(axis=0)[None], 0)[0],
)


def in_nodes(b: Builder) -> Arithmetic[ir.Value]:
    return Arithmetic(
        add=b.Add,
        subtract=b.Sub,
        multiply=b.Mul,
        exp=b.Exp,
        at_least=b.Max,
        only_where=lambda condition, values: only_where(b, condition, values),
        max_of_shards=lambda values: b.reduce("ReduceMax", values, [0]),
        sum_of_shards=lambda values: b.reduce("ReduceSum", values, [0]),
        divide=b.Div,
        log=b.Log,
        is_nonzero=lambda values: b.Not(b.Equal(values, 0)),
        at_largest=lambda keys, values: b.squeeze(
            b.GatherElements(values, b.ArgMax(keys, axis=0, keepdims=1), axis=0), [0]
        ),
    )
