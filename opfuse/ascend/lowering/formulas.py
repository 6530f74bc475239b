"""Activations and norms in plain nodes, spelled as PyTorch exports them, which is what fusions look for."""

import math

import onnx_ir as ir

from opfuse.ascend.lowering.forms import NoFormError, Results, need_dtype, need_shape
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, facts_of

_LAYER_NORM_SINCE = 17


def erf_gelu(b: Builder, x: ir.Value) -> ir.Value:
    need_dtype(x)
    return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1)), 0.5)


def tanh_gelu(b: Builder, x: ir.Value) -> ir.Value:
    need_dtype(x)
    inner = b.Mul(b.Add(x, b.Mul(b.Pow(x, 3), 0.044715)), math.sqrt(2 / math.pi))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1))


def scaled(b: Builder, x: ir.Value, factor: float) -> ir.Value:
    if factor == 1:
        return x
    if not need_dtype(x).is_floating_point() and not factor.is_integer():
        raise NoFormError("it scales integers by a fraction")
    return b.Mul(x, factor)


def swish(b: Builder, x: ir.Value, alpha: float) -> ir.Value:
    return b.Mul(x, b.Sigmoid(scaled(b, x, alpha)))


def widened(b: Builder, x: ir.Value) -> ir.Value:
    """Runtimes keep a norm's sums in at least float32."""
    return x if need_dtype(x) == ir.DataType.DOUBLE else b.cast(x, FLOAT32)


def _axes_from(x: ir.Value, axis: int) -> list[int]:
    first = axis if axis < 0 else axis - len(need_shape(x))
    return list(range(first, 0))


def _mean(b: Builder, x: ir.Value, axes: list[int]) -> ir.Value:
    if b.opset < 11:  # no negative axes yet
        axes = [axis + len(need_shape(x)) for axis in axes]
    return b.reduce("ReduceMean", x, axes, keep=True)


def spelled_layer_norm(
    b: Builder, x: ir.Value, gamma: ir.Value, beta: ir.Value | None, axis: int, epsilon: float
) -> list[ir.Value]:
    """The result, the mean and the inverse deviation. Casts stay outside the nine nodes that ATC fuses."""
    axes, wide = _axes_from(x, axis), widened(b, x)
    dtype = need_dtype(wide)
    mean = _mean(b, wide, axes)
    centred = b.Sub(wide, mean)
    deviation = b.Sqrt(b.Add(_mean(b, b.Pow(centred, 2), axes), epsilon))
    y = b.Mul(b.Div(centred, deviation), b.cast(gamma, dtype))
    if beta is not None:
        y = b.Add(y, b.cast(beta, dtype))
    return [b.cast(y, need_dtype(gamma)), mean, b.Reciprocal(deviation)]


def layer_norm(b: Builder, x: ir.Value, gamma: ir.Value, beta: ir.Value | None, epsilon: float) -> ir.Value:
    """Over the last axis, as one node if the opset has it."""
    if b.opset >= _LAYER_NORM_SINCE:
        return b.LayerNormalization(x, gamma, beta, axis=-1, epsilon=epsilon)
    return spelled_layer_norm(b, x, gamma, beta, -1, epsilon)[0]


def rms_norm(b: Builder, x: ir.Value, gamma: ir.Value, axis: int, epsilon: float) -> list[ir.Value]:
    """The result, and the inverse of the root mean square."""
    wide = widened(b, x)
    inverse = b.Reciprocal(b.Sqrt(b.Add(_mean(b, b.Pow(wide, 2), _axes_from(x, axis)), epsilon)))
    return [b.Mul(b.cast(b.Mul(wide, inverse), need_dtype(gamma)), gamma), inverse]


def norm_node(b: Builder, node: ir.Node) -> Results:
    """LayerNormalization, RMSNormalization or SimplifiedLayerNormalization."""
    x, gamma = graphs.operand(node, 0), graphs.operand(node, 1)
    axis, epsilon = node.attributes.get_int("axis", -1), node.attributes.get_float("epsilon", 1e-5)
    stash = ir.DataType(node.attributes.get_int("stash_type", 1))
    if stash == ir.DataType.DOUBLE:
        x = b.cast(x, stash)
    if node.op_type != "LayerNormalization":
        y, *statistics = rms_norm(b, x, gamma, axis, epsilon)
    else:
        y, *statistics = spelled_layer_norm(b, x, gamma, graphs.optional_operand(node, 2), axis, epsilon)
    if facts_of(y).contradicts(facts_of(node.outputs[0])):
        raise NoFormError("its scale does not broadcast to its input")
    return [y, *(b.cast(each, stash) for each in statistics)]
