"""Dense, normalising and recurrent layers, and Huawei's own nodes."""

import math

import numpy as np
import onnx_ir as ir

from opfuse.ascend.quirks.definition import (
    DECLARE_SHAPES,
    Mended,
    first,
    has_input,
    limit,
    quirk,
    rank,
    rebuilt,
)
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, dtype_of, shape_of
from opfuse.core.patterns.settings import setting

_USUAL_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_UNROLL = "export the cell's arithmetic step by step"


@quirk(
    "Gemm",
    lambda node: setting(node, "alpha") != 1 and not has_input(node, 2),
    "the plugin drops alpha when there is no C",
    DECLARE_SHAPES,
)
def _with_zero_addend(node: ir.Node, b: Builder) -> Mended:
    dtype = dtype_of(first(node)) or dtype_of(graphs.operand(node, 1))
    if dtype is None:
        return None
    return rebuilt(node, b, [*node.inputs[:2], b.constant([0], dtype)], beta=None)


@quirk(
    "LayerNormalization",
    lambda node: not has_input(node, 2) and dtype_of(graphs.operand(node, 1)) != FLOAT32,
    "the plugin makes up a float32 bias, whatever the input's type",
    "give the node a bias of zeros",
)
def _with_zero_bias(node: ir.Node, b: Builder) -> Mended:
    scale = graphs.operand(node, 1)
    if dtype_of(scale) is None:
        return None
    if (sizes := dims.as_ints(shape_of(scale))) is not None:
        bias = b.constant(np.zeros(sizes), dtype_of(scale))
    else:
        bias = b.Expand(b.like(0, scale), b.Shape(scale))
    return rebuilt(node, b, [first(node), scale, bias])


@quirk(
    "LRN",
    lambda node: node.attributes.get_int("size", 1) % 2 == 0,
    "the plugin shortens a window of even size",
    "use an odd size",
)
def _pooled_squares(node: ir.Node, b: Builder) -> Mended:
    dtype, window = dtype_of(first(node)), setting(node, "size")
    if dtype not in FLOAT_TYPES or rank(node) != 4:
        return None
    x = b.cast(first(node), FLOAT32)
    squares = b.unsqueeze(b.Mul(x, x), [1])
    pads = [(window - 1) // 2, 0, 0, window // 2, 0, 0]
    mean = b.squeeze(b.AveragePool(squares, kernel_shape=[window, 1, 1], pads=pads, count_include_pad=1), [1])
    base = b.Add(b.Mul(mean, setting(node, "alpha")), setting(node, "bias"))
    return b.cast(b.Div(x, b.Pow(base, setting(node, "beta"))), dtype)


@quirk("GRU LSTM", lambda node: setting(node, "layout"), "the plugin drops layout", "put the time axis first")
def _time_first(node: ir.Node, b: Builder) -> Mended:
    def swapped(value: ir.Value) -> ir.Value:
        return b.Transpose(value, perm=[1, 0, 2])

    inputs = list(node.inputs)
    for place in 0, 5, 6:  # the sequence and the initial states
        if has_input(node, place):
            inputs[place] = swapped(graphs.operand(node, place))
    sequence, *states = rebuilt(node, b, inputs, layout=None)
    return [b.Transpose(sequence, perm=[2, 0, 1, 3]), *map(swapped, states)]


def _has_unusual_cell(node: ir.Node) -> bool:
    usual = _USUAL_ACTIVATIONS[node.op_type]
    given = [name.lower() for name in setting(node, "activations") or usual]
    return given not in (usual, usual * 2) or "clip" in node.attributes or bool(setting(node, "input_forget"))


limit("GRU LSTM", _has_unusual_cell, "the plugin drops activations, clip and input_forget", _UNROLL)
limit(
    "GRU",
    lambda node: setting(node, "linear_before_reset"),
    "the plugin drops linear_before_reset",
    f"compare the chip's results with the original's, or {_UNROLL}",
)
limit(
    "BatchNormalization",
    lambda node: setting(node, "training_mode"),
    "the plugin drops momentum, and older ones training_mode too",
    "export the model in evaluation mode",
)
limit(
    "NPUPromptFlashAttention",
    lambda node: "num_heads" not in node.attributes or "input_layout" not in node.attributes,
    "the plugin needs num_heads and input_layout",
    "write both",
)
limit(
    "NPURotaryPositionEmbedding",
    lambda node: "mode" not in node.attributes,
    "the plugin needs mode",
    "write it",
)
limit(
    "NPUAddRmsNorm NPURmsNorm",
    lambda node: not math.isclose(node.attributes.get_float("epsilon", 1e-6), 1e-6, rel_tol=1e-6),
    "the plugin's epsilon is always 1e-6",
    "write the norm with standard nodes",
)
