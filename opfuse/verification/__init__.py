"""Checks a fused model against its original by running both."""

from opfuse.verification.comparison import Tolerance
from opfuse.verification.verifier import verify, verify_rewrite

__all__ = ["Tolerance", "verify", "verify_rewrite"]
