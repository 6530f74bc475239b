"""Puts back the weights that fusing reshaped, negated, transposed or shared, for as long as `grad` needs them."""

import math

import onnx_ir as ir

from opfuse.core.building import provenance, weights
from opfuse.core.building.builder import Builder
from opfuse.core.building.provenance import Origin
from opfuse.core.graph import graphs
from opfuse.core.graph.names import Names
from opfuse.core.inference import stored_tensor
from opfuse.core.rules.editing import Editor
from opfuse.errors import OpfuseError, did_you_mean

_USE_THE_ORIGINAL = "take the gradient of the original model, and optimise afterwards"


class Originals:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._graph = model, model.graph
        self._origins = provenance.read(model)
        self._pending = list(self._origins)
        self._values = {
            v.name or "": v for v in graphs.defined_values(model.graph) if provenance.is_weight_or_input(v)
        }
        self._builder = Builder(model.opset_imports.get("", 1))
        # Each value that is computed from an original weight again, and the stored one that it replaces.
        self._replaced: list[tuple[ir.Value, ir.Value]] = []
        self.notes: list[str] = []

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._values, *(each.name for each in self._origins)]))

    def value(self, name: str) -> ir.Value:
        """The input or weight of this name, read by everything that read it in the original."""
        if name not in self.names:
            raise OpfuseError(f"the model has no input or weight '{name}'{did_you_mean(name, self.names)}")
        if rule := next(
            (each.folded_by for each in self._origins if each.name == name and each.folded_by), ""
        ):
            raise OpfuseError(
                f"the pass {rule} folded '{name}' away; optimise with --skip {rule}, or {_USE_THE_ORIGINAL}"
            )
        # First, the readers that only borrow this weight let go of it.
        own = [each for each in self._pending if each.name == name or (each.reader and each.now == name)]
        for origin in sorted(own, key=lambda each: not each.reader):
            if origin in self._pending:  # restoring an earlier one may have taken it
                self._pending.remove(origin)
                self._restore(origin, name)
        if name not in self._values:
            raise OpfuseError(f"the model's record of '{name}' is damaged; {_USE_THE_ORIGINAL}")
        if twins := [node.outputs[0].name for node in self._values[name].consumers() if _is_alias(node)]:
            self.notes.append(
                f"The model also reads '{name}' as '{twins[0]}', as exporters do with weights that happen to be "
                "equal. Its gradient is the sum over all those uses."
            )
        return self._values[name]

    def _restore(self, origin: Origin, wanted: str) -> None:
        stand_in = (
            self._values.get(origin.now)
            if origin.reader or origin.now not in self.names
            else self.value(origin.now)
        )
        stored = None if stand_in is None else stand_in.const_value or stored_tensor(stand_in)
        uses = [
            (node, index)
            for node, index in (stand_in.uses() if stand_in else ())
            if not origin.reader or (node.name, index) == (origin.reader, origin.index)
        ]
        if stand_in is None or stored is None or not uses or stored.size != math.prod(origin.shape):
            raise OpfuseError(f"the model was changed where it read '{wanted}'; {_USE_THE_ORIGINAL}")
        if origin.reader:
            self.notes.append(
                f"'{origin.name}' and '{origin.now}' are two weights with the same numbers, and each has its own "
                "gradient. If they were tied before the export, ask for both and add them."
            )
        b = self._builder
        if origin.name not in self._values:
            self._values[origin.name] = b.stored(_undone(stored, origin), origin.name)
        new = b.Neg(self._values[origin.name]) if origin.negated else self._values[origin.name]
        new = b.Transpose(new, perm=[1, 0]) if origin.transposed else b.reshape_like(new, stand_in)
        if new.producer() not in b.nodes:
            new = b.Identity(new)
        for node, index in uses:
            node.replace_input_with(index, new)
        self._replaced.append((new, stand_in))

    def insert(self) -> None:
        """Add what `value` built to the graph."""
        Editor(self._graph, Names(self._model)).append(
            self._builder, [new for new, _ in self._replaced], "original"
        )
        graphs.sort(self._graph)

    def finish(self, keep: bool) -> None:
        """Go back to the stored stand-ins, unless the originals are to stay."""
        for new, stand_in in reversed(self._replaced) if not keep else ():
            new.replace_all_uses_with(stand_in)
        Editor(self._graph, Names(self._model)).remove_dead(
            [value for pair in self._replaced for value in pair]
        )
        if keep:
            provenance.write(self._model, self._pending)


def _is_alias(node: ir.Node) -> bool:
    return node.graph is not None and graphs.is_op(node, "Identity") and not node.outputs[0].is_graph_output()


def _undone(stored: ir.TensorProtocol, origin: Origin) -> ir.TensorProtocol:
    if origin.transposed:
        return weights.transposed(stored)
    return (
        ir.Tensor(-stored.numpy().reshape(origin.shape))
        if origin.negated
        else weights.reshaped(stored, origin.shape)
    )
