"""Shape inference that claims only what holds in every run."""

from opfuse.core.inference import signals, windows  # noqa: F401  # they add their shape rules
from opfuse.core.inference.constants import constant_of, stored_tensor
from opfuse.core.inference.engine import infer, infer_new_node

__all__ = ["constant_of", "infer", "infer_new_node", "stored_tensor"]
