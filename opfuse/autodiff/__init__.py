"""Reverse-mode differentiation of a graph. Each module of `rules` covers one family of standard operators."""

from opfuse.autodiff.backward import add_gradients

__all__ = ["add_gradients"]
