"""Walks the path from the result back, and appends the nodes of every gradient."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

import opfuse.autodiff.rules  # noqa: F401  (registers the rules)
from opfuse.autodiff import shifts
from opfuse.autodiff.originals import Originals
from opfuse.autodiff.path import Path, open_path
from opfuse.autodiff.site import RULES, NoGradientError, Site, wide_dtype
from opfuse.core.building.adjoints import filled
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import Facts, dtype_of, facts_of, set_facts, shape_of
from opfuse.core.graph.names import Names, claim
from opfuse.core.inference.declarations import declare
from opfuse.core.operators.operator import DOMAIN, FusedNode, skip_unread_outputs
from opfuse.core.rules.editing import Editor
from opfuse.errors import OpfuseError, did_you_mean

_OLDEST_OPSET = 9
_Gradients = Sequence[ir.Value | None]
# Rewrites the finished model, given `_Backward.owners` and `_Backward.douts`.
_Rewrite = Callable[[ir.Model, Mapping[ir.Node, ir.Node], Mapping[ir.Node, _Gradients]], None]


def _require_float(value: ir.Value, role: str) -> None:
    facts = facts_of(value)
    if facts.dtype is None or facts.shape is None:
        raise OpfuseError(f"the dtype or rank of {role} '{value.name}' is unknown; declare it in the model")
    if not facts.dtype.is_floating_point():
        raise OpfuseError(f"{role} '{value.name}' is {facts}, and only floats have gradients")


class _Backward:
    def __init__(self, b: Builder, path: Path, result: ir.Value) -> None:
        self._b, self._path, self._result = b, path, result
        self._terms: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._terms[result].append(filled(b, 1, result, wide_dtype(result)))
        # The forward node whose gradient each new node is part of.
        self.owners: dict[ir.Node, ir.Node] = {}
        # The gradients of each forward node's outputs.
        self.douts: dict[ir.Node, _Gradients] = {}
        self.notes: list[str] = []
        for node in reversed(path.nodes):
            first = len(b.nodes)
            try:
                self._step(node)
            except NoGradientError as error:
                raise OpfuseError(f"cannot differentiate {graphs.describe(node)}: {error}") from None
            self.owners.update(dict.fromkeys(b.nodes[first:], node))

    def total(self, value: ir.Value) -> ir.Value | None:
        """The value's gradient in its wide dtype, or None if that is zero."""
        terms = self._terms.pop(value, None)
        return functools.reduce(self._b.Add, terms) if terms else None

    def _step(self, node: ir.Node) -> None:
        douts = self.douts[node] = list(map(self.total, node.outputs))
        if not any(douts):
            return
        if node.domain not in ("", DOMAIN) or (not node.domain and node.op_type not in RULES):
            raise NoGradientError(
                "opfuse has no gradient rule for this operator; choose a --wrt that comes after it"
            )
        for value in (*node.inputs, *node.outputs):
            if value is not None and value.name and None in (dtype_of(value), shape_of(value)):
                raise NoGradientError(
                    f"the dtype or rank of '{value.name}' is unknown; declare it in value_info"
                )
        gradients = (
            self._fused(FusedNode.of(node), douts) if node.domain else list(self._standard(node, douts))
        )
        for value, gradient in zip(node.inputs, gradients, strict=False):
            if value is not None and value in self._path.values and gradient is not None:
                facts = Facts(wide_dtype(value), shape_of(value))
                gradient = self._b.cast(gradient, facts.dtype)
                if gradient.graph is None:
                    set_facts(gradient, facts)
                self._terms[value].append(gradient)

    def _standard(self, node: ir.Node, douts: list[ir.Value | None]) -> Iterator[ir.Value | None]:
        for index, value in enumerate(node.inputs):
            yield (
                RULES[node.op_type](self._b, Site(self._b, node, douts, index))
                if value in self._path.values
                else None
            )

    def _fused(self, fused: FusedNode, douts: _Gradients) -> _Gradients:
        operator, node, settings = fused.operator, fused.node, dict(fused.attributes)
        if operator.bprop is None:
            raise NoGradientError("its operator has neither a bprop nor a body")
        if operator.shift.starts:
            settings["max_cancels"] = shifts.max_cancels(fused, self._path.nodes, self._result)
            if operator.shift.cost and not settings["max_cancels"]:
                self.notes.append(
                    f"The gradient of {graphs.describe(node)} {operator.shift.cost}, "
                    "since the result is not proven to be independent of their maximum."
                )
        absent = [None] * (len(operator.outputs) - len(node.outputs))
        out = [*node.outputs, *absent]
        dout = [
            *(d and self._b.cast(d, dtype_of(y)) for y, d in zip(node.outputs, douts, strict=True)),
            *absent,
        ]
        ends = (out, dout) if len(out) > 1 else (out[0], dout[0])
        with self._b.writing_for(operator):
            gradients = operator.call("bprop", self._b, *fused.inputs, *ends, **settings)
        if len(gradients) != len(operator.inputs) or not all(
            isinstance(each, ir.Value | None) for each in gradients
        ):
            raise OpfuseError(f"{operator.name}: its bprop must give a value or None for each input")
        for slot, gradient, facts in zip(operator.inputs, gradients, fused.input_facts, strict=True):
            if gradient is not None and facts is not None:
                operator.require_like("bprop", slot, facts_of(gradient), facts)
        return gradients


