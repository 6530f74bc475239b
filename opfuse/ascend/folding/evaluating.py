"""The results of a node whose inputs are all stored tensors."""

import contextlib
import math
import warnings
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx import helper

from opfuse.core.building import weights
from opfuse.core.graph import dims
from opfuse.core.graph.facts import LABEL_TYPES, Array, facts_of
from opfuse.core.inference.call import GIVE_UP, Call, NotKnownError
from opfuse.core.inference.evaluation import evaluate
from opfuse.core.inference.shapes import RESHAPES

# What inference does not evaluate, and ONNX's reference implementation computes as runtimes do.
_BY_REFERENCE = {
    *("Sin", "Cos", "Tan", "Tanh", "Exp", "Log", "Pow", "Erf", "Sigmoid", "Softplus", "Relu", "Softmax"),
    *("Sign", "Round", "Clip", "Sum", "Mean", "Mod", "Xor", "IsNaN", "IsInf", "MatMul", "Gemm", "Einsum"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"),
    *("ReduceSumSquare", "CumSum", "ArgMax", "ArgMin", "LayerNormalization", "NonZero", "Range"),
    *("Tile", "Trilu", "EyeLike", "OneHot", "Pad", "Resize", "DepthToSpace", "SpaceToDepth"),
    *("GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"),
}
# The reference has only the later meaning of these.
_FIRST_OPSET = {"Softmax": 13, "Resize": 11}
_OLDEST_OPSET = 7


def result_size(value: ir.Value, inputs: Sequence[ir.TensorProtocol | None]) -> int | None:
    """The most elements that the value can have."""
    size, node = dims.static_size(facts_of(value).shape), value.producer()
    given = [tensor for tensor in inputs if tensor is not None]
    if size is not None or node is None:
        return size
    if node.op_type == "NonZero":
        return given[0].size * len(given[0].shape)
    if node.op_type == "Range":
        with contextlib.suppress(*GIVE_UP):
            start, end, step = (tensor.numpy().item() for tensor in given)
            return max(0, math.ceil((end - start) / step))
    return None


def forward_cuts(node: ir.Node) -> dict[int, tuple[int, int, int]]:
    """A Slice's start, end and step by axis. Where the axis has a size, they count from its start."""
    call, cuts = Call.of(node), {}
    for axis, start, end, step in call.slices():
        if not isinstance(start, int) or not isinstance(end, int) or step < 1 or axis in cuts:
            raise NotKnownError
        size = call.shape()[axis]
        cuts[axis] = slice(start, end, step).indices(size) if isinstance(size, int) else (start, end, step)
    return cuts


def rearranged(node: ir.Node, inputs: Sequence[ir.TensorProtocol | None]) -> list[ir.TensorProtocol] | None:
    """The results, without reading the data, if the node only moves whole runs of it."""
    call, data = Call.of(node), inputs[0]
    shapes = [dims.as_ints(facts_of(value).shape) for value in node.outputs]
    known = [shape for shape in shapes if shape is not None]
    if data is None or len(known) < len(shapes) or data.dtype.is_string() or data.dtype.bitwidth < 8:
        return None
    if not data.size or not all(map(math.prod, known)):
        return None
    match node.op_type:
        case op_type if op_type in RESHAPES:
            return [weights.reshaped(data, known[0])]
        case "Transpose" if len(data.shape) == 2 and list(call.attribute("perm", [1, 0])) == [1, 0]:
            return [weights.transposed(data)]
        case "Concat":
            parts = [tensor for tensor in inputs if tensor is not None and tensor.size]
            return [weights.concatenated(parts, call.axis(0, len(data.shape)))]
        case "Split":
            axis = call.axis(0, len(data.shape))
            ends = np.cumsum([shape[axis] for shape in known]).tolist()
            return [weights.sliced(data, axis, range(*span)) for span in zip([0, *ends], ends, strict=False)]
        case "Slice" if all(step == 1 for *_, step in call.slices()):
            for axis, (start, end, _) in forward_cuts(node).items():
                data = weights.sliced(data, axis, range(start, end))
            return [data]
    return None


def _by_reference(node: ir.Node, arrays: Sequence[Array | None], opset: int) -> list[Array] | None:
    if node.op_type == "Cast" and arrays[0] is not None and facts_of(node.outputs[0]).dtype in LABEL_TYPES:
        # ONNX allows any result for a float that does not fit. T5 casts log(0), and then discards it.
        return [arrays[0]]
    if node.op_type not in _BY_REFERENCE or opset < _FIRST_OPSET.get(node.op_type, _OLDEST_OPSET):
        return None
    if node.op_type.startswith("Reduce") and arrays[0] is not None and not arrays[0].size:
        return None  # runtimes differ on what this gives
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models never need it

    names = ["" if array is None else f"input{index}" for index, array in enumerate(arrays)]
    feed = {name: array for name, array in zip(names, arrays, strict=True) if array is not None}
    # In float64 the result is rounded once, and does not depend on this processor's approximations.
    # Resize and Range work out their sizes in the dtype that they are given.
    widened = {"Resize": names[:1], "Range": []}.get(node.op_type, list(feed))
    feed.update({name: feed[name].astype(np.float64) for name in widened if feed[name].dtype.kind in "fV"})
    outputs = [f"output{index}" for index in range(len(node.outputs))]
    call = helper.make_node(node.op_type, names, outputs)
    call.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    untyped = helper.make_empty_tensor_value_info
    graph = helper.make_graph([call], "folded", list(map(untyped, feed)), list(map(untyped, outputs)))
    try:
        return list(map(np.asarray, ReferenceEvaluator(graph, {"": opset}).run(None, feed)))
    except (*GIVE_UP, RuntimeError, AssertionError, AttributeError):
        return None


def computed(
    node: ir.Node, inputs: Sequence[ir.TensorProtocol | None], opset: int
) -> list[ir.TensorProtocol] | None:
    """The results, unless they cannot be worked out or contradict the facts."""
    call, expected = Call.of(node), list(map(facts_of, node.outputs))
    dtypes = [facts.dtype for facts in (*call.inputs, *expected) if facts is not None]
    if not all(map(is_plain, dtypes)):
        return None
    arrays = [None if tensor is None else tensor.numpy() for tensor in inputs]
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        results: list[Array] | None
        try:
            results = [evaluate(call, arrays, facts, index) for index, facts in enumerate(expected)]
        except GIVE_UP:
            results = _by_reference(node, arrays, opset)
        if results is None or len(results) != len(expected):
            return None
        tensors: list[ir.TensorProtocol] = []
        for array, facts in zip(results, expected, strict=True):
            if facts.dtype is None or not dims.may_equal(facts.shape, array.shape):
                return None
            tensors.append(ir.Tensor(array.astype(facts.dtype.numpy(), order="C"), facts.dtype))
    return tensors


def is_plain(dtype: ir.DataType | None) -> bool:
    """Whether NumPy computes in this dtype as ONNX does."""
    return (
        dtype is not None
        and (dtype == ir.DataType.BFLOAT16 or dtype.numpy().kind in "biuf")
        and (dtype.bitwidth >= 16 or not dtype.is_floating_point())
    )
