"""Which of a model's outputs holds its logits."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.expressions import reading
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of, shape_of
from opfuse.core.inference.shapes import RESHAPES
from opfuse.core.operators.operator import DOMAIN
from opfuse.core.patterns import views
from opfuse.errors import OpfuseError, did_you_mean

# What may lie between a head and its logits, besides elementwise nodes.
_BETWEEN = (
    *RESHAPES,
    "Slice",
    "Gather",
    "Transpose",
    "Concat",
    "LogSoftmax",
    "DequantizeLinear",
    "QuantizeLinear",
)
_MOST_STEPS = 16


def _is_product(node: ir.Node) -> bool:
    """Quantised ones too, such as MatMulInteger and ONNX Runtime's MatMulNBits."""
    return any(kind in node.op_type for kind in ("MatMul", "Gemm", "Einsum"))


def _comes_from_a_head(output: ir.Value) -> bool:
    """Whether its last axis is that of a product. A cache has heads there, and a hidden state has had a norm."""
    width, front = (shape_of(output) or [None])[-1], [output]
    for _ in range(_MOST_STEPS):
        nodes = [node for value in front if (node := value.producer())]
        if any(map(_is_product, nodes)):
            return True
        passing = [
            node
            for node in nodes
            if graphs.is_op(node, *reading.OP_TYPES, *_BETWEEN)
            or (node.domain, node.op_type) == (DOMAIN, "Scale")
        ]
        inputs = dict.fromkeys(each for node in passing for each in node.inputs if each is not None)
        front = [each for each in inputs if (shape_of(each) or [None])[-1] == width]
        # A residual sum or a norm's division reads two such tensors that both vary.
        if sum(not facts_of(each).constant and len(shape_of(each) or ()) > 1 for each in front) > len(
            passing
        ):
            return False
    return False


def _cast(value: ir.Value) -> ir.Value | None:
    node = graphs.producer(value, "Cast", "CastLike")
    return node.inputs[0] if node else None


def _objection(output: ir.Value) -> str | None:
    facts = facts_of(output)
    if facts.dtype is None or facts.shape is None:
        return "its dtype or rank is unknown; declare them in the model"
    if not facts.dtype.is_floating_point() or len(facts.shape) < 2:
        return f"it is {facts}, and logits are floats with an axis of positions and a last one of classes"
    if graphs.producer(views.origin(output, views.moved, _cast), "Softmax"):
        return "it holds probabilities; export the model without its last Softmax"
    return None


def _listed(values: Sequence[ir.Value], most: int = 8) -> str:
    shown = [f"'{each.name}' {facts_of(each)}" for each in values[:most]]
    return ", ".join(shown) + (f" and {len(values) - most} more" if len(values) > most else "")


def _named(outputs: Sequence[ir.Value], name: str) -> ir.Value:
    by_name = {each.name or "": each for each in outputs}
    if name not in by_name:
        raise OpfuseError(
            f"the model has no output '{name}'{did_you_mean(name, by_name)}; it has {_listed(outputs)}"
        )
    if reason := _objection(by_name[name]):
        raise OpfuseError(f"the output '{name}' cannot be the logits: {reason}")
    return by_name[name]


def find_logits(graph: ir.Graph, name: str | None) -> ir.Value:
    """The output of this name, or else the one named logits, or else the only one that a head gives.

    The graph must have its facts.
    """
    outputs = list(dict.fromkeys(graph.outputs))
    if name is not None:
        return _named(outputs, name)
    possible = [each for each in outputs if not _objection(each)]
    if not possible:
        why = f" ({_objection(outputs[0])})" if len(outputs) == 1 else ""
        raise OpfuseError(f"no output can be the logits; the model has {_listed(outputs)}{why}")
    # The name comes first: a cache or an embedding may come from a product too, and the logits from an If.
    called_so = [each for each in possible if each.name == "logits"]
    heads = called_so or [each for each in possible if _comes_from_a_head(each)]
    if len(heads) == 1:
        return heads[0]
    finding = "several outputs" if heads else "no output"
    raise OpfuseError(
        f"a head gives {finding}, so name the logits with --logits. The candidates are {_listed(heads or possible)}"
    )
