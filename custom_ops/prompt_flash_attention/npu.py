"""PromptFlashAttention as ATC's own plugin takes it: with both of pse_shift and atten_mask, or neither."""

from typing import Any

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.facts import BOOL, facts_of, known_shape
from opfuse.core.operators.npu_plugin import NpuPlugin, Setting
from opfuse.core.operators.operator import OPERATORS, Family, require
from opfuse.custom_ops.prompt_flash_attention.settings import ALL_TOKENS, FULL_MASK, TOP_LEFT, Settings

# The most elements in a pse_shift that is there only so that a mask can follow it: 64 MiB.
MAX_ZEROS = 2**25


def _per_score(
    b: Builder, filling: ir.Value, heads: int, query: ir.Value, key: ir.Value, axis: int
) -> ir.Value:
    """[1, heads, queries, keys], for operands whose sequence is on this axis."""
    lengths = [b.Gather(b.Shape(x), b.constant([axis])) for x in (query, key)]
    return b.Expand(filling, b.Concat(b.constant([1, heads]), *lengths, axis=0))


def _nodes(
    b: Builder,
    setting: Setting,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    shift: ir.Value | None,
    mask: ir.Value | None,
    *_: None,
    **attributes: Any,
) -> list[ir.Value]:
    given = Settings(**attributes)
    heads, axis = given.num_heads, given.input_layout.index("S")
    queries = given.sizes("query", facts_of(query), heads)[1]
    keys = given.sizes("key", facts_of(key), given.key_heads)[1]
    require(
        setting.bounds(dims.product(known_shape(query)) * keys)[0] > 0,
        "the batch or a sequence may be empty, for which PromptFlashAttention's result is not documented",
        "start its range at 1",
    )
    for term in shift, mask if given.sparse_mode < TOP_LEFT else None:
        require(
            term is None or dims.may_equal(known_shape(term)[-2:], (queries, keys)),
            "pse_shift or atten_mask is padded beyond the scores",
        )
    if mask is not None and shift is None:
        reason = "NPUPromptFlashAttention takes a mask only behind a pse_shift"
        require(setting.family is not Family.INFERENCE, f"{reason}, which a 310P refuses")
        require(
            setting.bounds(heads * queries * keys)[1] <= MAX_ZEROS,
            f"{reason}, and one of zeros may take over {MAX_ZEROS * 2 >> 20} MiB",
            "bound the sequence with --dim, or shorten it",
        )
        shift = _per_score(b, b.like(0, query), heads, query, key, axis)
    elif shift is not None and mask is None:
        mask = _per_score(b, b.constant(False, BOOL), 1, query, key, axis)
        given = given._replace(sparse_mode=FULL_MASK)
    # The plugin cuts integers to 32 bits.
    behind, ahead = (
        max(-ALL_TOKENS, min(each, ALL_TOKENS)) for each in (given.pre_tokens, given.next_tokens)
    )
    given = given._replace(pre_tokens=behind, next_tokens=ahead)
    return list(b.fused(OPERATORS["PromptFlashAttention"], query, key, value, shift, mask, **given._asdict()))


PLUGIN = NpuPlugin("NPUPromptFlashAttention", Settings._fields, _nodes)
