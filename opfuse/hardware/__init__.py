"""Ascend's chips, and the targets that a model is fused for."""
