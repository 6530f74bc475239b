"""ONNX Runtime's own operators in standard nodes, spelled so that the passes fuse them."""

import onnx_ir as ir

from opfuse.ascend.lowering import attention, forms, formulas, rotary, schemas
from opfuse.ascend.lowering.forms import Form, NoFormError, Results, need_shape, operands
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT16, INT32, dtype_of, facts_of, set_facts, shape_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import infer, infer_new_node
from opfuse.core.rules.editing import Editor

MICROSOFT = "com.microsoft"
_SKIP_EPSILON = 1e-12
# For a model that has no standard node yet.
_OPSET_IF_NONE = 17
# FusedGemm's activations, each with the attributes that its `activation_*` attributes stand for.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _plus(b: Builder, x: ir.Value, other: ir.Value | None) -> ir.Value:
    return x if other is None else b.Add(x, other)


def _gelu(b: Builder, node: ir.Node) -> Results:
    formula = formulas.tanh_gelu if node.op_type == "FastGelu" else formulas.erf_gelu
    return [formula(b, _plus(b, graphs.operand(node, 0), graphs.optional_operand(node, 1)))]


def _quick_gelu(b: Builder, node: ir.Node) -> Results:
    return [formulas.swish(b, graphs.operand(node, 0), node.attributes.get_float("alpha", 1.702))]


def _matrix_operand(b: Builder, node: ir.Node, side: str) -> ir.Value:
    x = graphs.operand(node, "AB".index(side))
    swaps, rotates = node.attributes.get_int(f"trans{side}"), node.attributes.get_int(f"transBatch{side}")
    if not (swaps or rotates) or len(need_shape(x)) < 2:
        return x
    order = list(range(len(need_shape(x))))
    if rotates:
        order = [*order[1:-1], 0, order[-1]]
    if swaps:
        order = [*order[:-2], order[-1], order[-2]]
    return b.Transpose(x, perm=order)


def _fused_mat_mul(b: Builder, node: ir.Node) -> Results:
    left, right = _matrix_operand(b, node, "A"), _matrix_operand(b, node, "B")
    alpha = node.attributes.get_float("alpha", 1.0)
    if dtype_of(left) == FLOAT16 and abs(alpha) < 1:  # the product alone might overflow
        return [b.MatMul(b.Mul(left, alpha), right)]
    return [formulas.scaled(b, b.MatMul(left, right), alpha)]


def _fused_gemm(b: Builder, node: ir.Node) -> Results:
    given = forms.attributes_of(node)
    activation = node.attributes.get_string("activation", "")
    if activation not in _ACTIVATIONS:
        raise NoFormError(f"its activation `{activation}` is not a standard operator")
    plain = {name: each for name, each in given.items() if not name.startswith("activation")}
    settings = {name: node.attributes.get_float(f"activation_{name}") for name in _ACTIVATIONS[activation]}
    return b.node("", activation, [b.Gemm(*node.inputs, **plain)], settings).outputs


def _skip_norm(b: Builder, node: ir.Node) -> Results:
    x, skip, gamma = (graphs.operand(node, index) for index in range(3))
    epsilon = node.attributes.get_float("epsilon", _SKIP_EPSILON)
    if node.op_type == "SkipLayerNormalization":
        beta, bias = operands(node, 5)[3:]
        total = b.Add(_plus(b, x, bias), skip)
        return [formulas.layer_norm(b, total, gamma, beta, epsilon), None, None, total]
    total = b.Add(_plus(b, x, graphs.optional_operand(node, 3)), skip)
    return [formulas.rms_norm(b, total, gamma, -1, epsilon)[0], None, None, total]


