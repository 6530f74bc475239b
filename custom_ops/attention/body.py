"""Attention in standard nodes, in float32."""

import math
from typing import Any

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import FLOAT32, dtype_of
from opfuse.custom_ops.attention.settings import STANDARD, Settings, permutation


def transposed(b: Builder, x: ir.Value, source: str, target: str) -> ir.Value:
    return x if source == target else b.Transpose(x, perm=permutation(source, target))


def _size(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    return b.Gather(b.Shape(x), b.constant(axis))


def _positions(b: Builder, count: ir.Value) -> ir.Value:
    return b.Range(b.constant(0), count, b.constant(1))


def _with_all_heads(b: Builder, x: ir.Value, layout: str, heads_per_key: int) -> ir.Value:
    """A Gather, since a Reshape would misread a size of 0 in older opsets."""
    if heads_per_key == 1:
        return x
    axis = layout.index("N")
    heads = _positions(b, b.Mul(_size(b, x, axis), heads_per_key))
    return b.Gather(x, b.Div(heads, heads_per_key), axis=axis)


def _causal_bias(b: Builder, scores: ir.Value, corner: str) -> ir.Value:
    queries, keys = _size(b, scores, 2), _size(b, scores, 3)
    last_seen = b.unsqueeze(_positions(b, queries), [1])
    if corner == "bottom_right":
        last_seen = b.Add(last_seen, b.Sub(keys, queries))
    return b.Where(b.Greater(_positions(b, keys), last_seen), b.like(-math.inf, scores), 0.0)


def body(
    b: Builder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    bias: ir.Value | None,
    mask: ir.Value | None,
    second_bias: ir.Value | None,
    **attributes: Any,
) -> list[ir.Value]:
    given = Settings(**attributes)
    q = transposed(b, b.cast(query, FLOAT32), given.query_layout, STANDARD)
    k = _with_all_heads(b, b.cast(key, FLOAT32), given.key_layout, given.heads_per_key)
    v = _with_all_heads(b, b.cast(value, FLOAT32), given.value_layout, given.heads_per_key)
    scores = b.MatMul(q, transposed(b, k, given.key_layout, "BNDS"))
    if given.scale != 1:
        scores = b.Mul(scores, given.scale)
    if given.softcap:
        scores = b.Mul(b.Tanh(b.Div(scores, given.softcap)), given.softcap)
    if bias is not None:
        scores = b.Add(scores, b.cast(bias, FLOAT32))
    if mask is not None:
        scores = b.Where(mask, scores, given.mask_value)
    if second_bias is not None:
        scores = b.Add(scores, b.cast(second_bias, FLOAT32))
    if given.causal != "none":
        scores = b.Add(scores, _causal_bias(b, scores, given.causal))
    weights = b.Softmax(scores, axis=3)
    if given.nan_to_zero:
        weights = b.Where(b.IsNaN(weights), 0.0, weights)
    y = b.MatMul(weights, transposed(b, v, given.value_layout, STANDARD))
    return [b.cast(transposed(b, y, STANDARD, given.output_layout), dtype_of(query))]
