"""Walks a model in order and records the facts of every value."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import dims, graphs, limits
from opfuse.core.graph.facts import INT64, MAX_TRACKED_ELEMENTS, UNKNOWN, Facts, facts_of, set_facts
from opfuse.core.inference import control_flow, declarations, ranks, shapes
from opfuse.core.inference.call import GIVE_UP, Call, NotKnownError
from opfuse.core.inference.evaluation import evaluate
from opfuse.core.inference.fallback import infer_with_onnx
from opfuse.core.operators.operator import DOMAIN, OPERATORS, IllegalOperandsError
from opfuse.errors import OpfuseError

RANDOM_OPS = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Dropout", "Multinomial"),
}
_LONGEST_SHAPE = 8


def infer(model: ir.Model, sizes: Mapping[str, int] | None = None) -> list[ir.Value]:
    """Record facts on every value, with the input dimensions named in `sizes` fixed.

    Stored value_info fills the gaps only if none of it is contradicted. Returns the values whose
    declarations are.
    """
    inputs = [_with_sizes(value, sizes or {}) for value in model.graph.inputs]
    walk = _Walk(model.opset_imports, model.functions, trusting=True, sizes=sizes or {})
    walk.graph(model.graph, inputs)
    if walk.contradicted:
        walk = dataclasses.replace(walk, trusting=False, contradicted={}, walks=Counter())
        walk.graph(model.graph, inputs)
    return list(walk.contradicted)


def infer_new_node(node: ir.Node, opsets: Mapping[str, int]) -> None:
    _Walk(opsets, {}, trusting=False).node(node)


def set_results(node: ir.Node, results: Sequence[Facts]) -> None:
    """In place of `infer_new_node`, for a caller that has the outputs' facts already."""
    for value, facts in zip(node.outputs, results, strict=True):
        set_facts(value, _with_placeholders(facts))


def _with_sizes(value: ir.Value, sizes: Mapping[str, int]) -> Facts:
    facts = declarations.declared(value)
    if not sizes or not facts.shape:
        return facts
    return Facts(facts.dtype, tuple(sizes.get(dims.handle_of(dim) or "", dim) for dim in facts.shape))


def _constant(call: Call) -> Facts:
    [(name, attribute)] = call.attributes.items()
    if name == "value" and attribute.type == ir.AttributeType.TENSOR:
        return Facts.of_tensor(attribute.value)  # `as_tensor` checks a protocol, which takes far longer
    dtype = {"value_int": INT64, "value_float": ir.DataType.FLOAT}[name.removesuffix("s")]
    return Facts.of_tensor(ir.tensor(attribute.value, dtype))


def _standard(call: Call, opsets: Mapping[str, int]) -> list[Facts]:
    first, *others = _by_rule(call, opsets)
    if first.shape is None and first.container is None:
        with contextlib.suppress(*GIVE_UP):
            first = Facts(first.dtype, tuple(dims.unknown() for _ in range(ranks.of_first_output(call))))
    return [first, *others]


def _by_rule(call: Call, opsets: Mapping[str, int]) -> list[Facts]:
    rule = shapes.RULES.get(call.op_type)
    if rule is None or (call.has(0) and call.input(0).container is not None):
        return infer_with_onnx(call, "", opsets)
    dtypes = [shapes.result_dtype(call, output) for output in range(call.output_count)]
    try:
        found = rule(call)
    except NotKnownError:
        with contextlib.suppress(*GIVE_UP):
            return infer_with_onnx(call, "", opsets)
        return list(map(Facts, dtypes))
    except GIVE_UP:
        return list(map(Facts, dtypes))
    return list(map(Facts, dtypes, map(_within_64_bits, found if isinstance(found, list) else [found])))


def _within_64_bits(shape: dims.Shape) -> dims.Shape:
    return tuple(
        dims.unknown() if isinstance(dim, int) and not 0 <= dim <= dims.INT64_MAX else dim for dim in shape
    )


def _with_contents(call: Call, facts: Facts, output: int) -> Facts:
    constant = call.op_type not in RANDOM_OPS and all(each is None or each.constant for each in call.inputs)
    size, elements = dims.static_size(facts.shape), None
    if size is not None and size <= MAX_TRACKED_ELEMENTS:
        with contextlib.suppress(*GIVE_UP):
            elements = evaluate(call, [(each or UNKNOWN).elements for each in call.inputs], facts, output)
            constant = elements.dtype != object
    if elements is None and not constant and facts.elements is None and not facts.constant:
        return facts
    return Facts(facts.dtype, facts.shape, elements, constant, facts.container)


def _with_placeholders(facts: Facts) -> Facts:
    """Give a short integer vector symbolic entries, so that a shape built from it keeps its other axes."""
    if facts.dtype != INT64 or facts.elements is not None or facts.rank not in (0, 1):
        return facts
    size = dims.static_size(facts.shape)
    if size is None or size > _LONGEST_SHAPE:
        return facts
    entries = np.array([dims.unknown_integer() for _ in range(size)], dtype=object)
    return dataclasses.replace(facts, elements=entries.reshape((size,) if facts.shape else ()))


