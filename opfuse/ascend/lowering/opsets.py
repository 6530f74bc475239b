"""Moves a model to another opset: all its nodes, or none of them."""

import functools
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from opfuse.ascend.lowering import borrowing, changes, forms, schemas
from opfuse.ascend.lowering.forms import Form, NoFormError, Results
from opfuse.core.building.builder import Builder
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of
from opfuse.core.graph.names import Names
from opfuse.core.inference import infer
from opfuse.core.rules.editing import Editor

# `changes` knows what changed after this opset, and nothing older.
_LOWEST_TARGET = 16
_SOFTMAXES = "Softmax", "LogSoftmax", "Hardmax"
_IR_WITH_FREE_INITIALIZERS = 4


def _has_same_signature(op_type: str, source: int, target: int) -> bool:
    old, new = schemas.schema_of(op_type, source), schemas.schema_of(op_type, target)
    if old is None or new is None or new.deprecated:
        return False
    return old.attributes.keys() == new.attributes.keys() and len(old.inputs) == len(new.inputs)


@dataclass
class _Plan:
    """Every node's form in the target opset. The model is untouched until `apply`."""

    target: int
    dtypes_in_use: set[ir.DataType]
    replaced: dict[ir.Node, tuple[dict[ir.Value, ir.Value], Builder]] = field(default_factory=dict)
    refusals: list[tuple[ir.Node, str]] = field(default_factory=list)

    def add(self, node: ir.Node, source: int) -> None:
        if node.domain or schemas.is_unchanged(node.op_type, source, self.target):
            return
        b = Builder(self.target)
        try:
            if any(True for _ in graphs.subgraphs(node)) or node.op_type == "Constant":
                self._require_fit(node, source)
                return
            results = self._write(b, node, source)
            if not self._is_copy(b, node):
                self.replaced[node] = forms.replacement_of(node, results), b
                return
        except NoFormError as error:
            self.refusals.append((node, str(error)))
        b.discard()

    def _require_fit(self, node: ir.Node, source: int) -> None:
        if node.op_type == "Scan" and source < 9:
            raise NoFormError("it has a batch axis, which later opsets dropped")
        schemas.relabelled(node, source, self.target)
        schemas.require_valid(node, source, self.target, self.dtypes_in_use)

    @staticmethod
    def _is_copy(b: Builder, node: ir.Node) -> bool:
        if len(b.nodes) != 1:
            return False
        [new] = b.nodes
        is_same_call = (new.op_type, tuple(new.inputs)) == (node.op_type, tuple(node.inputs))
        return is_same_call and dict(new.attributes) == dict(node.attributes)

    def _write(self, b: Builder, node: ir.Node, source: int) -> Results:
        """Add the form of a node of the opset `source` to the builder."""
        if source < self.target:
            return self._raise(b, node, source)
        undone = [each for each in changes.UNDO.get(node.op_type, ()) if self.target < each[0] <= source]
        if undone:
            since, form = max(undone, key=lambda each: each[0])
            schemas.relabelled(node, source, since)  # the form knows no later change
            return self._write_through(b, node, form, since - 1)
        try:
            attributes = schemas.relabelled(node, source, self.target)
            schemas.require_valid(node, source, self.target, self.dtypes_in_use)
        except NoFormError:
            opset = borrowing.body_opset(node.op_type, source)
            if opset is None or node.op_type in changes.UNDO:
                raise
            return self._write_through(
                b, node, functools.partial(borrowing.function_body, opset=source), opset
            )
        return b.node("", node.op_type, node.inputs, attributes, len(node.outputs)).outputs

    def _write_through(self, b: Builder, node: ir.Node, form: Form, opset: int) -> Results:
        """Draft a form in an opset of its own, and write each of its nodes in turn."""
        draft = Builder(opset)
        try:
            results = form(draft, node)
            wanted = forms.replacement_of(node, results).values()
            draft.keep_only([*wanted, *filter(None, results[:1])])
            b.constants += draft.constants
            written: dict[ir.Value | None, ir.Value | None] = {}
            for each in draft.nodes:
                for index, value in enumerate(each.inputs):
                    graphs.set_input(each, index, written.get(value, value))
                # The draft's later nodes still read these, which shows an inner form what it must give.
                written.update(zip(each.outputs, self._write(b, each, opset), strict=False))
            return [written.get(value, value) for value in results]
        finally:
            draft.discard()

    def _raise(self, b: Builder, node: ir.Node, source: int) -> Results:
        if node.op_type in ("Upsample", "Resize") and source < 11 <= self.target:
            return self._write_through(b, node, changes.upsample, 11)
        has_new_meaning = source < 7 or (node.op_type in _SOFTMAXES and source < 13 <= self.target)
        if has_new_meaning or not _has_same_signature(node.op_type, source, self.target):
            return borrowing.raised(b, node, source)
        self._require_fit(node, source)
        return b.node("", node.op_type, node.inputs, forms.attributes_of(node), len(node.outputs)).outputs

    def discard(self) -> None:
        for _, b in self.replaced.values():
            b.discard()

    def apply(self, model: ir.Model) -> None:
        names = Names(model)
        for graph in graphs.graphs_within(model.graph):
            editor = Editor(graph, names)
            for node in [each for each in graph if each in self.replaced]:
                forms.put_in(editor, node, *self.replaced[node])
            editor.finish()
        model.opset_imports[""] = self.target
        model.ir_version = max(model.ir_version, _IR_WITH_FREE_INITIALIZERS)
        infer(model)


def _plan(model: ir.Model, source: int, target: int) -> _Plan:
    values = (value for graph in graphs.graphs_within(model.graph) for value in graphs.defined_values(graph))
    plan = _Plan(target, {dtype for dtype in map(dtype_of, values) if dtype is not None})
    for node in graphs.all_nodes(model.graph):
        plan.add(node, source)
    return plan


def convert(model: ir.Model, opset: int) -> list[str]:
    """Move a model, which has its facts and no local functions, to `opset`. Returns notes for the user.

    If a node has no form there, the model goes to the nearest opset in which every node has one, which may
    be its own. `model.opset_imports` tells.
    """
    source = model.opset_imports.get("", opset)
    if source > onnx.defs.onnx_opset_version():
        return [f"The model stays at opset {source}, which this onnx package does not know: upgrade it."]
    step = 1 if opset < source else -1
    first = max(opset, min(source, _LOWEST_TARGET)) if opset < source else opset
    refusals: list[tuple[ir.Node, str]] = []
    for target in range(first, source, step):
        plan = _plan(model, source, target)
        if not plan.refusals:
            plan.apply(model)
            break
        plan.discard()
        refusals = refusals or plan.refusals
    reached = model.opset_imports.get("", opset)
    if first != opset and not refusals:
        return [
            f"The model is at opset {reached}, not {opset}: opfuse lowers no further than {_LOWEST_TARGET}."
        ]
    return [
        f"The model is at opset {reached}, not {opset}, because of {nodes}: {reason}."
        for nodes, reason in forms.grouped(refusals)
    ]
