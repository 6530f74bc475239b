"""Attention: `softmax(scale * query @ key^T, biased and masked) @ value`.

The axes are batch (B), heads (N), sequence (S) and head size (D). Everything broadcasts as in the formula.
"""

import math
from typing import Any

import numpy as np

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import BOOL, Array, Facts
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.custom_ops.attention import ascend
from opfuse.custom_ops.attention.body import body
from opfuse.custom_ops.attention.settings import CAUSAL, LAYOUTS, STANDARD, Settings, permutation, permuted

# The NumPy function holds about this many scores at once.
_SCORES_AT_ONCE = 1 << 22


def _in_standard_layout(name: str, operand: Facts, layout: str) -> Shape:
    require(layout in LAYOUTS, f"{name}_layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    require(operand.rank in (None, 4), f"{name} must have rank 4, not {operand.rank}")
    return permuted(operand.shape or [dims.unknown() for _ in layout], layout, STANDARD)


def _broadcast(first: Shape, second: Shape, what: str) -> Shape:
    pairs = zip(reversed(first), reversed(second), strict=False)
    require(
        not any(dims.differ(a, b) and dims.differ(a, 1) and dims.differ(b, 1) for a, b in pairs),
        f"{what} do not broadcast: {dims.describe(first)} and {dims.describe(second)}",
    )
    return dims.broadcast(first, second)


def infer(query: Facts, key: Facts, value: Facts, *terms: Facts | None, **attributes: Any) -> list[Shape]:
    given = Settings(**attributes)
    require(given.causal in CAUSAL, f"causal must be one of {', '.join(CAUSAL)}, not {given.causal!r}")
    require(given.heads_per_key >= 1, f"heads_per_key must be 1 or more, not {given.heads_per_key}")
    require(0 <= given.softcap < math.inf, f"softcap must be finite and not negative, not {given.softcap}")
    require(given.output_layout in LAYOUTS, f"output_layout must be one of {', '.join(LAYOUTS)}")
    q = _in_standard_layout("query", query, given.query_layout)
    k = _in_standard_layout("key", key, given.key_layout)
    v = _in_standard_layout("value", value, given.value_layout)
    require(not dims.differ(q[3], k[3]), f"query has head size {q[3]}, but key has {k[3]}")
    heads = _broadcast(q[:2], (k[0], k[1] * given.heads_per_key), "the batch and heads of query and key")
    scores = (*heads, q[2], k[2])
    for name, term in zip(("bias", "mask", "second_bias"), terms, strict=True):
        if term is not None:
            require((term.rank or 0) <= 4, f"{name} must have rank 4 at most, not {term.rank}")
            shape = tuple(dims.unknown() for _ in STANDARD) if term.shape is None else term.shape
            scores = _broadcast(scores, shape, f"the scores and {name}")
    require(not dims.differ(scores[3], v[2]), f"there are {scores[3]} keys, but {v[2]} values")
    heads = _broadcast(
        scores[:2], (v[0], v[1] * given.heads_per_key), "the batch and heads of the scores and value"
    )
    return [permuted((*heads, scores[2], v[3]), STANDARD, given.output_layout)]


def compute(query: Array, key: Array, value: Array, *terms: Array | None, **attributes: Any) -> list[Array]:
    given = Settings(**attributes)
    wide = np.float64 if query.dtype == np.float64 else np.float32
    q: Array = query.astype(wide).transpose(permutation(given.query_layout, STANDARD))
    k: Array = (
        key.astype(wide).transpose(permutation(given.key_layout, STANDARD)).repeat(given.heads_per_key, 1)
    )
    v = value.astype(wide).transpose(permutation(given.value_layout, STANDARD)).repeat(given.heads_per_key, 1)
    shapes = [each.shape for each in terms if each is not None]
    shape = np.broadcast_shapes(
        (*q.shape[:3], 1), (*k.shape[:2], 1, k.shape[2]), (*v.shape[:2], 1, 1), *shapes
    )
    batch, heads, queries, keys = shape
    q = np.broadcast_to(q, (batch, heads, queries, q.shape[3]))
    bias, mask, second_bias = (None if each is None else np.broadcast_to(each, shape) for each in terms)

    def probabilities(rows: slice) -> Array:
        scores: Array = q[:, :, rows] @ k.swapaxes(2, 3) * wide(given.scale)
        if given.softcap:
            scores = np.tanh(scores / wide(given.softcap)) * wide(given.softcap)
        if bias is not None:
            scores = scores + bias[:, :, rows].astype(wide)
        if mask is not None:
            scores = np.where(mask[:, :, rows], scores, wide(given.mask_value))
        if second_bias is not None:
            scores = scores + second_bias[:, :, rows].astype(wide)
        if given.causal != "none":
            last_seen = np.arange(queries)[rows, None] + (
                keys - queries if given.causal == "bottom_right" else 0
            )
            scores = scores + np.where(np.arange(keys) <= last_seen, wide(0), wide(-np.inf))
        weights: Array = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-np.inf))
        weights /= weights.sum(axis=3, keepdims=True)
        return np.where(np.isnan(weights), wide(0), weights) if given.nan_to_zero else weights

    y = np.empty((batch, heads, queries, v.shape[3]), query.dtype)
    step = max(1, _SCORES_AT_ONCE // max(1, batch * heads * keys))
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        y[:, :, rows] = probabilities(rows) @ v
    return [np.ascontiguousarray(y.transpose(permutation(STANDARD, given.output_layout)))]


ATTENTION = register(
    Operator(
        name="Attention",
        summary="softmax(scale * query @ key^T, with biases and masks) @ value, without holding the scores",
        inputs=(
            *(Operand("query"), Operand("key"), Operand("value")),
            Operand("bias", optional=True),
            Operand("mask", BOOL, optional=True),
            Operand("second_bias", optional=True),
        ),
        outputs=(Operand("y"),),
        attributes=tuple(Attribute(name, default) for name, default in Settings()._asdict().items()),
        chips=ascend.CHIPS,
        chip_nodes=ascend.chip_nodes,
        infer=infer,
        body=body,
        compute=compute,
        min_opset=11,
        built_in=True,
        in_cann=False,
        cases=(
            Case([(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), (2, 1, 1, 5)], {"scale": 0.5}),
            Case(
                [(1, 5, 4, 4), (1, 6, 2, 4), (1, 2, 6, 4), (4, 5, 6), (5, 6), (6,)],
                {
                    **dict.fromkeys(("query_layout", "key_layout", "output_layout"), "BSND"),
                    **{"heads_per_key": 2, "softcap": 2.0, "mask_value": -3.0, "causal": "bottom_right"},
                },
            ),
        ),
    )
)
