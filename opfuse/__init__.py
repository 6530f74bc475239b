"""Fuse ONNX graphs into Ascend's operators, and run them in ONNX Runtime."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from opfuse import moved
from opfuse.errors import CheckFailedError, OpfuseError

if TYPE_CHECKING:
    from opfuse import ops, plugins, testing
    from opfuse.ascend.checking import check_atc
    from opfuse.ascend.twin import twin
    from opfuse.deployment import atc_verdicts, export_atc
    from opfuse.gradients import grad
    from opfuse.optimizer import Result, expand, optimize
    from opfuse.plugins import load_plugin
    from opfuse.profiling import profile
    from opfuse.runtime.library import library_path
    from opfuse.runtime.session import InferenceSession
    from opfuse.scoring import score
    from opfuse.sharding.checking import verify_shards
    from opfuse.sharding.job import shard
    from opfuse.sharding.session import ShardedSession
    from opfuse.verification import verify

    __version__: str

__all__ = [
    "CheckFailedError",
    "InferenceSession",
    "OpfuseError",
    "Result",
    "ShardedSession",
    "atc_verdicts",
    "check_atc",
    "expand",
    "export_atc",
    "grad",
    "library_path",
    "load_plugin",
    "ops",
    "optimize",
    "plugins",
    "profile",
    "score",
    "shard",
    "testing",
    "twin",
    "verify",
    "verify_shards",
]

sys.meta_path.append(moved.Finder())

# Importing onnx takes a second, which `opfuse --help` should not pay.
_HOMES = {
    "InferenceSession": "opfuse.runtime.session",
    "Result": "opfuse.optimizer",
    "ShardedSession": "opfuse.sharding.session",
    "check_atc": "opfuse.ascend.checking",
    "expand": "opfuse.optimizer",
    "atc_verdicts": "opfuse.deployment",
    "export_atc": "opfuse.deployment",
    "grad": "opfuse.gradients",
    "library_path": "opfuse.runtime.library",
    "load_plugin": "opfuse.plugins",
    "optimize": "opfuse.optimizer",
    "profile": "opfuse.profiling",
    "score": "opfuse.scoring",
    "shard": "opfuse.sharding.job",
    "twin": "opfuse.ascend.twin",
    "verify": "opfuse.verification",
    "verify_shards": "opfuse.sharding.checking",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("opfuse")
        if name in ("ops", "plugins", "testing", "torch"):
            return importlib.import_module(f"opfuse.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'opfuse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
