"""Checks a fused model against its original by running both."""

from opfuse.verification.whole_model import verify

__all__ = ["verify"]
