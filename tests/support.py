"""Helpers shared by the tests. Expected values come from the unfused graph or from float64 NumPy."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

import opfuse
from opfuse.core.io import protos
from opfuse.models.text import from_text

BACKENDS = ("native", "python", "portable")
BF16 = ml_dtypes.bfloat16
FLOATS = (np.float32, np.float16, BF16)
TYPE_NAMES = {
    np.float32: "float",
    np.float16: "float16",
    BF16: "bfloat16",
    np.int64: "int64",
    np.int32: "int32",
}

model = from_text


def normal(*shape, dtype=np.float32, seed=None):
    seed = [len(shape), *shape] if seed is None else seed
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def labels(classes, *shape, dtype=np.int64):
    return np.random.default_rng(classes).integers(0, classes, shape).astype(dtype)


def run_stock(proto, feed):
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else str(proto)
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feed)


def operators(proto):
    """Node counts by op type, in every graph but not in function bodies."""
    return Counter(node.op_type for graph in protos.graphs(proto) for node in graph.node)


def fused_nodes(proto):
    return [node for graph in protos.graphs(proto) for node in graph.node if node.domain == "ai.opfuse"]


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def assert_close(got, want, tolerance=1e-5):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    np.testing.assert_allclose(
        got.astype(np.float64), want.astype(np.float64), rtol=tolerance, atol=tolerance
    )


def assert_same(original, fused, *feeds, tolerance=1e-5):
    """The fused model is valid, and gives the original's outputs on every back end and in stock ONNX Runtime."""
    assert feeds
    onnx.checker.check_model(fused)
    sessions = [opfuse.InferenceSession(fused, backend=backend) for backend in ("native", "python")]
    sessions.append(
        onnxruntime.InferenceSession(fused.SerializeToString(), providers=["CPUExecutionProvider"])
    )
    for feed in feeds:
        expected = run_stock(original, feed)
        for session in sessions:
            for got, want in zip(session.run(None, feed), expected, strict=True):
                assert_close(got, want, tolerance)


def fuse(original, *feeds, tolerance=1e-5, **options):
    """Optimise, check the result against the original, and return it."""
    result = opfuse.optimize(original, verify=False, **options)
    assert_same(original, result.model, *feeds, tolerance=tolerance)
    return result


def declined(original, skip=(), **options):
    """Check that no pattern was fused or changed anything, and return the reasons. What is left may be a chain."""
    result = opfuse.optimize(original, verify=False, skip=["elementwise", *skip], **options)
    assert not result.report.fused
    assert operators(result.model) == operators(original)
    return " | ".join(miss.reason for miss in result.report.declined)


def single_node(op_type, inputs, outputs, opset=18, **attrs):
    """A hand-written fused node with no function and no sizes, so that only the back end can check it."""
    names = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]

    def info(name, dtype, rank):
        return onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), rank
        )

    feed = {name: array for name, array in zip(names, inputs, strict=True) if name}
    results = [f"out{index}" for index in range(len(outputs))]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, results, domain="ai.opfuse", **attrs)],
        "single",
        [info(name, array.dtype, [None] * array.ndim) for name, array in feed.items()],
        [info(name, dtype, None) for name, dtype in zip(results, outputs, strict=True)],
    )
    imports = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("ai.opfuse", 1)]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), feed


def session_options(threads=0):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return options


def run_node(backend, op_type, inputs, outputs, threads=0, **attrs):
    """Run one fused node. The back end `library` is the native one with none of opfuse's Python checks."""
    proto, feed = single_node(op_type, inputs, outputs, **attrs)
    options = session_options(threads)
    if backend == "library":
        options.register_custom_ops_library(opfuse.library_path())
        return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)
    return opfuse.InferenceSession(proto, options, backend).run(None, feed)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def affine_model(**weights):
    """The smallest model with one Scale site."""
    return model(
        "(float[N, 3, 4] x) => (float[N, 3, 4] y) { p = Mul(x, s) y = Add(p, b) }",
        **{"s": normal(3, 1), "b": normal(3, 1, seed=1), **weights},
    )


def torch_gradients(function, *arrays):
    """The gradients of the result's sum, from PyTorch in float64, in the arrays' dtypes."""
    import torch

    tensors = [torch.from_numpy(np.array(each, np.float64)).requires_grad_() for each in arrays]
    gradients = torch.autograd.grad(function(*tensors).sum(), tensors)
    return [gradient.numpy().astype(array.dtype) for gradient, array in zip(gradients, arrays, strict=True)]


def require_isolation():
    """The kernel may add idle tunnel devices to a namespace, so only those that are up count."""
    links = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True).splitlines()
    assert [line.split()[0] for line in links] == ["lo"], "run these tests through tests/isolated.sh"


def mpiexec(*arguments):
    """A job that hangs fails by its timeout."""
    command = [Path(sys.executable).with_name("mpiexec"), *arguments]
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=90, stdin=subprocess.DEVNULL
    )