def _require_valid(b: Builder, owners: dict[ir.Node, ir.Node]) -> None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": b.opset}
    for node in b.nodes:
        try:
            if node.domain == DOMAIN and b.opset < FusedNode.of(node).operator.min_opset:
                raise onnx.checker.ValidationError
            if not node.domain:
                onnx.checker.check_node(ir.serde.serialize_node(node), context)
        except onnx.checker.ValidationError as error:
            raise OpfuseError(
                f"cannot differentiate {graphs.describe(owners.get(node, node))}: the gradient's {node.op_type} "
                f"is not valid in opset {b.opset}; export the model with opset 17 or newer"
            ) from error


def _split(given: str | Sequence[str], known: Sequence[str]) -> list[str]:
    """Names may be joined by commas, unless that is a name itself."""
    entries = [given] if isinstance(given, str) else given
    parts = (
        part for each in entries for part in ([each] if each in known else map(str.strip, each.split(",")))
    )
    return list(dict.fromkeys(filter(None, parts)))


def add_gradients(
    model: ir.Model, of: str, wrt: str | Sequence[str], trainable: bool = False, then: _Rewrite | None = None
) -> list[str]:
    """Add the output `<name>_grad` for each name in `wrt`, and return notes. The model must have its facts."""
    graph, opset = model.graph, model.opset_imports.get("", 1)
    if opset < _OLDEST_OPSET:
        raise OpfuseError(f"gradients need opset {_OLDEST_OPSET} or newer, and the model has opset {opset}")
    outputs = [value.name or "" for value in graph.outputs]
    if of not in outputs:
        raise OpfuseError(
            f"the model has no output '{of}'{did_you_mean(of, outputs)}; it has {', '.join(outputs)}"
        )
    originals = Originals(model)
    sources = {name: originals.value(name) for name in _split(wrt, originals.names)}
    if not sources:
        raise OpfuseError("--wrt must name at least one input or weight")
    originals.insert()
    _require_float(graph.outputs[outputs.index(of)], "the output")
    for value in sources.values():
        _require_float(value, "the input or weight")
    path = open_path(model, sources.values(), outputs.index(of))
    if unrelated := [name for name, value in sources.items() if value not in path.values]:
        raise OpfuseError(f"'{of}' does not depend on '{unrelated[0]}' through any float value")

    b, names, results = Builder(opset), Names(model), []
    backward = _Backward(b, path, graph.outputs[outputs.index(of)])
    for name, value in sources.items():
        result = b.cast(backward.total(value) or filled(b, 0, value, wide_dtype(value)), dtype_of(value))
        if result.producer() is None or result.graph is not None or result in results:
            result = b.Identity(result)
        set_facts(result, Facts(dtype_of(value), shape_of(value)))
        result.name = claim(model, f"{name}_grad", names)
        results.append(result)
    Editor(graph, names).append(b, results, "gradient")
    for result in results:
        declare(result)
    graph.outputs.extend(results)
    _require_valid(b, backward.owners)
    skip_unread_outputs(b.nodes)
    originals.finish(keep=trainable)
    for value in sources.values() if trainable else ():
        _make_replaceable(graph, value)
    if then:
        then(model, backward.owners, backward.douts)
    model.ir_version = max(model.ir_version, 4)
    return originals.notes + backward.notes


def _make_replaceable(graph: ir.Graph, weight: ir.Value) -> None:
    if not weight.is_graph_input():
        if not weight.is_initializer():
            raise OpfuseError(f"--trainable: '{weight.name}' is a Constant node, which a run cannot replace")
        declare(weight)
        graph.inputs.append(weight)
