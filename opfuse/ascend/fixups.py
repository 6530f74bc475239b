"""Equivalent forms for what ATC's ONNX parser would misread."""

import math
import re

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from opfuse.core.building.builder import WIDENED, Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, dtype_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import interface
from opfuse.core.io import protos
from opfuse.core.io.saving import MAX_INLINE_BYTES
from opfuse.core.patterns import Match, Op, Var, op
from opfuse.core.patterns.views import scalar
from opfuse.core.rules import Declined, Replacement, Rule
from opfuse.core.rules.bodies import DTYPE_ON_CHIPS
from opfuse.core.rules.driver import Driver
from opfuse.errors import OpfuseError

_SIGN_IS_MENDED = "opfuse.sign_is_mended"
# In --input_shape, `;` ends an input, `~` and `-1` select ranges, and outer white space is dropped.
_MISREAD_IN_NAMES = re.compile(r"[;~\x00-\x1f]|-(?=1)|^\s|\s$")
_CONSTANT_FORMS = {
    "value_float": onnx.TensorProto.FLOAT,
    "value_int": onnx.TensorProto.INT64,
    "value_string": onnx.TensorProto.STRING,
}


def _floor_mod(match: Match, b: Builder) -> Replacement | Declined:
    """ATC's Mod takes the dividend's sign, and ONNX's the divisor's. This form is right with either."""
    node, dtype = match.root, dtype_of(match.root.outputs[0])
    if node.attributes.get_int("fmod") or node.meta.get(_SIGN_IS_MENDED) or (dtype and not dtype.is_signed()):
        return Declined("the two agree")
    divisor = graphs.operand(node, 1)
    remainder = b.Mod(graphs.operand(node, 0), divisor)
    b.nodes[-1].meta[_SIGN_IS_MENDED] = True
    if dtype in (ir.DataType.INT8, ir.DataType.INT16):  # few kernels take these
        remainder, divisor = b.cast(remainder, ir.DataType.INT32), b.cast(divisor, ir.DataType.INT32)
    zero = b.like(0, divisor) if dtype_of(divisor) else b.Sub(divisor, divisor)
    signs_differ = b.Xor(b.Less(remainder, zero), b.Less(divisor, zero))
    is_truncated = b.And(signs_differ, b.Not(b.Equal(remainder, zero)))
    floored = b.Where(is_truncated, b.Add(remainder, divisor), remainder)
    return {node.outputs[0]: b.cast(floored, dtype) if dtype else floored}


def _narrow_product(match: Match, b: Builder) -> Replacement | Declined:
    """A body multiplies in float32, which a chip does slowly or not at all. Its original did not."""
    node = match.root
    casts = [cast for value in node.inputs if (cast := graphs.producer(value, "Cast"))]
    if not node.meta.get(WIDENED) or len(casts) != len(node.inputs):
        return Declined("the model itself asks for this dtype")
    product = b.node("", node.op_type, [cast.inputs[0] for cast in casts], dict(node.attributes))
    return {node.outputs[0]: b.cast(product.outputs[0], FLOAT32)}


def _narrow_inner_product(match: Match, b: Builder) -> Replacement | Declined:
    """Likewise deep in a body. A factor below 1 goes first, or the 16-bit product might overflow without it."""
    dtype = match.root.meta.get(DTYPE_ON_CHIPS)
    if dtype not in (FLOAT16, BFLOAT16) or dtype_of(match.result) != FLOAT32:
        return Declined("the model itself asks for this dtype")
    left = match["left"]
    if "factor" in match:
        factor = scalar(match["factor"])
        if factor is None or abs(factor) >= 1:
            return Declined("the product is no larger than the result")
        left = b.Mul(left, match["factor"])
    product = b.MatMul(b.cast(left, dtype), b.cast(match["right"], dtype))
    return {match.result: b.cast(product, FLOAT32)}


_PRODUCT = op.MatMul(Var("left"), Var("right"))
_RULES = (
    Rule("floor-mod", "", Op("Mod"), _floor_mod),
    Rule("narrow-head", "", Op("Gemm") | Op("MatMul"), _narrow_product),
    Rule("narrow-scaled", "", op.Mul(_PRODUCT, Var("factor")), _narrow_inner_product),
    Rule("narrow-inner", "", _PRODUCT, _narrow_inner_product),
)


def mend_nodes(model: ir.Model) -> None:
    """The model must have its facts. A second call changes only the nodes added since the first."""
    Driver(model).run(_RULES)


def rename_inputs(model: ir.Model) -> dict[str, str]:
    """Give the inputs names that `--input_shape` can hold. Returns the new names by the old."""
    names, renamed = Names(model), {}
    for value in interface.required_inputs(model):
        old = value.name or ""
        if _MISREAD_IN_NAMES.search(old):
            value.name = renamed[old] = names.fresh(_MISREAD_IN_NAMES.sub("_", old))
            model.ir_version = max(
                model.ir_version, 4
            )  # an older model is saved with the inputs it came with
    return renamed


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    if math.prod(sparse.dims) * values.itemsize > MAX_INLINE_BYTES:
        raise OpfuseError(
            f"ATC reads no sparse tensor, and '{sparse.values.name}' is over 2 GB as a dense one; "
            "pass --no-whole-model"
        )
    try:
        dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = (
            values
        )
    except (IndexError, TypeError, ValueError) as error:
        raise OpfuseError(f"the sparse tensor '{sparse.values.name}' is not valid: {error}") from error
    return numpy_helper.from_array(dense, sparse.values.name)


def _as_tensor(attribute: onnx.AttributeProto) -> onnx.TensorProto | None:
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor)
    dtype = _CONSTANT_FORMS.get(attribute.name.removesuffix("s"))
    if dtype is None:
        return None
    data = helper.get_attribute_value(attribute)
    shape, items = ([len(data)], data) if isinstance(data, list) else ([], [data])
    return helper.make_tensor("", dtype, shape, items)


def mend_constants(model: onnx.ModelProto) -> None:
    """ATC reads only a Constant's `value`, and only dense initializers."""
    for node in protos.nodes(model):
        if (node.domain, node.op_type) == ("", "Constant"):
            for attribute in node.attribute:
                if (tensor := _as_tensor(attribute)) is not None:
                    attribute.CopyFrom(helper.make_attribute("value", tensor))
    for graph in protos.graphs(model):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
