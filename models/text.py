"""Builds a model from ONNX's text syntax and NumPy weights."""

import numpy as np
import numpy.typing as npt
import onnx


def from_text(graph: str, opset: int = 18, **weights: npt.ArrayLike) -> onnx.ModelProto:
    """`graph` is like `(float[N] x) => (float[N] y) { y = Mul(x, w) }`; each keyword is an initializer."""
    imports = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(
        onnx.parser.parse_graph(f"main {graph}"),
        opset_imports=imports,
        ir_version=max(4, onnx.helper.find_min_ir_version_for(imports)),
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()
    )
    domains = {node.domain for node in model.graph.node} - {""}
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in sorted(domains))
    return model
