"""Running fused models in ONNX Runtime."""
