"""Where chips run PromptFlashAttention. A size that only a run tells passes an upper limit."""

from typing import Any

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import BFLOAT16, BOOL, FLOAT16, Facts
from opfuse.core.operators.operator import Family, require
from opfuse.custom_ops.prompt_flash_attention.settings import FAST, MASK_IN_BAND, Settings

LENGTHS = ("actual_seq_lengths", "actual_seq_lengths_kv")
QUANTISATION = ("deq_scale1", "quant_scale1", "deq_scale2", "quant_scale2", "quant_offset2")
ACLNN_TYPES = {"scale_value": "double", **dict.fromkeys(LENGTHS, "const aclIntArray*")}
CHIPS: dict[Family, dict[str, Any]] = {
    Family.A2: {"T": (FLOAT16, BFLOAT16)},
    Family.A3: {"T": (FLOAT16, BFLOAT16)},
    Family.INFERENCE: {"T": (FLOAT16,), "M": (BOOL,)},
}
# With the heads after the sequence, a token's heads must hold no more elements than this.
MAX_TOKEN_SIZE = 65534
_BLOCK = 16
_USE_AN_A2 = "an Atlas A2 or A3 has no such limit"


def _may_fit(size: Dim, limit: int) -> bool:
    return not dims.is_nonnegative(size - limit - 1)


def _at_most(size: Dim, limit: int, what: str, hint: str = "") -> None:
    require(
        _may_fit(size, limit),
        f"PromptFlashAttention takes at most {limit} {what}",
        hint,
    )


def _is_in_blocks(size: Dim) -> bool:
    return dims.divide(size, _BLOCK) * _BLOCK == size


def chip_limits(query: Facts, *_: Facts | None, **attributes: Any) -> None:
    given = Settings(**attributes)
    size = given.sizes("query", query, given.num_heads)[2]
    _at_most(given.num_heads, 256, "heads")
    _at_most(size, 512, "elements in a head")
    if given.input_layout in ("BSH", "BSND"):
        _at_most(given.num_heads * size, MAX_TOKEN_SIZE, f"elements for a token in {given.input_layout}")


def _on_a2(
    query: Facts, key: Facts, value: Facts, shift: Facts | None, *_: Facts | None, **attributes: Any
) -> None:
    given = Settings(**attributes)
    batch, queries, size = given.sizes("query", query, given.num_heads)
    _at_most(given.num_heads // given.key_heads, 64, "query heads for a key head")
    for length in queries, given.sizes("key", key, given.key_heads)[1]:
        _at_most(length, 20 * 2**20, "tokens")
    _at_most(batch, 65536, "sequences in a batch")
    if isinstance(size, int) and not _is_in_blocks(size):
        require(
            query.dtype != FLOAT16 or (shift is None and not given.is_precise),
            f"PromptFlashAttention is precise in float16 only if {_BLOCK} divides the head size, which is {size}",
            "export the model in bfloat16",
        )
        _at_most(batch, 128, f"sequences in a batch, unless {_BLOCK} divides the head size")


def _on_310p(
    query: Facts,
    key: Facts,
    value: Facts,
    shift: Facts | None,
    mask: Facts | None,
    *_: None,
    **attributes: Any,
) -> None:
    given = Settings(**attributes)
    batch, queries, _size = given.sizes("query", query, given.num_heads)
    keys = given.sizes("key", key, given.key_heads)[1]
    require(shift is None, "PromptFlashAttention takes no bias or additive mask (pse_shift)", _USE_AN_A2)
    require(given.key_heads == given.num_heads, "PromptFlashAttention takes no grouped heads", _USE_AN_A2)
    require(
        (given.sparse_mode, given.inner_precise) == (MASK_IN_BAND, FAST),
        "PromptFlashAttention takes only sparse_mode 0 and inner_precise 1",
    )
    require(
        _may_fit(queries, given.pre_tokens) and (given.next_tokens == 0 or _may_fit(keys, given.next_tokens)),
        "PromptFlashAttention needs a pre_tokens that covers the queries, and a next_tokens of 0 or all the keys",
    )
    _at_most(batch, 128, "sequences in a batch", _USE_AN_A2)
    for length in queries, keys:
        _at_most(length, 65535, "tokens", _USE_AN_A2)
    require(
        mask is None or (queries == keys and _is_in_blocks(keys)),
        f"PromptFlashAttention takes a mask only for as many queries as keys, in a multiple of {_BLOCK}",
        "fix the sequence at such a length with --dim",
    )


FAMILY_LIMITS = {Family.A2: _on_a2, Family.A3: _on_a2, Family.INFERENCE: _on_310p}
