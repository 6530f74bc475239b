"""Huawei's PromptFlashAttention: `softmax(scale_value * query @ key^T + pse_shift, masked) @ value`.

It has no kernel and no pass. It is the form that Attention takes on a chip.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import BOOL, FLOAT32, FLOAT_TYPES, INT64, UINT8, Array, Facts
from opfuse.core.operators.operator import Attribute, Case, Operand, Operator, register, require
from opfuse.custom_ops.prompt_flash_attention import ascend, npu
from opfuse.custom_ops.prompt_flash_attention.body import body
from opfuse.custom_ops.prompt_flash_attention.settings import (
    BAND,
    FULL_MASK,
    LAYOUTS,
    MASK_IN_BAND,
    TOP_LEFT,
    TRIANGLE,
    Settings,
)

_LONGEST_EXAMPLE = 256


def _covers(given: Shape, batch: dims.Dim, *others: dims.Dim) -> bool:
    """Whether a mask or a bias may be [batch or 1, heads, queries, keys]. The last two may be padded."""
    if len(given) != 4 or (dims.differ(given[0], batch) and dims.differ(given[0], 1)):
        return False
    is_short = (dims.is_nonnegative(need - has - 1) for has, need in zip(given[2:], others[1:], strict=True))
    return not dims.differ(given[1], others[0]) and not any(is_short)


def _check_mask(mask: Facts | None, mode: int, batch: dims.Dim, queries: dims.Dim, keys: dims.Dim) -> None:
    require(mask is not None or mode == MASK_IN_BAND, f"sparse_mode {mode} needs an atten_mask")
    if mask is None or mask.shape is None:
        return
    shape = mask.shape
    require(2 <= len(shape) <= 4, f"atten_mask must have rank 2 to 4, not {len(shape)}")
    padded = (shape[0], 1, *shape[1:]) if len(shape) == 3 else (1, 1, *shape)[-4:]
    if mode >= TOP_LEFT:
        require(
            dims.may_equal(padded, (1, 1, TRIANGLE, TRIANGLE)),
            f"sparse_mode {mode} needs an atten_mask of [{TRIANGLE}, {TRIANGLE}], whatever the sequence",
        )
    else:
        require(
            _covers(padded, batch, 1, queries, keys),
            f"atten_mask must be [{batch} or 1, 1, {queries}, {keys}], not {dims.describe(shape)}",
        )


def infer(
    query: Facts,
    key: Facts,
    value: Facts,
    shift: Facts | None,
    mask: Facts | None,
    *_: None,
    **attributes: Any,
) -> list[Shape | None]:
    given = Settings(**attributes)
    heads, layout = given.num_heads, given.input_layout
    require(layout in LAYOUTS, f"input_layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    require(
        heads > 0 and given.key_heads > 0 and heads % given.key_heads == 0,
        "num_heads must be positive, and a multiple of num_key_value_heads",
    )
    require(MASK_IN_BAND <= given.sparse_mode <= BAND, f"sparse_mode must be 0 to 4, not {given.sparse_mode}")
    require(0 <= given.inner_precise <= 3, f"inner_precise must be 0 to 3, not {given.inner_precise}")
    batch, queries, size = given.sizes("query", query, heads)
    key_batch, keys, key_size = given.sizes("key", key, given.key_heads)
    require(
        dims.may_equal((batch, size), (key_batch, key_size)), "query and key must share batch and head size"
    )
    require(dims.may_equal(key.shape, value.shape), "key and value must have one shape")
    if shift is not None and shift.shape is not None:
        require(
            _covers(shift.shape, batch, heads, queries, keys),
            f"pse_shift must be [{batch} or 1, {heads}, {queries}, {keys}], not {dims.describe(shift.shape)}",
        )
    _check_mask(mask, given.sparse_mode, batch, queries, keys)
    return [(batch, queries, heads, size) if layout == "BNSD_BSND" else query.shape]


def _heads_first(x: Array, heads: int, layout: str) -> Array:
    if layout == "BSH":
        x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    wide = x.astype(np.float64)
    return wide if layout.startswith("BNSD") else wide.swapaxes(1, 2)


def _hidden(mask: Array, queries: int, keys: int, mode: int, behind: int, ahead: int) -> Array:
    """From sparse_mode 2 on, the mask is always the same triangle, so the mode alone says what is hidden."""
    distance = np.arange(keys) - np.arange(queries)[:, None]
    if mode > TOP_LEFT:
        distance -= keys - queries
    outside_band: Array = (distance < -behind) | (distance > ahead)
    if mode >= TOP_LEFT:
        return outside_band if mode == BAND else distance > 0
    given: Array = (mask[:, None] if mask.ndim == 3 else mask)[..., :queries, :keys] != 0
    return given if mode == FULL_MASK else given | outside_band


def compute(
    query: Array, key: Array, value: Array, shift: Array | None, mask: Array | None, *_: None, **given: Any
) -> list[Array]:
    """A row that is hidden throughout gives zeros. A chip promises that only with inner_precise 2 or 3."""
    heads, layout = given["num_heads"], given["input_layout"]
    key_heads = given["num_key_value_heads"] or heads
    q = _heads_first(query, heads, layout)
    k, v = (_heads_first(x, key_heads, layout).repeat(heads // key_heads, 1) for x in (key, value))
    queries, keys = q.shape[2], k.shape[2]
    scores = given["scale_value"] * q @ k.swapaxes(2, 3)
    if shift is not None:
        scores += shift[..., :queries, :keys].astype(np.float64)
    hidden = np.zeros((1, keys), bool)
    if mask is not None:
        hidden = _hidden(mask, queries, keys, given["sparse_mode"], given["pre_tokens"], given["next_tokens"])
    scores = np.where(hidden, -np.inf, scores)
    with np.errstate(invalid="ignore"):  # in a hidden row
        weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
    y = np.where(hidden.all(-1, keepdims=True), 0, weights / weights.sum(3, keepdims=True)) @ v
    y = y if layout == "BNSD" else y.swapaxes(1, 2)
    return [np.ascontiguousarray(y.reshape(query.shape) if layout == "BSH" else y).astype(query.dtype)]


def example(
    random: np.random.Generator, query: Array, key: Array, *others: Array | None, **attributes: Any
) -> tuple[list[Array | None], dict[str, Any]]:
    """Drawn afresh, since arrays that were shrunk need not suit the attributes or each other."""
    given, (_, shift, mask, *absent) = Settings(**attributes), others
    layout = given.input_layout.removesuffix("_BSND")
    queries, keys = (min(x.shape[layout.index("S")], _LONGEST_EXAMPLE) for x in (query, key))
    batch, size = len(query), query.shape[-1] // (given.num_heads if layout == "BSH" else 1)

    def operand(heads: int, length: int) -> Array:
        sizes = {"B": batch, "N": heads, "S": length, "D": size, "H": heads * size}
        return random.standard_normal([sizes[axis] for axis in layout]).astype(query.dtype)

    arrays = operand(given.num_heads, queries), operand(given.key_heads, keys), operand(given.key_heads, keys)
    scores = 1, given.num_heads, queries, keys
    if shift is not None:
        shift = random.standard_normal(scores).astype(query.dtype)
    elif mask is not None and given.is_precise:
        # msopst cannot leave it out before a mask. It forces high precision, so the fast mode gets none.
        shift = np.zeros(scores, query.dtype)
    if mask is not None and given.sparse_mode >= TOP_LEFT:
        mask = (~np.tri(TRIANGLE, dtype=bool)).astype(mask.dtype)
    elif mask is not None:
        hidden = random.random((batch, 1, queries, keys)) < 0.5
        hidden[..., 0] = False
        hidden[..., 1:2, :] |= given.zeroes_hidden_rows
        mask = hidden.astype(mask.dtype)
    return [*arrays, shift, mask, *absent], attributes


PROMPT_FLASH_ATTENTION = register(
    Operator(
        name="PromptFlashAttention",
        summary="softmax(scale_value * query @ key^T + pse_shift, masked) @ value: Attention's form on a chip",
        inputs=(
            *(Operand("query"), Operand("key"), Operand("value")),
            Operand("pse_shift", optional=True),
            Operand("atten_mask", "M", optional=True),
            *(Operand(name, INT64, optional=True, chip_only=True) for name in ascend.LENGTHS),
            *(Operand(name, FLOAT32, optional=True, chip_only=True) for name in ascend.QUANTISATION),
        ),
        outputs=(Operand("attention_out"),),
        attributes=tuple(
            Attribute(name, default, required=name == "num_heads")
            for name, default in Settings()._asdict().items()
        ),
        types={"T": FLOAT_TYPES, "M": (BOOL, ir.DataType.INT8, UINT8)},
        chips=ascend.CHIPS,
        chip_limits=ascend.chip_limits,
        family_limits=ascend.FAMILY_LIMITS,
        has_graph_prototype=True,
        npu_plugin=npu.PLUGIN,
        aclnn_name="aclnnPromptFlashAttentionV3",
        aclnn_types=ascend.ACLNN_TYPES,
        infer=infer,
        body=body,
        compute=compute,
        example=example,
        min_opset=11,
        built_in=True,
        has_kernel=False,
        cases=(
            Case(
                [(2, 3, 4, 2), (2, 4, 2, 2), (2, 4, 2, 2), (1, 4, 3, 4), (3, 4)],
                {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BSND", "next_tokens": 1},
            ),
        ),
    )
)
