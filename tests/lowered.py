"""Checks on a model that was lowered for ATC."""

import numpy as np
import onnx
import onnxruntime

from opfuse.core import io
from opfuse.core.inference import infer


def run_plain(proto, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def after(step, proto, *arguments):
    """The model once the step has edited it, and the step's notes."""
    loaded = io.load(proto)
    infer(loaded)
    notes = step(loaded, *arguments)
    return io.serialize(loaded).to_proto(), notes


def assert_valid_and_gives(proto, feed, expected, tolerance=2e-5):
    onnx.checker.check_model(proto, full_check=True)
    for actual, wanted in zip(run_plain(proto, feed), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, strict=True)
