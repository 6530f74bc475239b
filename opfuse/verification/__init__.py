"""Checks a fused model against its original by running both."""

from opfuse.verification.verifier import verify, verify_rewrite

__all__ = ["verify", "verify_rewrite"]
