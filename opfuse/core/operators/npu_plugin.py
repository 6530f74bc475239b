"""What a record says about the parser plugin that ATC itself has for its operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opfuse.chip_families import Family
from opfuse.core.graph.dims import Dim


@dataclass(frozen=True)
class Setting:
    """What is known of one call, beside its operands and attributes."""

    family: Family
    # The least and the most that a dimension can be, at the sizes that the model is compiled for.
    bounds: Callable[[Dim], tuple[int, int]]
    # The names of the operator's outputs that the model reads.
    read_outputs: frozenset[str]


@dataclass(frozen=True)
class NpuPlugin:
    # The type of the default-domain node that it parses.
    op_type: str
    # The attributes that it reads. It ignores all others.
    attributes: tuple[str, ...] = ()
    # (Builder, Setting, values) -> values, from one fused node that its plugin reads rightly and standard nodes
    # around it. It calls `require` where it cannot. Without it, the plugin reads every call rightly.
    nodes: Callable[..., Any] | None = None
