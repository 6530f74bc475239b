"""Attention on Ascend: PromptFlashAttention, with standard nodes that give its operands the forms it takes."""

import functools
import math
from typing import Any

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import FLOAT32, known_shape
from opfuse.core.operators.operator import Family, require
from opfuse.custom_ops.attention.body import transposed
from opfuse.custom_ops.attention.settings import STANDARD, Settings, permuted
from opfuse.custom_ops.prompt_flash_attention import PROMPT_FLASH_ATTENTION
from opfuse.custom_ops.prompt_flash_attention import settings as flash
from opfuse.custom_ops.prompt_flash_attention.ascend import MAX_TOKEN_SIZE

CHIPS = {family: {"T": types["T"]} for family, types in PROMPT_FLASH_ATTENTION.chips.items()}
_FIX_SIZES = "give equal sizes one name in the model's inputs, or fix them with --dim"
_ADD_THE_MASK = "add the mask to the scores instead, as a bias"


def _shape_as_scores(term: ir.Value) -> Shape:
    return (1, 1, 1, 1, *known_shape(term))[-4:]


def _check_shapes(q: Shape, k: Shape, v: Shape, heads_per_key: int, terms: list[Shape]) -> None:
    """Attention broadcasts its operands against each other, and the chip does not."""
    require(
        dims.as_ints([q[1], q[3], k[1], v[3]]),
        "PromptFlashAttention needs a fixed head count and head size",
        _FIX_SIZES,
    )
    require(v[3] == q[3], "PromptFlashAttention takes no value heads of another size than the query's")
    require(
        q[0] == k[0] == v[0] and k[1] == v[1] and dims.is_nonnegative(q[1] - k[1] * heads_per_key),
        "PromptFlashAttention needs one batch size for query, key and value, and a query head for each key head",
        _FIX_SIZES,
    )
    for term in terms:
        require(
            all(size in (1, own) or dims.differ(own, 1) for size, own in zip(term[:3], q, strict=False)),
            "a bias or mask may be larger than the query, which PromptFlashAttention does not broadcast",
            _FIX_SIZES,
        )


def _check_hidden_rows(given: Settings, family: Family, has_mask: bool, causal_may_hide_rows: bool) -> None:
    """A row with no visible key becomes zeros on an A2, and is unreliable on a 310P."""
    if not has_mask and not causal_may_hide_rows:
        return
    reason = "the mask may hide a whole row, for which"
    require(
        family is not Family.INFERENCE,
        f"{reason} PromptFlashAttention's result is unreliable",
        "export the model without that mask, or use an Atlas A2 or A3",
    )
    require(
        not has_mask or given.mask_value == -math.inf,
        f"{reason} the model averages the values, but PromptFlashAttention gives zeros",
        _ADD_THE_MASK,
    )
    require(
        given.nan_to_zero,
        f"{reason} the model gives NaN, but PromptFlashAttention gives zeros",
        _ADD_THE_MASK,
    )


def _length(b: Builder, x: ir.Value, layout: str) -> ir.Value:
    return b.Gather(b.Shape(x), b.constant(layout.index("S")))


def _above_diagonal(b: Builder, queries: ir.Value, keys: ir.Value, corner: str) -> ir.Value:
    rows, columns = (b.Range(b.constant(0), count, b.constant(1)) for count in (queries, keys))
    if corner == "bottom_right":
        rows = b.Add(rows, b.Sub(keys, queries))
    return b.Greater(columns, b.unsqueeze(rows, [1]))


def _layouts(given: Settings, token_size: dims.Dim) -> tuple[str, str]:
    """What the chip reads and writes, so that the fewest operands are transposed."""
    if given.output_layout != "BSND":
        return STANDARD, STANDARD
    layouts = [given.query_layout, given.key_layout, given.value_layout]
    fits = dims.is_nonnegative(MAX_TOKEN_SIZE - token_size)
    return "BSND" if fits and layouts.count("BSND") > layouts.count(STANDARD) else STANDARD, "BSND"


def chip_nodes(
    b: Builder,
    family: Family,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    bias: ir.Value | None,
    mask: ir.Value | None,
    second_bias: ir.Value | None,
    **attributes: Any,
) -> list[ir.Value]:
    given = Settings(**attributes)
    operands = (query, given.query_layout), (key, given.key_layout), (value, given.value_layout)
    q, k, v = (permuted(known_shape(x), layout, STANDARD) for x, layout in operands)
    require(not given.softcap, "PromptFlashAttention has no soft cap")
    require(math.isfinite(given.scale), "PromptFlashAttention needs a finite scale")
    require(
        bias is None or second_bias is None,
        "PromptFlashAttention takes one bias, and the sum of two would be rounded to 16 bits",
        "add the two to each other before they meet the scores",
    )
    bias = bias or second_bias
    terms = [_shape_as_scores(term) for term in (bias, mask) if term is not None]
    _check_shapes(q, k, v, given.heads_per_key, terms)
    is_short_of_keys = given.causal == "bottom_right" and not dims.is_nonnegative(k[2] - q[2])
    _check_hidden_rows(given, family, mask is not None, is_short_of_keys)

    # The chip's mask is true where a key is hidden. Only a row that it hides becomes zeros.
    hidden = [] if mask is None else [b.Not(mask)]
    if bias is not None and given.nan_to_zero:
        hidden.append(b.Equal(b.cast(bias, FLOAT32), -math.inf))
    require(
        all(_shape_as_scores(each)[1] == 1 for each in hidden),
        "whole rows may be hidden head by head, but PromptFlashAttention takes one mask for all heads",
    )
    queries, keys = _length(b, query, given.query_layout), _length(b, key, given.key_layout)
    precision = flash.PRECISE_WITH_ZEROS if hidden or is_short_of_keys else flash.PRECISE
    mode = flash.FULL_MASK if hidden else flash.MASK_IN_BAND
    if family is Family.INFERENCE:  # it has no other settings
        precision, mode = flash.FAST, flash.MASK_IN_BAND

    def spread(term: ir.Value, heads: dims.Dim) -> ir.Value:
        """The chip broadcasts over the batch alone."""
        if len(known_shape(term)) == 4 and known_shape(term)[1:] == (heads, q[2], k[2]):
            return term
        lengths = [b.unsqueeze(each, [0]) for each in (queries, keys)]
        return b.Expand(term, b.Concat(b.constant(dims.as_ints([1, heads]) or []), *lengths, axis=0))

    atten_mask = None
    if given.causal != "none" and not hidden and family is not Family.INFERENCE:
        side = b.constant(flash.TRIANGLE)
        atten_mask = _above_diagonal(b, side, side, "top_left")
        mode = flash.TOP_LEFT if given.causal == "top_left" else flash.BOTTOM_RIGHT
    elif given.causal != "none":
        hidden.append(_above_diagonal(b, queries, keys, given.causal))
    if hidden:
        atten_mask = spread(functools.reduce(b.Or, hidden), 1)

    read, written = _layouts(given, q[1] * q[3])
    [y] = b.fused(
        PROMPT_FLASH_ATTENTION,
        *(transposed(b, x, layout, read) for x, layout in operands),
        None if bias is None else spread(bias, q[1]),
        atten_mask,
        num_heads=q[1],
        scale_value=given.scale,
        pre_tokens=flash.ALL_TOKENS,
        next_tokens=flash.ALL_TOKENS,
        input_layout=read if read == written else f"{read}_{written}",
        num_key_value_heads=0 if k[1] == q[1] else k[1],
        sparse_mode=mode,
        inner_precise=precision,
    )
    return [transposed(b, y, written, given.output_layout)]
