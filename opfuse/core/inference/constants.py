"""The contents of constant values. A weight is read only when a rule asks for it."""

import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Array, facts_of
from opfuse.core.graph.limits import MAX_FOLDED_ELEMENTS, MAX_FOLDED_NODES
from opfuse.core.inference.call import GIVE_UP, Call
from opfuse.core.inference.evaluation import evaluate


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of a Constant node, or of an initializer that a caller cannot override."""
    if not facts_of(value).constant:
        return None
    if value.producer() is None:
        return value.const_value
    return ir.convenience.get_const_tensor(value) if graphs.producer(value, "Constant") else None


def constant_of(value: ir.Value) -> Array | None:
    """The value's contents, if they are the same in every run and cheap to work out."""
    known: dict[ir.Value, Array | None] = {}

    def fold(value: ir.Value | None) -> Array | None:
        if value is None or value in known or len(known) > MAX_FOLDED_NODES:
            return None if value is None else known.get(value)
        known[value] = None
        facts, node = facts_of(value), value.producer()
        size = dims.static_size(facts.shape)
        if not facts.constant or size is None or size > MAX_FOLDED_ELEMENTS:
            return None
        if facts.elements is not None and facts.elements.dtype != object:
            known[value] = facts.elements
        elif (tensor := stored_tensor(value)) is not None:
            known[value] = tensor.numpy()
        elif node is not None and node.domain == "":
            try:
                known[value] = evaluate(
                    Call.of(node), list(map(fold, node.inputs)), facts, value.index() or 0
                )
            except GIVE_UP:
                return None
        return known[value]

    return fold(value)
