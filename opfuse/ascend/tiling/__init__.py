"""How each operator's work is cut up for a chip's cores and unified buffer (UB). Its record says how."""

from opfuse import plugins  # noqa: F401  (registers opfuse's own operators)
from opfuse.core.operators.operator import OPERATORS
from opfuse.hardware.tiling import Plan, Planner

PLANNERS: dict[str, Planner] = {
    name: operator.tiling for name, operator in OPERATORS.items() if operator.built_in and operator.tiling
}

__all__ = ["PLANNERS", "Plan"]
