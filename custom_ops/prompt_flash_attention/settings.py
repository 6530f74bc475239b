"""PromptFlashAttention's attributes."""

from typing import NamedTuple

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import Facts
from opfuse.core.operators.operator import require

# H is the heads and the head size in one axis. The last layout reads BNSD and writes BSND.
LAYOUTS = ("BSH", "BSND", "BNSD", "BNSD_BSND")
# The values of sparse_mode. A band goes from pre_tokens behind a query to next_tokens ahead of it.
MASK_IN_BAND, FULL_MASK, TOP_LEFT, BOTTOM_RIGHT, BAND = range(5)
# From TOP_LEFT on, the mask is a square of this side that is true above its diagonal.
TRIANGLE = 2048
# The values of inner_precise.
PRECISE, FAST, PRECISE_WITH_ZEROS = range(3)
ALL_TOKENS = 2**31 - 1


class Settings(NamedTuple):
    num_heads: int = 1
    scale_value: float = 1.0
    # Huawei's default, which lacks a digit of ALL_TOKENS.
    pre_tokens: int = 214748647
    next_tokens: int = 0
    input_layout: str = "BSH"
    num_key_value_heads: int = 0
    sparse_mode: int = MASK_IN_BAND
    inner_precise: int = FAST

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_heads

    @property
    def is_precise(self) -> bool:
        return self.inner_precise in (PRECISE, PRECISE_WITH_ZEROS)

    @property
    def zeroes_hidden_rows(self) -> bool:
        return self.inner_precise >= PRECISE_WITH_ZEROS

    def sizes(self, name: str, operand: Facts, heads: int) -> tuple[Dim, Dim, Dim]:
        """The batch, the sequence and the head size of an operand that must have this many heads."""
        layout = self.input_layout.removesuffix("_BSND")
        require(operand.rank in (None, len(layout)), f"{name} must have rank {len(layout)} in {layout}")
        size = dict(zip(layout, operand.shape or [dims.unknown() for _ in layout], strict=True))
        if layout == "BSH":
            size["D"] = dims.divide(size["H"], heads)
            fits = not isinstance(size["H"], int) or size["H"] % heads == 0
        else:
            fits = not dims.differ(size["N"], heads)
        require(fits, f"{name} is {dims.describe(operand.shape)}, which is not {heads} heads in {layout}")
        return size["B"], size["S"], size["D"]
