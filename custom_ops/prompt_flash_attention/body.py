"""PromptFlashAttention in standard nodes, in float32."""

import math
from typing import Any

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.facts import BOOL, FLOAT32, dtype_of, facts_of
from opfuse.custom_ops.prompt_flash_attention.settings import BAND, FULL_MASK, TOP_LEFT, Settings

_SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]


def _heads_first(b: Builder, x: ir.Value, heads: int, given: Settings) -> ir.Value:
    x = b.cast(x, FLOAT32)
    if given.input_layout == "BSH":
        x = b.Reshape(x, b.constant([0, 0, heads, -1]))
    if not given.input_layout.startswith("BNSD"):
        x = b.Transpose(x, perm=_SWAP_HEADS_AND_SEQUENCE)
    if heads == given.num_heads:
        return x
    return b.Gather(
        x, b.constant([head * heads // given.num_heads for head in range(given.num_heads)]), axis=1
    )


def _unpadded(b: Builder, x: ir.Value, lengths: ir.Value) -> ir.Value:
    return b.Slice(x, b.constant([0, 0]), lengths, b.constant([-2, -1]))


def _hidden(b: Builder, mask: ir.Value, lengths: ir.Value, given: Settings) -> ir.Value:
    mode = given.sparse_mode
    queries, keys = (b.Gather(lengths, b.constant(axis)) for axis in (0, 1))
    rows, columns = (b.Range(b.constant(0), count, b.constant(1)) for count in (queries, keys))
    if mode > TOP_LEFT:
        rows = b.Add(rows, b.Sub(keys, queries))
    distance = b.Sub(columns, b.unsqueeze(rows, [1]))
    if TOP_LEFT <= mode < BAND:
        return b.Greater(distance, 0)
    outside_band = b.Or(b.Less(distance, -given.pre_tokens), b.Greater(distance, given.next_tokens))
    if mode == BAND:
        return outside_band
    hidden = _unpadded(b, b.cast(b.unsqueeze(mask, [1]) if facts_of(mask).rank == 3 else mask, BOOL), lengths)
    return hidden if mode == FULL_MASK else b.Or(hidden, outside_band)


def body(
    b: Builder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    shift: ir.Value | None,
    mask: ir.Value | None,
    *_: None,
    **attributes: Any,
) -> list[ir.Value]:
    given = Settings(**attributes)
    q = _heads_first(b, query, given.num_heads, given)
    k, v = (_heads_first(b, x, given.key_heads, given) for x in (key, value))
    scores = b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), given.scale_value)
    lengths = b.Gather(b.Shape(scores), b.constant([2, 3]))
    if shift is not None:
        scores = b.Add(scores, _unpadded(b, b.cast(shift, FLOAT32), lengths))
    if mask is None:
        weights = b.Softmax(scores, axis=3)
    else:
        hidden = _hidden(b, mask, lengths, given)
        weights = b.Softmax(b.Where(hidden, b.like(-math.inf, scores), scores), axis=3)
        weights = b.Where(hidden, b.like(0, weights), weights)  # a row that is hidden throughout is NaN
    y = b.MatMul(weights, v)
    if given.input_layout != "BNSD":
        y = b.Transpose(y, perm=_SWAP_HEADS_AND_SEQUENCE)
    if given.input_layout == "BSH":
        y = b.Reshape(y, b.Shape(query))
    return [b.cast(y, dtype_of(query))]
