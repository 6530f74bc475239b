"""No chip has Elementwise. It stays in a chip's model wherever a kernel can be generated for its expression."""

import functools
from collections.abc import Callable

from opfuse.chip_families import Family
from opfuse.core import expressions
from opfuse.core.graph.facts import Facts
from opfuse.hardware import vector


def _limits(family: Family, *inputs: Facts, expression: str) -> None:
    vector.require_kernel(family, expressions.parse(expression), inputs)


FAMILY_LIMITS: dict[Family, Callable[..., None]] = {
    family: functools.partial(_limits, family) for family in vector.UNITS
}