def _embed_layer_norm(b: Builder, node: ir.Node) -> Results:
    ids, words, places, gamma = (graphs.operand(node, index) for index in (0, 2, 3, 5))
    _, segment_ids, _, _, segments, _, beta, mask, positions = operands(node, 9)
    if positions is None:
        positions = b.Range(b.constant(0), b.Gather(b.Shape(ids), b.constant(1)), 1)
    total = b.Add(b.Gather(words, ids), b.Gather(places, positions))
    if segment_ids and segments:
        total = b.Add(total, b.Gather(segments, segment_ids))
    y = formulas.layer_norm(b, total, gamma, beta, node.attributes.get_float("epsilon", _SKIP_EPSILON))
    # The mask's index is the number of ones in each row, and 0 without a mask.
    ones = b.Sub(ids, ids) if mask is None else b.cast(b.Equal(mask, b.constant(1, INT32)), INT32)
    return [y, b.reduce("ReduceSum", ones, [1]), total]


_FORMS: dict[tuple[str, str], Form] = {
    (MICROSOFT, "Gelu"): _gelu,
    (MICROSOFT, "BiasGelu"): _gelu,
    (MICROSOFT, "FastGelu"): _gelu,
    (MICROSOFT, "QuickGelu"): _quick_gelu,
    (MICROSOFT, "FusedMatMul"): _fused_mat_mul,
    (MICROSOFT, "FusedGemm"): _fused_gemm,
    (MICROSOFT, "SkipLayerNormalization"): _skip_norm,
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): _skip_norm,
    (MICROSOFT, "EmbedLayerNormalization"): _embed_layer_norm,
    (MICROSOFT, "Attention"): attention.attention,
    (MICROSOFT, "MultiHeadAttention"): attention.multi_head_attention,
    (MICROSOFT, "GroupQueryAttention"): attention.group_query_attention,
    (MICROSOFT, "RotaryEmbedding"): rotary.rotary_embedding,
    ("", "SimplifiedLayerNormalization"): formulas.norm_node,
    ("", "LayerNormalization"): formulas.norm_node,
}


def _is_contrib(node: ir.Node, opset: int) -> bool:
    if node.domain:
        return node.domain == MICROSOFT
    return ("", node.op_type) in _FORMS and schemas.schema_of(node.op_type, opset) is None


def _replace(editor: Editor, node: ir.Node, opset: int) -> None:
    form = _FORMS.get((node.domain, node.op_type))
    if form is None:
        raise NoFormError("opfuse has no standard form for this operator")
    b = Builder(opset)
    try:
        replacement = forms.replacement_of(node, form(b, node))
        b.keep_only(replacement.values())
        for each in b.nodes:
            schemas.require_valid(each, opset, opset, ())
    except NoFormError:
        b.discard()
        raise
    for old, new in replacement.items():
        if shape_of(new) is not None:
            set_facts(old, facts_of(new))
    forms.put_in(editor, node, replacement, b)


def _refresh(node: ir.Node, model: ir.Model) -> None:
    """Infer a node again, since more may now be known of its inputs. What only the file declares is kept."""
    before = [facts_of(value) for value in node.outputs]
    infer_new_node(node, model.opset_imports)
    for value, facts in zip(node.outputs, before, strict=True):
        if dtype_of(value) is None or (shape_of(value) is None and facts.shape is not None):
            set_facts(value, facts)


def expand(model: ir.Model) -> list[str]:
    """Expand a model that has its facts and no local functions. Returns a note on each kind of node that stays."""
    opset = model.opset_imports.get("", _OPSET_IF_NONE)
    if not any(_is_contrib(node, opset) for node in graphs.all_nodes(model.graph)):
        return []
    model.opset_imports[""] = opset
    names = Names(model)
    refusals = []
    for graph in graphs.graphs_within(model.graph):
        editor = Editor(graph, names)
        for node in list(graph):
            if not _is_contrib(node, opset):
                _refresh(node, model)
                continue
            try:
                _replace(editor, node, opset)
            except NoFormError as error:
                refusals.append((node, str(error)))
        editor.finish()
    if all(node.domain != MICROSOFT for node in graphs.all_nodes(model.graph)):
        model.opset_imports.pop(MICROSOFT, None)
    infer(model)
    return [f"ONNX Runtime's {nodes} stays: {reason}." for nodes, reason in forms.grouped(refusals)]
