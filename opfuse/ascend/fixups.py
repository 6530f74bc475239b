"""Equivalent forms for what ATC's ONNX parser would misread."""

import itertools
import math
import re

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from opfuse.ascend.quirks import Quirk, branches, quirks_of
from opfuse.core.building.builder import WIDENED, Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import BFLOAT16, FLOAT16, FLOAT32, MAX_TRACKED_ELEMENTS, dtype_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import interface
from opfuse.core.io import protos
from opfuse.core.io.saving import MAX_INLINE_BYTES
from opfuse.core.patterns import Match, Op, Var, op
from opfuse.core.patterns.views import scalar
from opfuse.core.rules import Declined, Replacement, Rule
from opfuse.core.rules.bodies import DTYPE_ON_CHIPS
from opfuse.core.rules.driver import Driver
from opfuse.core.rules.editing import Edit, Editor
from opfuse.errors import OpfuseError

# In --input_shape, `;` ends an input, `~` and `-1` select ranges, and outer white space is dropped.
_MISREAD_IN_NAMES = re.compile(r"[;~\x00-\x1f]|-(?=1)|^\s|\s$")
# Naming an omitted output of these would ask for something that the plugin lacks, or for training.
_CHANGED_BY_OUTPUTS = "BatchNormalization", "Dropout", "MaxPool"
# The parser takes any other key, such as a checksum, for a number.
_EXTERNAL_KEYS = "location", "offset", "length"
_CONSTANT_FORMS = {
    "value_float": onnx.TensorProto.FLOAT,
    "value_int": onnx.TensorProto.INT64,
    "value_string": onnx.TensorProto.STRING,
}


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
    Rule("narrow-head", "", Op("Gemm") | Op("MatMul"), _narrow_product),
    Rule("narrow-scaled", "", op.Mul(_PRODUCT, Var("factor")), _narrow_inner_product),
    Rule("narrow-inner", "", _PRODUCT, _narrow_inner_product),
)


def _replace(node: ir.Node, quirk: Quirk, editor: Editor) -> list[ir.Node] | None:
    """Put a node's equivalent in its place. Returns the new nodes, or None if there is no equivalent."""
    b = Builder(node.version or 1)
    mended = quirk.mend(node, b) if quirk.mend else None
    if mended is None:
        b.discard()
        return None
    results = [mended] if isinstance(mended, ir.Value) else mended
    edit = editor.apply(node, dict(zip(node.outputs, results, strict=False)), b)
    assert isinstance(edit, Edit), "the new nodes read only what the old one did"
    # Users know a node by its name, and ATC's flags take it.
    heirs = [each for each in edit.added if each.op_type == node.op_type] or edit.added
    if heirs and node.name:
        heirs[-1].name = node.name
    return edit.added


def _mend_node(node: ir.Node, editor: Editor, tried: tuple[Quirk, ...] = ()) -> bool:
    """Mend a node and then its replacements, which may have other quirks. Returns whether anything changed."""
    for quirk in quirks_of(node) if node.graph is not None else ():
        if quirk not in tried and (added := _replace(node, quirk, editor)) is not None:
            for each in added:
                _mend_node(each, editor, (*tried, quirk))
            return True
    return False


def _in_memory_if_small(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A verdict may rest on a small tensor, such as a shape, and is given without reading any file."""
    if isinstance(tensor, ir.ExternalTensor) and tensor.size <= MAX_TRACKED_ELEMENTS:
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    return tensor


def mend_nodes(model: ir.Model) -> None:
    """The model must have its facts. A second call changes only the nodes added since the first."""
    Driver(model).run(_RULES)
    names = Names(model)
    for graph in reversed(list(graphs.graphs_within(model.graph))):
        graphs.map_tensors(graph, _in_memory_if_small)
        editor = Editor(graph, names)
        for node in list(graph):
            if _mend_node(node, editor):
                model.ir_version = max(model.ir_version, 4)  # before that, an initializer must be an input
        editor.finish()
    branches.mend(model, names)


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


def mend_names(model: onnx.ModelProto) -> None:
    """Give every node and output a name of its own, and drop the empty names that plugins would count.

    The parser makes a node of each input and initializer, and wires an unnamed output to every omitted input.
    """
    every_graph = protos.graphs(model)
    nodes = [node for graph in every_graph for node in graph.node]
    used = {each.name for graph in every_graph for each in graph.input}
    used.update(each.name for graph in every_graph for each in graph.initializer)
    used.update(each.values.name for graph in every_graph for each in graph.sparse_initializer)
    taken = used | {name for node in nodes for name in (node.name, *node.output)}
    numbers = itertools.count(1)

    def fresh(stem: str) -> str:
        candidates = (f"{stem}_{number}" for number in numbers)
        name = next(each for each in candidates if each not in taken)
        taken.add(name)
        return name

    for node in nodes:
        if not node.name or node.name in used:
            node.name = fresh(node.name or node.op_type)
        used.add(node.name)
        while node.input and not node.input[-1]:
            node.input.pop()
        while len(node.output) > 1 and not node.output[-1] and node.op_type in _CHANGED_BY_OUTPUTS:
            node.output.pop()
        for index, name in enumerate(node.output):
            node.output[index] = name or fresh(f"{node.name}/unused")
    for tensor in protos.tensors(model):
        for entry in [each for each in tensor.external_data if each.key not in _EXTERNAL_KEYS]:
            tensor.external_data.remove(entry)
