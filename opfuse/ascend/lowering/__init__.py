"""Rewrites a model in the operators, and the opset, that ATC's ONNX parser reads."""
