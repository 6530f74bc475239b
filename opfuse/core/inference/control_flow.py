"""Inference through If, Loop and Scan."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from opfuse.core.graph import dims
from opfuse.core.graph.facts import BOOL, INT64, UNKNOWN, Facts
from opfuse.core.inference.call import Call, normal_axis
from opfuse.core.inference.declarations import declared

# Infers a subgraph from its inputs' facts, and returns its outputs' facts.
Visit = Callable[[ir.Graph, Sequence[Facts]], list[Facts]]


def either(a: Facts, b: Facts) -> Facts:
    """What is true of a value that may be a or b."""
    shape = None
    if a.shape is not None and b.shape is not None and a.rank == b.rank:
        shape = tuple(x if x == y else dims.unknown() for x, y in zip(a.shape, b.shape, strict=True))
    return Facts(a.dtype or b.dtype, shape)


def _if(call: Call, visit: Visit) -> list[Facts]:
    then, otherwise = (visit(call.attribute(name), []) for name in ("then_branch", "else_branch"))
    condition = call.input(0).elements
    if condition is not None and condition.dtype == bool:
        return then if condition.all() else otherwise
    return [either(a, b) for a, b in zip(then, otherwise, strict=True)]


def _stacked(step: Facts, count: dims.Dim, axis: int = 0) -> Facts:
    if step.shape is None:
        return Facts(step.dtype)
    axis = normal_axis(axis, len(step.shape) + 1)
    return Facts(step.dtype, (*step.shape[:axis], count, *step.shape[axis:]))


def _loop(call: Call, visit: Visit) -> list[Facts]:
    """A carried value may change shape, so an axis counts as known only if the body keeps it."""
    carried = [either(facts or UNKNOWN, facts or UNKNOWN) for facts in call.inputs[2:]]
    varying: list[set[int]] = [set() for _ in carried]
    while True:
        results = visit(call.attribute("body"), [Facts(INT64), Facts(BOOL), *carried])[1:]
        settled = True
        for index, (before, after) in enumerate(zip(carried, results, strict=False)):
            if before.shape is None:
                continue
            if after.shape is not None and before.rank == after.rank:
                changed = {axis for axis, dim in enumerate(before.shape) if dim != after.shape[axis]}
                if changed <= varying[index]:
                    continue
                varying[index] |= changed
            carried[index], settled = either(before, after), False
        if settled:
            finals = [either(before, after) for before, after in zip(carried, results, strict=False)]
            steps = results[len(carried) :]
            if not _runs_at_least_once(call):
                steps = list(map(_without_steps, steps, call.attribute("body").outputs[1 + len(carried) :]))
            return finals + [_stacked(step, dims.unknown()) for step in steps]


def _runs_at_least_once(call: Call) -> bool:
    limits = [facts.elements for facts in call.inputs[:2] if facts is not None]
    return all(each is not None and all(map(dims.is_positive, each.ravel().tolist())) for each in limits)


def _without_steps(step: Facts, output: ir.Value) -> Facts:
    """After zero iterations ONNX Runtime knows only the numbers that the body declares for a stacked output."""
    stored = declared(output)
    if step.shape is None or stored.shape is None or step.rank != stored.rank:
        return Facts(step.dtype)
    sizes = zip(step.shape, stored.shape, strict=True)
    return Facts(step.dtype, tuple(a if isinstance(a, int) and a == b else dims.disputed() for a, b in sizes))


def _scan(call: Call, visit: Visit) -> list[Facts]:
    inputs = [facts or UNKNOWN for facts in call.inputs]
    state_count = len(inputs) - call.attribute("num_scan_inputs")
    states = [either(facts, facts) for facts in inputs[:state_count]]
    length: dims.Dim = dims.unknown()
    steps = []
    for index, facts in enumerate(inputs[state_count:]):
        shape = facts.shape
        if shape is not None:
            axis = normal_axis(call.attribute("scan_input_axes", [0] * len(inputs))[index], len(shape))
            length, shape = shape[axis], (*shape[:axis], *shape[axis + 1 :])
        steps.append(Facts(facts.dtype, shape))
    results = visit(call.attribute("body"), states + steps)[state_count:]
    axes = call.attribute("scan_output_axes", [0] * len(results))
    return states + [_stacked(step, length, axis) for step, axis in zip(results, axes, strict=True)]


def rule_for(op_type: str, opset: int) -> Callable[[Call, Visit], list[Facts]] | None:
    # Opset 8's Scan has a batch axis and other operands.
    return {"If": _if, "Loop": _loop, "Scan": _scan if opset >= 9 else None}.get(op_type)
