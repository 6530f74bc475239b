"""Builds nodes that belong to no graph yet, in the spelling of a given opset."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from opfuse.core.building.provenance import Origin
from opfuse.core.building.weights import Catalogue
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    INT64,
    Facts,
    dtype_of,
    facts_of,
    known_shape,
    set_facts,
    shape_of,
)
from opfuse.core.inference import infer_new_node
from opfuse.core.inference.engine import set_results
from opfuse.core.operators.operator import DOMAIN, OPERATORS, Operator, keep_check
from opfuse.errors import OpfuseError

# A key in the `meta` of a node whose operands are float32 only because `Builder.in_float32` cast them.
WIDENED = "opfuse.widened"


class Builder:
    """`b.Mul(x, y)` adds a standard node. Lower-case helpers hide what differs between opsets.

    Every new value has its facts at once, so later steps can depend on them.
    """

    def __init__(self, opset: int, catalogue: Catalogue | None = None, for_chip: bool = False) -> None:
        self.opset = opset
        # Whether the target is a chip, where a rewrite may pay that does not on a CPU.
        self.for_chip = for_chip
        # What the model already stores.
        self.catalogue = catalogue or Catalogue()
        self._widens = self._in_body = False
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        # The value that stands in for each weight, and how it differs.
        self.stand_ins: list[tuple[ir.Value, ir.Value, Origin]] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self._standard(op_type, inputs, attributes)

    def _standard(self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> ir.Value:
        first = next((each for each in inputs[op_type == "Where" :] if isinstance(each, ir.Value)), None)
        inputs = [
            self.like(each, first) if isinstance(each, int | float) and first else each for each in inputs
        ]
        narrow = [each for each in inputs if each and dtype_of(each) == BFLOAT16] if self._widens else []
        if not narrow or op_type in ("Cast", "CastLike", "Shape"):
            return self.node("", op_type, inputs, attributes).outputs[0]
        wide = [self.cast(each, FLOAT32) if each and each in narrow else each for each in inputs]
        result = self.node("", op_type, wide, attributes).outputs[0]
        return self.cast(result, BFLOAT16) if dtype_of(result) == FLOAT32 else result

    @contextlib.contextmanager
    def writing_for(self, operator: Operator, is_body: bool = False) -> Iterator[None]:
        """ONNX Runtime has no bfloat16 arithmetic, so functions that do not cast it themselves get Casts.

        A body is all standard nodes, so there another operator stands for its own body.
        """
        before = self._widens, self._in_body
        self._widens, self._in_body = not operator.handles_bfloat16, is_body
        try:
            yield
        finally:
            self._widens, self._in_body = before

    def node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: dict[str, Any],
        output_count: int = 1,
    ) -> ir.Node:
        node = self._add(domain, op_type, inputs, ir.convenience.convert_attributes(attributes), output_count)
        infer_new_node(node, {"": self.opset})
        return node

    def _add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        output_count: int,
    ) -> ir.Node:
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        self.nodes.append(ir.Node(domain, op_type, inputs, attributes, num_outputs=output_count))
        return self.nodes[-1]

    def fused(self, operator: Operator, *inputs: ir.Value | None, **attributes: Any) -> Sequence[ir.Value]:
        """A fused node with every attribute spelled out, and every output that these inputs give."""
        if operator.name not in OPERATORS:
            raise OpfuseError(f"{operator.name} is not registered; pass it to opfuse.plugins.register")
        is_registered = OPERATORS[operator.name] is operator
        with operator.named_in_refusals():
            complete, operator = operator.complete(attributes), operator.for_call(attributes)
            expected = operator.check([None if v is None else facts_of(v) for v in inputs], complete)
        if self._in_body:
            if operator.body is None:
                raise OpfuseError(f"a body cannot use {operator.name}, which has no body")
            with self.writing_for(operator, is_body=True):
                return operator.results("body", expected, self, *operator.padded(inputs), **complete)
        stored = [each.stored(complete[each.name]) for each in operator.attributes]
        node = self._add(DOMAIN, operator.name, inputs, stored, len(expected))
        if is_registered:
            keep_check(node, operator, complete, expected)
            set_results(node, expected)
        else:  # the node means whatever has the name
            infer_new_node(node, {"": self.opset})
        return node.outputs

    def replay(self, node: ir.Node, x: ir.Value) -> ir.Value:
        """What a standard node would give with x as its first input."""
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return self.node("", node.op_type, [x, *node.inputs[1:]], attributes).outputs[0]

    def keep_only(self, results: Iterable[ir.Value]) -> None:
        """Drop the nodes that these results do not need."""
        wanted, kept = set(results), []
        for node in reversed(self.nodes):
            if any(graphs.is_used(value) or value in wanted for value in node.outputs):
                kept.append(node)
            else:
                graphs.disconnect(node)
        self.nodes = kept[::-1]

    def discard(self) -> None:
        """Let go of the graph's values, leaving no trace of what was built."""
        for node in self.nodes:
            graphs.disconnect(node)

    def constant(self, data: npt.ArrayLike, dtype: ir.DataType | None = INT64, name: str = "") -> ir.Value:
        array = np.asarray(data, None if dtype is None else dtype.numpy())
        return self.stored(ir.Tensor(array), name)

    def stored(self, tensor: ir.TensorProtocol, name: str = "") -> ir.Value:
        value = ir.Value(name=name or None, const_value=tensor)
        set_facts(value, Facts.of_tensor(tensor))
        self.constants.append(value)
        return value

    def instead_of(
        self, weight: ir.Value, new: ir.Value, transposed: bool = False, negated: bool = False
    ) -> ir.Value:
        """Note that `new` holds a weight's numbers in another shape, so that `grad` can find them again."""
        shape = tuple(dims.as_ints(shape_of(weight)) or ())
        self.stand_ins.append((weight, new, Origin(weight.name or "", "", shape, transposed, negated)))
        return new

    def like(self, number: float, value: ir.Value) -> ir.Value:
        """A scalar of the value's dtype."""
        return self.constant(number, dtype_of(value))

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return value if dtype_of(value) == dtype else self.Cast(value, to=int(dtype))

    def in_float32(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """A Gemm or MatMul of inputs cast to float32. The model written for ATC multiplies before the cast."""
        given = [each for each in inputs if each is not None]
        result = self._standard(op_type, [self.cast(each, FLOAT32) for each in given], attributes)
        self.nodes[-1].meta[WIDENED] = dtype_of(given[0]) != FLOAT32
        return result

    def _with_axes(self, op_type: str, x: ir.Value, axes: Sequence[int], since: int, **more: int) -> ir.Value:
        """`since` is the opset that turned the axes from an attribute into an input."""
        if self.opset >= since:
            return self._standard(op_type, [x, self.constant(axes)], more)
        return self._standard(op_type, [x], {"axes": list(axes), **more})

    # Opsets before 11 have no negative axes, so these three take non-negative ones.
    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._with_axes("Unsqueeze", x, axes, 13) if axes else x

    def squeeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._with_axes("Squeeze", x, axes, 13) if axes else x

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int], keep: bool = False) -> ir.Value:
        return self._with_axes(op_type, x, axes, 13 if op_type == "ReduceSum" else 18, keepdims=int(keep))

    def as_vector(self, x: ir.Value) -> ir.Value:
        return x if len(known_shape(x)) == 1 else self.Reshape(x, self.constant([-1]))

    def as_matrix(self, x: ir.Value) -> ir.Value:
        """x with all axes but the last merged."""
        rank = len(known_shape(x))
        return x if rank == 2 else self.Flatten(x, axis=rank - 1)

    def reshape_like(self, x: ir.Value, model: ir.Value) -> ir.Value:
        """x in the shape of `model`, which has as many elements."""
        shape = known_shape(model)
        if shape_of(x) == shape:
            return x
        sizes = dims.as_ints(shape)
        return self.reshape(x, self.Shape(model) if sizes is None else self.constant(sizes), shape)

    def reshape(self, x: ir.Value, target: ir.Value, shape: dims.Shape) -> ir.Value:
        """Reshape to `target`, which is known to hold `shape`, where a 0 is a size like any other."""
        if self.opset >= 14:
            result = self.Reshape(x, target, allowzero=1)
        else:
            if self.opset >= 8 and not all(dims.is_nonnegative(dim - 1) for dim in shape[1:]):
                # Here a 0 copies the input's size, so give the input its zeros in the same places.
                x = self.Expand(self.as_vector(x), self.cast(self.cast(target, BOOL), INT64))
            result = self.Reshape(x, target)
        set_facts(result, Facts(dtype_of(x), shape))
        return result
