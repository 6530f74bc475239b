"""Joins a head, its loss and their gradient into one node, and parts them again.

The one node needs three matrix products instead of four, but only a CPU has it, and it cannot be sharded.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from opfuse.autodiff.site import RULES
from opfuse.core.building.adjoints import filled
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOAT32, FLOAT_TYPES, dtype_of, shape_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import infer
from opfuse.core.operators.operator import DOMAIN, FusedNode, Operator, skip_unread_outputs
from opfuse.core.rules import Declined, Replacement
from opfuse.core.rules.editing import Editor
from opfuse.custom_ops import cross_entropy_loss, linear_online_max_sum, linear_row_statistics
from opfuse.custom_ops._statistics.cap import CAP_ATTRIBUTES
from opfuse.custom_ops._statistics.labels import owns_every_label
from opfuse.custom_ops.linear_cross_entropy_step import LINEAR_CROSS_ENTROPY_STEP as STEP

_HEAD, _CAPPED_HEAD = linear_online_max_sum.LINEAR_ONLINE_MAX_SUM, linear_row_statistics.LINEAR_ROW_STATISTICS
_LOSS = cross_entropy_loss.CROSS_ENTROPY_LOSS


def _is(node: ir.Node, *operators: Operator) -> bool:
    return node.domain == DOMAIN and node.op_type in [each.name for each in operators]


def _cap(fused: FusedNode) -> dict[str, float]:
    """The scale and the soft cap, where they do something."""
    given = {each: fused.attributes.get(each.name, each.default) for each in CAP_ATTRIBUTES}
    return {each.name: value for each, value in given.items() if value != each.default}


def _checked_range(weight: ir.Value, target: ir.Value) -> dict[str, int] | None:
    """The whole vocabulary, if every label is in it. The two forms differ for one that is not."""
    classes = (shape_of(weight) or [None])[0]
    if isinstance(classes, int) and owns_every_label(target, 0, classes):
        return {"vocab_start_index": 0, "vocab_end_index": classes}
    return None


def _only_loss(head: ir.Node, owners: Mapping[ir.Node, ir.Node]) -> ir.Node | None:
    """The loss node, if nothing else in the forward graph reads the head."""
    readers = {reader for value in head.outputs for reader in value.consumers() if reader not in owners}
    if len(readers) != 1 or any(value.is_graph_output() for value in head.outputs):
        return None
    [loss] = readers
    is_plain = _is(loss, _LOSS) and [each for each in loss.inputs if each] == list(head.outputs[:3])
    return loss if is_plain else None


def _shape_ignores_floats(node: ir.Node) -> bool:
    """Whether it gives floats, whose shape does not depend on the numbers in its float inputs."""
    is_known = not node.domain and node.op_type in RULES
    return is_known and all(dtype_of(each) in (*FLOAT_TYPES, ir.DataType.DOUBLE) for each in node.outputs)


def _shapes_ahead(b: Builder, graph: ir.Graph, losses: ir.Value, target: ir.Value) -> Replacement:
    """A gradient reads the shapes of what follows from the losses. The same nodes on zeros give them earlier."""
    twins: dict[ir.Value | None, ir.Value] = {losses: filled(b, 0, target, FLOAT32)}
    replacement: dict[ir.Value, ir.Value] = {}
    for node in graph:
        measures = graphs.is_op(node, "Shape", "Size")
        if any(each in twins for each in node.inputs) and (measures or _shape_ignores_floats(node)):
            inputs = [twins.get(each, each) for each in node.inputs]
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            twin = b.node("", node.op_type, inputs, attributes, len(node.outputs))
            (replacement if measures else twins).update(zip(node.outputs, twin.outputs, strict=True))
    return replacement


def _replace(model: ir.Model, old: ir.Node, new: ir.Value, replacement: Replacement, b: Builder) -> None:
    editor, node = Editor(model.graph, Names(model)), new.producer()
    used = {before: after for before, after in replacement.items() if graphs.is_used(before)}
    if used and node is not None and not isinstance(editor.apply(old, used, b), Declined):
        editor.finish()
        skip_unread_outputs(b.nodes)
        node.name = old.name  # the record of merged weights knows their reader by its name
    else:
        for each in b.nodes:
            graphs.disconnect(each)


def join(
    model: ir.Model, owners: Mapping[ir.Node, ir.Node], douts: Mapping[ir.Node, Sequence[ir.Value | None]]
) -> None:
    """`owners` has the forward node of each backward one, and `douts` the gradients of each one's outputs.

    Where a token's gradient depends on the losses, the one node would feed itself, and the editor declines.
    """
    backward = {owner: node for node, owner in owners.items() if node.domain == DOMAIN and node.graph}
    for node in [each for each in model.graph if each in backward and _is(each, _HEAD, _CAPPED_HEAD)]:
        head, loss = FusedNode.of(node), _only_loss(node, owners)
        hidden, weight, target = (graphs.operand(node, index) for index in range(3))
        bias, *class_weight = head.inputs[3:]
        whole = _checked_range(weight, target)
        grad = douts[loss][0] if loss else None
        if loss is None or grad is None or any(class_weight) or dtype_of(hidden) != FLOAT32:
            continue
        if whole is None or not whole.items() <= head.attributes.items():
            continue
        b = Builder(model.opset_imports[""])
        results = b.fused(STEP, grad, hidden, weight, target, bias, **_cap(head))
        replacement = dict(zip([loss.outputs[0], *backward[node].outputs], results, strict=False))
        replacement |= _shapes_ahead(b, model.graph, loss.outputs[0], target)
        _replace(model, node, results[0], replacement, b)


def part(model: ir.Model) -> None:
    """Undo `join`, for chips, shards and further gradients."""
    steps = [node for node in model.graph if _is(node, STEP)]
    if steps:
        infer(model)
    for node in steps:
        step, b = FusedNode.of(node), Builder(model.opset_imports[""])
        grad, hidden, weight, target = (graphs.operand(node, index) for index in range(4))
        bias, class_weight = step.inputs[4:]
        whole, cap = _checked_range(weight, target), _cap(step)
        has_options = class_weight or step.attributes["label_smoothing"] or step.attributes["z_loss"]
        if whole is None or has_options or (bias is None and any(map(graphs.is_used, node.outputs[3:]))):
            continue
        head = _CAPPED_HEAD if cap else _HEAD
        operands = head.padded([hidden, weight, target, bias])
        out = b.fused(head, *operands, **whole, **cap)
        [loss] = b.fused(_LOSS, *out[:3])
        dout = [None, b.Div(grad, out[1]), b.Neg(grad), *[None] * (len(head.outputs) - 3)]
        settings = head.complete(whole | cap) | ({} if cap else {"max_cancels": True})
        absent = [None] * (len(head.outputs) - len(out))
        of_hidden, of_weight, _, of_bias, *_ = head.call(
            "bprop", b, *operands, [*out, *absent], dout, **settings
        )
        _replace(
            model,
            node,
            out[0],
            dict(zip(node.outputs, [loss, of_hidden, of_weight, of_bias], strict=False)),
            b,
        )