@dataclasses.dataclass
class _Walk:
    opsets: Mapping[str, int]
    functions: Mapping[ir.OperatorIdentifier, ir.Function]
    trusting: bool
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    contradicted: dict[ir.Value, None] = dataclasses.field(default_factory=dict)
    # The attributes of the call whose function body is being walked.
    arguments: Mapping[str, ir.Attr] = dataclasses.field(default_factory=dict)

    walks: Counter[ir.Graph] = dataclasses.field(default_factory=Counter)
    # What each declared name stands for.
    meanings: ChainMap[dims.Dim, dims.Dim] = dataclasses.field(default_factory=ChainMap)

    def graph(self, graph: ir.Graph, inputs: Sequence[Facts]) -> list[Facts]:
        self.walks[graph] += 1
        if self.walks[graph] > limits.MAX_WALKS_OF_A_LOOP:
            raise OpfuseError(
                f"the loops around the graph '{graph.name}' are nested too deeply for its shapes to settle"
            )
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                set_facts(value, Facts.of_tensor(value.const_value))
        # Two branches may use one name for different sizes, and only one of them runs.
        self.meanings = self.meanings.new_child()
        try:
            for index, value in enumerate(graph.inputs):
                self._record(value, inputs[index] if index < len(inputs) else UNKNOWN, ())
            for node in graph:
                self.node(node)
        finally:
            self.meanings = self.meanings.parents
        return [facts_of(value) for value in graph.outputs]

    def node(self, node: ir.Node) -> None:
        node.version = self.opsets.get(node.domain)  # its attributes' defaults depend on it
        call = Call.of(node, self._resolved(node))
        try:
            results = self._outputs(node, call)
        except (*GIVE_UP, IllegalOperandsError):
            results = []
        for index, value in enumerate(node.outputs):
            self._record(value, results[index] if index < len(results) else UNKNOWN, call.inputs)

    def _resolved(self, node: ir.Node) -> dict[str, ir.Attr]:
        if not node.attributes.data:
            return {}
        found = {
            name: self.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            for name, attribute in node.attributes.items()
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def _outputs(self, node: ir.Node, call: Call) -> list[Facts]:
        if node.domain == DOMAIN:
            attributes = {name: attribute.value for name, attribute in call.attributes.items()}
            return OPERATORS[node.op_type].check(call.inputs, attributes)
        if self.functions and node.op_identifier() in self.functions:
            return self._function_call(node.op_identifier(), call)
        if bodies := list(graphs.subgraphs(node)):
            if node.domain == "" and (rule := control_flow.rule_for(node.op_type, self.opsets[""])):
                return rule(call, self.graph)
            for body in bodies:
                self.graph(body, [])
            return []
        if (node.domain, node.op_type) in shapes.LIKE_FIRST_INPUT:
            return [Facts(call.input(0).dtype, call.input(0).shape)]
        if node.domain:
            return infer_with_onnx(call, node.domain, self.opsets)
        if node.op_type == "Constant":
            return [_constant(call)]
        return [
            _with_contents(call, facts, index) for index, facts in enumerate(_standard(call, self.opsets))
        ]

    def _function_call(self, identifier: ir.OperatorIdentifier, call: Call) -> list[Facts]:
        function = self.functions[identifier]
        if not all(map(call.has, range(len(function.inputs)))):
            raise NotKnownError  # an absent input can change what the body's nodes mean
        defaults = {
            name: default for name, default in function.attributes.items() if default.value is not None
        }
        inner = _Walk(
            {**self.opsets, **function.opset_imports},
            {key: other for key, other in self.functions.items() if key != identifier},
            trusting=False,
            arguments={**defaults, **call.attributes},
        )
        return inner.graph(function.graph, [facts or UNKNOWN for facts in call.inputs])

    def _record(self, value: ir.Value, facts: Facts, inputs: Sequence[Facts | None]) -> None:
        if value.type is not None:
            stored = _with_sizes(value, self.sizes)
            self.contradicted.pop(value, None)  # a loop body is walked more than once
            if declarations.contradicts(stored, facts):
                # A graph's declared outputs are its interface, and exporters often get them wrong.
                if not value.is_graph_output() and not value.is_graph_input():
                    self.contradicted[value] = None
                elif value.is_graph_input():
                    self.trusting = False  # the body was declared for other inputs than it gets
            elif self.trusting:
                inherited = {dim for each in inputs if each and each.shape for dim in each.shape}
                # A subgraph's input may vary between iterations in ways that its declaration ignores.
                if value.is_graph_input():
                    inherited.update(facts.shape or ())
                stored = declarations.with_meanings(stored, facts, self.meanings)
                facts = declarations.fill_gaps(facts, stored, inherited)
        set_facts(value, _with_placeholders(facts))
