"""Elementwise operators, types and constants."""

import onnx_ir as ir

from opfuse.ascend.quirks.definition import (
    DECLARE_SHAPES,
    Mended,
    first,
    has_input,
    has_output,
    limit,
    numbers,
    opset,
    quirk,
    rebuilt,
    uses_output,
)
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import BFLOAT16, BOOL, FLOAT32, INT32, INT64, dtype_of
from opfuse.core.patterns.settings import setting

# A doc string, since it must outlast saving.
_SIGN_IS_MENDED = "The nodes that follow give this remainder the divisor's sign, whichever sign it has here."
_SELU_CONSTANTS = {"alpha": 1.6732632, "gamma": 1.050701}
_LAST_KNOWN_DTYPE = BFLOAT16
_WIDER_TYPE = "use a type of 8 bits or more that is not float8"


def _may_floor(node: ir.Node) -> bool:
    dtype = dtype_of(node.outputs[0])
    is_unsigned = dtype is not None and not dtype.is_signed()
    return not (setting(node, "fmod") or is_unsigned or node.doc_string == _SIGN_IS_MENDED)


@quirk("Mod", _may_floor, "the plugin gives a remainder the dividend's sign", "correct the sign after it")
def _floor_mod(node: ir.Node, b: Builder) -> Mended:
    """This form is right whether its Mod floors or truncates."""
    dtype, divisor = dtype_of(node.outputs[0]), graphs.operand(node, 1)
    remainder = b.Mod(first(node), divisor)
    b.nodes[-1].doc_string = _SIGN_IS_MENDED
    if dtype in (ir.DataType.INT8, ir.DataType.INT16):  # few kernels take these
        remainder, divisor = b.cast(remainder, INT32), b.cast(divisor, INT32)
    zero = b.like(0, divisor) if dtype_of(divisor) else b.Sub(divisor, divisor)
    signs_differ = b.Xor(b.Less(remainder, zero), b.Less(divisor, zero))
    is_truncated = b.And(signs_differ, b.Not(b.Equal(remainder, zero)))
    floored = b.Where(is_truncated, b.Add(remainder, divisor), remainder)
    return b.cast(floored, dtype) if dtype else floored


@quirk(
    "Clip",
    lambda node: opset(node) >= 11 and not has_input(node, 1) and not has_input(node, 2),
    "the plugin needs at least one bound",
    "remove the node",
)
def _clip_nothing(node: ir.Node, b: Builder) -> Mended:
    return first(node)


@quirk(
    "Clip",
    lambda node: opset(node) < 11 and dtype_of(first(node)) != FLOAT32,
    "below opset 11, the plugin's result is always float32",
    "export with opset 11 or later",
)
def _clip_in_own_type(node: ir.Node, b: Builder) -> Mended:
    x = first(node)
    if dtype_of(x) != ir.DataType.FLOAT16:
        return None
    return b.cast(rebuilt(node, b, [b.cast(x, FLOAT32)])[0], dtype_of(x))


@quirk(
    "IsInf",
    lambda node: not (setting(node, "detect_negative") and setting(node, "detect_positive")),
    "the plugin only detects both infinities together",
    DECLARE_SHAPES,
)
def _one_infinity(node: ir.Node, b: Builder) -> Mended:
    x = first(node)
    if dtype_of(x) is None:
        return None
    if setting(node, "detect_positive"):
        return b.And(b.IsInf(x), b.Greater(x, 0))
    if setting(node, "detect_negative"):
        return b.And(b.IsInf(x), b.Less(x, 0))
    return b.And(b.IsInf(x), b.constant(False, BOOL))


@quirk(
    "Selu",
    lambda node: any(abs(setting(node, name) - usual) > 1e-5 for name, usual in _SELU_CONSTANTS.items()),
    "the plugin takes only the default alpha and gamma",
    DECLARE_SHAPES,
)
def _scaled_elu(node: ir.Node, b: Builder) -> Mended:
    if dtype_of(first(node)) is None:
        return None
    return b.Mul(b.Elu(first(node), alpha=setting(node, "alpha")), setting(node, "gamma"))


@quirk(
    "Dropout",
    lambda node: has_input(node, 1) or has_input(node, 2) or has_output(node, 1),
    "Ascend's Dropout has no ratio, training mode or mask",
    "export the model in evaluation mode",
)
def _drop_nothing(node: ir.Node, b: Builder) -> Mended:
    x = first(node)
    if has_input(node, 2) and numbers(node.inputs[2]) != [False]:
        return None
    if not uses_output(node, 1):
        return x
    # Before opset 12, the mask outside training is not defined.
    return [x, b.Expand(b.constant(True, BOOL), b.Shape(x))] if opset(node) >= 12 else None


def _fills_from_typed_field(node: ir.Node) -> bool:
    value = node.attributes.get_tensor("value")
    if not isinstance(value, ir.serde.TensorProtoTensor) or value.raw.HasField("raw_data"):
        return False
    return value.dtype not in (FLOAT32, ir.DataType.DOUBLE, INT32, INT64)


@quirk(
    "ConstantOfShape",
    _fills_from_typed_field,
    "the plugin reads a value of this type only from raw_data",
    "store the value in raw_data",
)
def _fill_from_raw_data(node: ir.Node, b: Builder) -> Mended:
    return rebuilt(node, b, value=ir.Tensor(setting(node, "value").numpy()))


@quirk(
    "EyeLike",
    lambda node: "dtype" not in node.attributes and dtype_of(first(node)) != FLOAT32,
    "without dtype, the plugin's result is always float32",
    DECLARE_SHAPES,
)
def _typed_eye(node: ir.Node, b: Builder) -> Mended:
    dtype = dtype_of(first(node))
    return None if dtype is None else rebuilt(node, b, dtype=int(dtype))


@quirk(
    "Multinomial",
    lambda node: setting(node, "dtype") != INT32,
    "the plugin's samples are always int32",
    "draw int32 samples and cast them",
)
def _widened_samples(node: ir.Node, b: Builder) -> Mended:
    return b.Cast(rebuilt(node, b, dtype=None)[0], to=setting(node, "dtype"))


limit(
    "Multinomial",
    lambda node: setting(node, "sample_size") != 1,
    "the plugin draws one sample, whatever sample_size says",
    "use one node for each sample",
)
limit(
    "RandomUniform",
    lambda node: setting(node, "dtype") == ir.DataType.DOUBLE,
    "the plugin draws no float64 numbers",
    "draw float32 numbers",
)
limit(
    "Cast",
    lambda node: node.attributes.get_int("to", 0) > _LAST_KNOWN_DTYPE,
    "the plugin does not know the target type",
    _WIDER_TYPE,
)
limit(
    "Constant",
    lambda node: "value" not in node.attributes,
    "the parser reads only the attribute `value`",
    "store the constant as a tensor",
)
limit(
    "Constant",
    lambda node: "value" in node.attributes and setting(node, "value").dtype > _LAST_KNOWN_DTYPE,
    "the parser does not know the constant's type",
    _WIDER_TYPE,
)
limit(
    "SequenceEmpty",
    lambda node: setting(node, "dtype") not in (None, FLOAT32),
    "the plugin drops the sequence's dtype",
    "start the sequence with SequenceConstruct",
)
