"""Holds what inference claims about a model against runs in ONNX Runtime."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from opfuse.core.graph import dims
from opfuse.core.graph.facts import facts_of
from opfuse.core.inference import infer


def with_inputs(proto, shapes, constants=None):
    """A copy that declares these input shapes and nothing else, and has every value as an output."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    graph, constants = copy.graph, constants or {}
    inputs = [value for value in graph.input if value.name not in constants]
    for value in inputs:
        if value.name in shapes:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[value.name]))
    for field in ("input", "output", "value_info"):
        graph.ClearField(field)
    graph.input.extend(inputs)
    graph.output.extend(onnx.ValueInfoProto(name=name) for node in graph.node for name in node.output if name)
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return copy


def runner(proto):
    """A function from a feed to every value, or to None if the run fails. The session knows no input's shape."""
    tensors = [value.name for value in proto.graph.input if value.type.HasField("tensor_type")]
    bare = with_inputs(proto, dict.fromkeys(tensors))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = options.enable_mem_pattern = False
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(bare.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:
        return lambda feed: None

    def run(feed):
        try:
            return dict(
                zip((value.name for value in bare.graph.output), session.run(None, feed), strict=True)
            )
        except Exception:
            return None

    return run


def inferred(proto):
    loaded = ir.serde.deserialize_model(proto)
    infer(loaded)
    return {value.name: facts_of(value) for node in loaded.graph for value in node.outputs if value.name}


def contradictions(claims, values, sizes):
    """The claims that a run contradicts. An unknown may have any size, but the same one everywhere."""
    known = {dims.named(name): size for name, size in sizes.items()}

    def holds(claim, real):
        try:
            return dims.evaluate(claim, known.__getitem__) == real
        except KeyError:
            return known.setdefault(claim, real) == real and (real >= 0 or not dims.is_nonnegative(claim))

    def is_true(facts, array):
        # ONNX Runtime hands out the 8-bit floats as bytes.
        if (
            facts.dtype not in (None, ir.DataType.from_numpy(array.dtype))
            and "FLOAT8" not in facts.dtype.name
        ):
            return False
        if facts.shape is None:
            return True
        if facts.rank != array.ndim or not all(map(holds, facts.shape, array.shape)):
            return False
        if facts.elements is None or "FLOAT8" in facts.dtype.name:
            return True
        if array.dtype.kind == "f":
            return np.allclose(
                facts.elements, array, rtol=4 * np.finfo(array.dtype).eps, atol=0, equal_nan=True
            )
        return all(map(holds, facts.elements.ravel().tolist(), array.ravel().tolist()))

    return [
        f"{name} is claimed as {facts} holding {facts.elements}, and is {array.dtype}{list(array.shape)} for {sizes}"
        for name, facts in claims.items()
        if isinstance(array := values[name], np.ndarray) and not is_true(facts, array)
    ]


def check_run(proto, feed, values, random):
    """Contradictions with static, symbolic and partly symbolic inputs, whose small operands are constants or not."""
    arrays = {name: array for name, array in feed.items() if isinstance(array, np.ndarray)}
    arrays = {
        value.name: arrays[value.name] for value in proto.graph.input if value.type.HasField("tensor_type")
    }
    small = {
        name: array
        for name, array in arrays.items()
        if array.dtype != object and array.size <= 8 and array.ndim <= 1 + (array.dtype.kind == "i")
    }
    found = []
    for share, constants in itertools.product((0, 0.5, 1), ({}, small) if small else ({},)):
        sizes, shapes, by_size = {}, {}, random.random() < 0.5
        for name, array in arrays.items():
            shapes[name] = list(array.shape)
            for axis, size in enumerate(array.shape):
                if random.random() < share:
                    shapes[name][axis] = label = f"n{size}" if by_size else f"{name}_{axis}"
                    sizes[label] = size
        wrong = contradictions(inferred(with_inputs(proto, shapes, constants)), values, sizes)
        found += [f"{text}, from {shapes} and {constants}" for text in wrong[:1]]
    return found
