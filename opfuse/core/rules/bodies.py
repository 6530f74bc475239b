"""The standard-ONNX form of fused nodes: as functions that travel with a model, or expanded in place."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Facts, dtype_of, set_facts
from opfuse.core.operators import ownership
from opfuse.core.operators.operator import DOMAIN, DOMAIN_VERSION, OPERATORS, FusedNode, fused_nodes
from opfuse.core.patterns import Match, Pattern, op
from opfuse.core.rules import Declined, Replacement, Rule
from opfuse.core.rules.driver import Driver
from opfuse.errors import OpfuseError

_IR_WITH_FUNCTIONS = 8
_IR_WITH_OVERLOADS = 10
_GUARD_MESSAGE = "this model needs ONNX Runtime 1.27 or newer, or opfuse.InferenceSession"

# A key in the `meta` of a body's nodes: the dtype in which a chip would have multiplied the fused node's matrices.
DTYPE_ON_CHIPS = "opfuse.dtype_on_chips"

# Standard nodes for a fused one, or None to keep it.
Lowering = Callable[[Builder, FusedNode], Sequence[ir.Value] | None]


def require_same_authors(model: ir.Model) -> None:
    """Refuse a model whose function is a plugin's where the record of that name is opfuse's, or the reverse."""
    for function in model.functions.values():
        name = function.name
        if function.domain != DOMAIN or name not in OPERATORS:
            continue
        is_built_in = ownership.is_built_in(name, function.attributes)
        if is_built_in and not OPERATORS[name].built_in:
            raise OpfuseError(
                f"the model's {name} is opfuse's own, but a plugin has taken that name; "
                "leave the plugin out, or run `opfuse expand` without it first"
            )
        if not is_built_in and OPERATORS[name].built_in:
            raise OpfuseError(
                f"the model's {name} is a plugin's, and not opfuse's; load its file with --plugin"
            )


def _require_buildable(fused: FusedNode, opset: int) -> None:
    if fused.operator.body is None:
        raise OpfuseError(
            f"{graphs.describe(fused.node)} cannot be written in standard nodes, since its operator has no body; "
            "it runs only on the native and python back ends"
        )
    if not fused.is_typed:
        raise OpfuseError(
            f"{graphs.describe(fused.node)}: the dtype or rank of an input is unknown, so it cannot be "
            "written in standard nodes; declare them in the model's value_info"
        )
    if opset < fused.operator.min_opset:
        raise OpfuseError(
            f"{graphs.describe(fused.node)} needs opset {fused.operator.min_opset}, not {opset}"
        )


def body(b: Builder, fused: FusedNode) -> Sequence[ir.Value]:
    _require_buildable(fused, b.opset)
    results = _build(b, fused, fused.inputs)
    if fused.operator.chip_nodes:
        for node in b.nodes:
            node.meta[DTYPE_ON_CHIPS] = dtype_of(results[0])
    return results


def _build(b: Builder, fused: FusedNode, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
    with b.writing_for(fused.operator, is_body=True):
        return list(b.fused(fused.operator, *inputs, **fused.attributes))


def expand(model: ir.Model, lowering: Lowering = body) -> int:
    """Replace fused nodes with standard ones, and say how many."""

    def rewrite(match: Match, b: Builder) -> Replacement | Declined:
        results = lowering(b, FusedNode.of(match.root))
        if results is None:
            return Declined("kept")
        pairs = list(zip(match.root.outputs, results, strict=False))
        return {old: new for old, new in pairs if graphs.is_used(old)} or dict(pairs[:1])

    require_same_authors(model)
    patterns: list[Pattern] = [op.fused(name) for name in OPERATORS]
    driver = Driver(model)
    driver.run([Rule("expand", "", functools.reduce(Pattern.__or__, patterns), rewrite)], include_dead=True)
    return driver.edit_count


def expand_expressions(model: ir.Model) -> None:
    """A chain that was fused for one purpose may hide a site of another rule."""
    nodes = {fused.node for fused in fused_nodes(model.graph) if OPERATORS[fused.node.op_type].specialised}
    if nodes:
        expand(model, lambda b, fused: body(b, fused) if fused.node in nodes else None)


def _output_count(node: ir.Node) -> int:
    """Absent outputs at the end are not saved, and a function must have no more than its node."""
    return max((index for index, value in enumerate(node.outputs, 1) if value.name != ""), default=0)


def _function(fused: FusedNode, opset: int) -> ir.Function:
    _require_buildable(fused, opset)
    operator = fused.operator
    formals = [ir.Value(name=slot.name) for slot in operator.inputs[: len(fused.node.inputs)]]
    arguments: list[ir.Value | None] = [None] * len(operator.inputs)
    for index, facts in enumerate(fused.input_facts):
        if facts is not None:
            arguments[index] = formals[index]
            set_facts(formals[index], Facts(facts.dtype, tuple(dims.unknown() for _ in facts.shape or ())))

    b = Builder(opset)
    results: list[ir.Value] = []
    for result in _build(b, fused, arguments)[: _output_count(fused.node)]:
        results.append(result if result.producer() and result not in results else b.Identity(result))
    for slot, result in zip(operator.outputs, results, strict=False):
        result.name = slot.name
    constants = [ir.node("Constant", [], {"value": value.const_value}) for value in b.constants]
    for value, node in zip(b.constants, constants, strict=True):
        value.replace_all_uses_with(node.outputs[0])
    graph = ir.Graph(
        formals, results, nodes=constants + b.nodes, opset_imports={"": opset}, doc_string=operator.summary
    )
    # The body is specialised for the attributes' values, but a caller may only pass declared ones.
    names = [attribute.name for attribute in operator.attributes]
    if operator.built_in and operator.name not in ownership.RESERVED:
        names.append(ownership.MARK)
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in names]
    return ir.Function(DOMAIN, operator.name, graph=graph, attributes=declared)


def _guard(overloads: Sequence[ir.Function]) -> ir.Function:
    """One more overload, which no node calls and which always fails.

    Older ONNX Runtimes run an operator's last function for all its nodes, and would silently give wrong answers.
    """
    inputs = [ir.Value(name=f"in{index}") for index in range(max(len(each.inputs) for each in overloads))]
    vector = ir.node("Constant", [], {"value": ir.tensor([0])})
    outputs = range(max(len(each.outputs) for each in overloads))
    # The axis does not exist, so loading fails with the node's name.
    faults = [
        ir.node("Flatten", vector.outputs, {"axis": 2}, name=f"{_GUARD_MESSAGE} ({each})") for each in outputs
    ]
    first = overloads[0]
    results = [node.outputs[0] for node in faults]
    graph = ir.Graph(inputs, results, nodes=[vector, *faults], opset_imports=dict(first.opset_imports))
    return ir.Function(DOMAIN, first.name, "guard", graph=graph, attributes=first.attributes.values())


def _variant(fused: FusedNode) -> Hashable:
    operands = tuple(facts and (facts.dtype, facts.rank) for facts in fused.input_facts)
    node = fused.node
    return node.op_type, operands, tuple(fused.attributes.values()), len(node.inputs), _output_count(node)


def attach_functions(model: ir.Model) -> None:
    """Give every fused node with a body a function, and the model the imports and IR version that those need.

    A body cannot branch on a dtype, a rank or an absent input, so each distinct one is an overload.
    """
    require_same_authors(model)
    stored = {key: model.functions.pop(key) for key in list(model.functions) if key[0] == DOMAIN}
    has_fused_nodes = False
    built: dict[Hashable, ir.Function] = {}
    distinct: dict[bytes, ir.Function] = {}
    counts: Counter[str] = Counter()
    for root in graphs.roots(model):
        for node in graphs.all_nodes(root):
            if node.domain != DOMAIN:
                continue
            has_fused_nodes = True
            record = OPERATORS.get(node.op_type)
            if record and record.body is None and not record.specialised:
                node.overload = ""
                continue
            old = stored.get(node.op_identifier())
            # Inside a local function, facts differ from call to call.
            fused = FusedNode.of(node) if root is model.graph else None
            is_buildable = fused is not None and (fused.is_typed or old is None)
            key = _variant(fused) if fused and is_buildable else node.op_identifier()
            if key not in built:
                function = _function(fused, model.opset_imports.get("", 1)) if fused and is_buildable else old
                if function is None:
                    raise OpfuseError(f"{graphs.describe(node)} is in a local function and has no body")
                function.overload = ""
                content = ir.serde.serialize_function(function).SerializeToString()
                if content not in distinct:
                    earlier = counts[function.name]
                    counts[function.name] += 1
                    function.overload = f"v{earlier + 1}" if earlier else ""
                    distinct[content] = model.functions[function.identifier()] = function
                built[key] = distinct[content]
            node.overload = built[key].overload

    if not has_fused_nodes:
        model.opset_imports.pop(DOMAIN, None)
        return
    model.opset_imports[DOMAIN] = DOMAIN_VERSION
    overloaded = any(function.overload for function in distinct.values())
    for name in dict.fromkeys(function.name for function in distinct.values() if function.overload):
        guard = _guard([each for each in distinct.values() if each.name == name])
        model.functions[guard.identifier()] = guard
    model.ir_version = max(model.ir_version, _IR_WITH_OVERLOADS if overloaded else _IR_WITH_FUNCTIONS)
