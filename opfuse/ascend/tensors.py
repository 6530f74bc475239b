"""The dtype and shape of each fused node's tensors, for given input sizes."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.ascend.kernels import Kernel
from opfuse.core.graph import graphs
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import Facts, facts_of
from opfuse.core.inference import infer, interface
from opfuse.core.operators.operator import FusedNode, Operand, fused_nodes
from opfuse.errors import OpfuseError
from opfuse.hardware.chips import Chip
from opfuse.hardware.forms import ChipForm

DYNAMIC = -1

# A size; a range (low, high), in which a high of -1 is unbounded; or gears, the only sizes that will be used.
Size = int | tuple[int, int] | list[int] | Set[int]
# The same, in one spelling each.
CheckedSize = int | tuple[int, int] | frozenset[int]


@dataclass(frozen=True)
class TensorSpec:
    dtype: ir.DataType
    shape: tuple[int, ...]
    # One (low, high) for each DYNAMIC in the shape.
    ranges: tuple[tuple[int, int], ...] = ()

    def sized(self, choose: Callable[[int, int], int]) -> tuple[int, ...]:
        """The shape, with `choose(low, high)` for each dynamic dimension."""
        ranges = iter(self.ranges)
        return tuple(choose(*next(ranges)) if dim == DYNAMIC else dim for dim in self.shape)

    @property
    def largest(self) -> tuple[int, ...] | None:
        shape = self.sized(lambda _, high: high)
        return None if DYNAMIC in shape else shape


@dataclass(frozen=True)
class NodeSpec:
    fused: FusedNode
    # One entry for each of the operator's operands; None where the node has none.
    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec | None, ...]
    # The inputs where each dimension is at the top of its range, if that has one.
    largest_inputs: tuple[Facts | None, ...] = ()
    # If chips have the model's node in another form: that node, and its form, in which `fused` is the call.
    source: FusedNode | None = None
    form: ChipForm | None = None
    # The generated operator, if there is one. `fused` is then a call of it.
    kernel: Kernel | None = None


def _range(exact: Dim, low: Dim, high: Dim, may_be_empty: bool) -> tuple[int, int]:
    if isinstance(low, int) and isinstance(high, int):
        return max(0, min(low, high)), max(low, high)
    if isinstance(low, int):
        return max(0, low), DYNAMIC
    return 0 if may_be_empty and low != exact else 1, DYNAMIC


def _spec(fused: FusedNode, exact: Facts, low: Facts, high: Facts, *, may_be_empty: bool) -> TensorSpec:
    if exact.dtype is None or exact.shape is None or low.shape is None or high.shape is None:
        raise OpfuseError(
            f"{graphs.describe(fused.node)}: Ascend needs the dtype and rank of every operand; "
            "declare them in the model's value_info"
        )
    dynamic = [axis for axis, dim in enumerate(exact.shape) if not isinstance(dim, int)]
    shape = tuple(dim if isinstance(dim, int) else DYNAMIC for dim in exact.shape)
    ranges = (_range(exact.shape[axis], low.shape[axis], high.shape[axis], may_be_empty) for axis in dynamic)
    return TensorSpec(exact.dtype, shape, tuple(ranges))


def _gears(name: str, sizes: list[int] | Set[int]) -> frozenset[int]:
    if not all(isinstance(each, int) and each >= 1 for each in sizes):
        raise OpfuseError(f"each gear of the dimension '{name}' must be a size of 1 or more, not {sizes!r}")
    if len(set(sizes)) < 2:
        raise OpfuseError(f"the dimension '{name}' needs at least two different gears, or else one size")
    return frozenset(sizes)


def checked_size(name: str, size: Size) -> CheckedSize:
    """A list of two is a range, as JSON spells one, so two gears have to be a set."""
    if isinstance(size, Set) or (isinstance(size, list) and len(size) != 2):
        return _gears(name, size)
    match size:
        case int(fixed) if fixed >= 1:
            return fixed
        case (int(low), int(high)) if low >= 0 and (high == DYNAMIC or high >= max(low, 1)):
            return low, high
    raise OpfuseError(
        f"the dimension '{name}' needs a size of 1 or more, or a range (low, high) from 0 up, "
        f"or a set of gears, not {size!r}"
    )


def _span(size: CheckedSize) -> int | tuple[int, int]:
    return (min(size), max(size)) if isinstance(size, frozenset) else size


def node_specs(
    model: ir.Model,
    sizes: Mapping[str, Size],
    chip: Chip | None = None,
    kernels: Mapping[ir.Node, Kernel] | None = None,
) -> list[NodeSpec]:
    """Derived dimensions such as batch*seq get their range by inferring the model at both ends of it.

    Gears count as the range that they span.
    With a chip, which must run every node, each is in the form that it has there.
    """
    interface.check_dimension_names(model, sizes)
    spans = {name: _span(checked_size(name, size)) for name, size in sizes.items()}
    kernels = kernels or {}
    nodes = [
        kernels[each.node].call_for(each) if each.node in kernels else each
        for each in fused_nodes(model.graph)
    ]
    for fused in nodes:  # a chip needs room for a required output even where the model leaves it out
        given, required = len(fused.node.outputs), sum(not slot.optional for slot in fused.operator.outputs)
        fused.node.resize_outputs(max(given, required))
        for value in fused.node.outputs[given:]:
            value.name = ""
    forms = {
        fused.node: ChipForm.of(fused, chip.family) for fused in nodes if chip and fused.operator.chip_nodes
    }
    calls = [forms[fused.node].call if fused.node in forms else fused for fused in nodes]
    values = [value for fused in calls for value in (*fused.inputs, *fused.node.outputs) if value is not None]
    fixed = {name: size for name, size in spans.items() if isinstance(size, int)}
    ranged = {name: size for name, size in spans.items() if not isinstance(size, int)}
    lows = {name: low for name, (low, _) in ranged.items()}
    highs = {name: high for name, (_, high) in ranged.items() if high != DYNAMIC}

    def facts_at(ends: Mapping[str, int]) -> dict[ir.Value, Facts]:
        infer(model, {**fixed, **ends})
        for fused in nodes:
            if fused.node in forms:
                forms[fused.node].infer(fused.input_facts)
        return {value: facts_of(value) for value in values}

    exact = facts_at({})
    runs = exact, facts_at(lows) if lows else exact, facts_at(highs) if highs else exact
    if sizes:
        infer(model)

    def specs(
        fused: FusedNode, slots: Sequence[Operand], operands: list[ir.Value | None]
    ) -> tuple[TensorSpec | None, ...]:
        return tuple(
            _spec(fused, *(run[v] for run in runs), may_be_empty=0 in lows.values())
            if v is not None and (v.name or not slot.optional)
            else None
            for slot, v in zip(slots, operands, strict=True)
        )

    return [
        NodeSpec(
            fused,
            specs(fused, fused.operator.inputs, fused.inputs),
            specs(
                fused,
                fused.operator.outputs,
                [*fused.node.outputs, *[None] * (len(fused.operator.outputs) - len(fused.node.outputs))],
            ),
            tuple(None if value is None else runs[2][value] for value in fused.inputs),
            source if source.node in forms else None,
            forms.get(source.node),
            kernels.get(source.node),
        )
        for source, fused in zip(nodes, calls, strict=True)
    ]
