"""The record that defines a fused operator."""
