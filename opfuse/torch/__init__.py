"""opfuse's kernels as PyTorch operators, for CPU tensors. Needs `opfuse[torch]`.

They support autograd and `torch.compile`, and `torch.onnx.export` writes them as `ai.opfuse` nodes.
"""

from __future__ import annotations

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("opfuse.torch needs PyTorch: install opfuse with its `torch` extra") from error

from opfuse.torch.functional import cross_entropy, linear_cross_entropy, linear_token_statistics, scale
from opfuse.torch.hugging_face import patch
from opfuse.torch.statistics import TokenStatistics

__all__ = [
    "TokenStatistics",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_statistics",
    "patch",
    "scale",
]
