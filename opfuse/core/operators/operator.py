"""The record that defines a fused operator. Everything else is a generic walk over it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opfuse.chip_families import Family as Family
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import FLOAT16, FLOAT32, FLOAT_TYPES, Array, Facts, dtype_name, facts_of
from opfuse.core.operators.npu_plugin import NpuPlugin
from opfuse.core.operators.operands import Attribute as Attribute
from opfuse.core.operators.operands import Case as Case
from opfuse.core.operators.operands import IllegalOperandsError as IllegalOperandsError
from opfuse.core.operators.operands import Indices as Indices
from opfuse.core.operators.operands import Operand as Operand
from opfuse.core.operators.operands import require as require
from opfuse.core.operators.ownership import RESERVED
from opfuse.core.operators.shifts import ShiftRule
from opfuse.errors import OpfuseError, counted

DOMAIN = "ai.opfuse"
DOMAIN_VERSION = 1
_CHECKED = "opfuse.checked"
_CONVERTED_LATER = (
    "the model was converted to float16 after it was fused, convert the original first and optimise that, "
    "or run `opfuse expand` on the float32 model before converting it"
)


def same_shape(first: Facts, *_: Facts | None, **__: Any) -> list[dims.Shape | None]:
    return [first.shape]


def _missing(*_: Any, **__: Any) -> Any:
    raise NotImplementedError("the record has no `compute`")


def _one_per_output(results: Any) -> list[Any]:
    """A function may return its only result bare. A tuple of sizes is one shape."""
    is_shape = isinstance(results, tuple) and all(isinstance(each, int | dims.Expr) for each in results)
    return list(results) if isinstance(results, list | tuple) and not is_shape else [results]


@dataclass(frozen=True)
class Operator:
    """An operator of the `ai.opfuse` domain.

    `infer`, `body` and `compute` take the inputs in order, with None for an absent one, and the
    attributes by keyword. Each returns one result per output, leaving out those it cannot give.
    """

    name: str
    summary: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: tuple[Attribute, ...] = ()
    # The dtypes that each type variable may take on a CPU.
    types: Mapping[str, tuple[ir.DataType, ...]] = field(default_factory=lambda: {"T": FLOAT_TYPES})
    # The chips that have the operator, each with the type variables that it narrows.
    chips: Mapping[Family, Mapping[str, tuple[ir.DataType, ...]]] = field(
        default_factory=lambda: {family: {} for family in Family}
    )
    # Facts -> output shapes. Calls `require` for what is wrong in every run, and lets unknowns pass.
    infer: Callable[..., Any] = same_shape
    # (Builder, values) -> values, in standard nodes. It may look at dtypes and ranks, but not at sizes.
    body: Callable[..., Any] | None = None
    # Arrays -> arrays. Written apart from `body`, so that comparing the two proves something.
    compute: Callable[..., Any] = _missing
    # The oldest opset in which `body` can be written.
    min_opset: int = 7
    # Whether Huawei documents compiling it with `atc --singleop`, and not just calling it through aclnn.
    has_graph_prototype: bool = False
    # Like `infer`, for the further limits that the chips have. It returns nothing.
    chip_limits: Callable[..., None] | None = None
    # The aclnn call's arguments by name, where they are not the inputs, the attributes and the outputs.
    aclnn_order: tuple[str, ...] = ()
    # (Generator, random arrays, attributes) -> (arrays, attributes) that make a meaningful test case.
    example: Callable[..., tuple[Sequence[Array | None], Mapping[str, Any]]] | None = None
    # (Builder, inputs..., out, dout) -> each input's gradient, or None where nothing depends on it.
    # With several outputs, out and dout are lists. Without a bprop, the body is differentiated.
    bprop: Callable[..., Any] | None = None
    # How MindSpore may fuse it with its neighbours.
    fusion_type: str = "OPAQUE"
    # The layouts on a chip: each is one format for all operands, or one per operand. Any dtypes go with any.
    formats: tuple[str | tuple[str, ...], ...] = ("ND",)
    # One of opfuse's own. This is also the default of the next three.
    built_in: bool = False
    # Whether opfuse's library has a C++ kernel for it, which only a built-in operator can have.
    has_kernel: bool | None = None
    # Whether `body` and `bprop` cast bfloat16 themselves. Otherwise the Builder casts around each node.
    handles_bfloat16: bool | None = None
    # Whether Huawei ships it in CANN. Read it through `is_huaweis`.
    in_cann: bool | None = None
    # For an operator that gives or reads row statistics: how they depend on what was subtracted.
    shift: ShiftRule = field(default_factory=ShiftRule)
    # (Chip, each input's shape or None, attributes) -> the Plan by which the chip cuts up the work.
    tiling: Callable[..., Any] | None = None
    # For one that no chip has: rules may use it on the way to this other one, where the chip has that.
    step_towards: Operator | None = None
    # FusedNode -> why ONNX Runtime would run plain nodes faster, or None.
    cpu_objection: Callable[[FusedNode], str | None] | None = None
    # Like `body`, for the nodes that then take its place, if they are not the body. They may be fused ones.
    plain_nodes: Callable[..., Any] | None = None
    # Whether its kernel saves work for each output that has no name.
    skips_unnamed_outputs: bool = False
    # Like `infer`, but for each input the Indices that it holds, or None. Verification draws inputs by them.
    indices: Callable[..., Any] | None = None
    # The eager call's arguments, where they are not the inputs and then the attributes.
    eager_order: tuple[str, ...] = ()
    # The calls that `check_op` tries.
    cases: tuple[Case, ...] = ()
    # Like `chip_limits`, for those that hold on one family alone.
    family_limits: Mapping[Family, Callable[..., None]] = field(default_factory=dict)
    # The aclnn function, where it is not "aclnn" and the operator's name.
    aclnn_name: str = ""
    # The C types of the aclnn call's arguments by name, where they are not the usual ones.
    aclnn_types: Mapping[str, str] = field(default_factory=dict)
    # For one that chips have in another form: (Builder, Family, values) -> values, from one node of a chip's
    # operator and standard nodes around it. It may look at sizes, and calls `require` where it cannot.
    chip_nodes: Callable[..., Any] | None = None
    # (Builder, values) -> the inputs of an equal call without the cpu_only ones. A chip's model gets that call.
    chip_inputs: Callable[..., Any] | None = None
    # Where not all dtypes go together on a chip: (Family, each input's dtype) -> why these do not, or None.
    chip_dtype_clash: Callable[..., str | None] | None = None
    # For a built-in one that ATC parses by itself, as an `NPU*` node.
    npu_plugin: NpuPlugin | None = None
    # For a built-in one whose operands depend on its attributes: attributes -> the record of such a call.
    specialised: Callable[..., Operator] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "has_kernel", self.built_in and self.has_kernel is not False)
        if self.handles_bfloat16 is None:
            object.__setattr__(self, "handles_bfloat16", self.built_in)

    @property
    def is_huaweis(self) -> bool:
        """Worked out on demand, so that a user's copy of a built-in record does not inherit the claim."""
        return self.built_in if self.in_cann is None else self.in_cann

    def for_call(self, attributes: Mapping[str, Any]) -> Operator:
        """The record that describes a call with these attributes, which for most operators is this one."""
        return self.specialised(**self.complete(attributes)) if self.specialised else self

    def call(self, part: str, /, *operands: Any, **attributes: Any) -> list[Any]:
        """The results of one of the record's functions. An exception in it names the operator."""
        return self._guarded(part, getattr(self, part), *operands, **attributes)

    def dtype_clash(self, family: Family, inputs: Sequence[ir.DataType | None]) -> str | None:
        """Why these chips do not take the inputs' dtypes together, if they do not."""
        reason: str | None = (
            self.call("chip_dtype_clash", family, *inputs)[0] if self.chip_dtype_clash else None
        )
        return reason

    def check_limits(
        self, family: Family, inputs: Sequence[Facts | None], attributes: Mapping[str, Any]
    ) -> None:
        """Raises IllegalOperandsError if the call breaks a limit of these chips."""
        if clash := self.dtype_clash(family, [each.dtype if each else None for each in inputs]):
            raise IllegalOperandsError(clash)
        for part, limits in (
            ("chip_limits", self.chip_limits),
            ("family_limits", self.family_limits.get(family)),
        ):
            if limits is not None:
                self._guarded(part, limits, *inputs, **attributes)

    def _guarded(
        self, part: str, function: Callable[..., Any], /, *operands: Any, **attributes: Any
    ) -> list[Any]:
        try:
            return _one_per_output(function(*operands, **attributes))
        except OpfuseError:
            raise
        except Exception as error:  # a user's function may raise anything
            raise OpfuseError(f"{self.name}: its {part} raised {type(error).__name__}: {error}") from error

    def require_like(self, part: str, slot: Operand, got: Facts, want: Facts) -> None:
        """Refuse a result of one of the record's functions whose dtype or shape is provably wrong."""
        if got.contradicts(want):
            raise OpfuseError(f"{self.name}: its {part} gave {got} for {slot.name}, which must be {want}")

    def combinations(self, allowed: Mapping[str, Sequence[ir.DataType]]) -> list[list[ir.DataType]]:
        """The dtypes of the inputs and outputs, for each choice among the type variables' allowed ones."""
        choices = (dict(zip(allowed, each, strict=True)) for each in itertools.product(*allowed.values()))
        return [
            [types[slot.dtype] if isinstance(slot.dtype, str) else slot.dtype for slot in self.operands]
            for types in choices
        ]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *self.inputs, *self.outputs

    @functools.cached_property
    def _attributes_by_name(self) -> dict[str, Attribute]:
        return {attribute.name: attribute for attribute in self.attributes}

    def complete(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, with defaults filled in."""
        known = self._attributes_by_name
        if attributes.keys() != known.keys():
            for name, each in known.items():
                require(name in attributes or not each.required, f"{name} is required")
            names = ", ".join(known) or "none"
            for name in attributes:
                require(name in known, f"there is no attribute '{name}'; there are {names}")
        return {name: each.convert(attributes.get(name, each.default)) for name, each in known.items()}

    def padded(self, inputs: Sequence[Any]) -> list[Any]:
        absent = len(self.inputs) - len(inputs)
        if absent < 0:
            raise IllegalOperandsError(f"it takes {len(self.inputs)} inputs, not {len(inputs)}")
        return [*inputs, *[None] * absent]

    def bind_types(self, inputs: Sequence[Facts | None]) -> dict[str, ir.DataType]:
        """The dtype of each type variable that these inputs fix."""
        bound: dict[str, ir.DataType] = {}
        for slot, facts in zip(self.inputs, self.padded(inputs), strict=True):
            if facts is None and not slot.optional:
                raise IllegalOperandsError(f"the input {slot.name} is required")
            if facts is not None and slot.chip_only:
                raise IllegalOperandsError(f"opfuse does not implement the input {slot.name}")
            if facts is None or facts.dtype is None:
                continue
            if isinstance(slot.dtype, str):
                allowed = (bound[slot.dtype],) if slot.dtype in bound else self.types[slot.dtype]
                bound[slot.dtype] = facts.dtype
            else:
                allowed = (slot.dtype,)
            if facts.dtype not in allowed:
                names = " or ".join(map(dtype_name, allowed))
                raise IllegalOperandsError(f"{slot.name} must be {names}, not {dtype_name(facts.dtype)}")
        return bound

    def check(self, inputs: Sequence[Facts | None], attributes: Mapping[str, Any]) -> list[Facts]:
        """The outputs' facts. Raises IllegalOperandsError if the call cannot be right."""
        if self.specialised:
            return self.for_call(attributes).check(inputs, attributes)
        bound = self.bind_types(inputs)
        try:
            shapes = self.call("infer", *self.padded(inputs), **self.complete(attributes))
        except OpfuseError as error:
            # A user's function need not be ready for an unknown rank.
            if error.__cause__ is None or all(facts is None or facts.shape is not None for facts in inputs):
                raise
            shapes = [None] * len(self.outputs)
        required = sum(not slot.optional for slot in self.outputs)
        if not required <= len(shapes) <= len(self.outputs) or not all(map(_is_shape, shapes)):
            raise OpfuseError(
                f"{self.name}: its infer must give a list with each output's shape, not {shapes}"
            )
        return [
            Facts(
                bound.get(slot.dtype) if isinstance(slot.dtype, str) else slot.dtype,
                None if shape is None else tuple(dims.unknown() if size is None else size for size in shape),
            )
            for slot, shape in zip(self.outputs, shapes, strict=False)
        ]

    def results(
        self, part: str, expected: Sequence[Facts], /, *operands: Any, **attributes: Any
    ) -> list[Any]:
        """What `compute`, `body` or `chip_nodes` gives, which must be as expected."""
        given = self.call(part, *operands, **attributes)
        if len(given) != len(expected):
            raise OpfuseError(
                f"{self.name}: its {part} gave {counted(len(given), 'result')}, not {len(expected)}"
            )
        kind = np.ndarray if part == "compute" else ir.Value
        given = [np.asarray(each) if isinstance(each, np.generic) else each for each in given]
        for slot, got, want in zip(self.outputs, given, expected, strict=False):
            if not isinstance(got, kind):
                raise OpfuseError(
                    f"{self.name}: its {part} gave a {type(got).__name__} for {slot.name}, not a {kind.__name__}"
                )
            self.require_like(
                part, slot, facts_of(got) if isinstance(got, ir.Value) else Facts.of_array(got), want
            )
        return given

    def __call__(self, *inputs: Array | None, **attributes: Any) -> list[Array]:
        """Check the operands and run the NumPy implementation."""
        with self.named_in_refusals():
            record = self.for_call(attributes)
            expected = record.check(
                [None if each is None else Facts.of_array(each) for each in inputs], attributes
            )
            with np.errstate(all="ignore"):
                return record.results(
                    "compute", expected, *record.padded(inputs), **self.complete(attributes)
                )

    @contextlib.contextmanager
    def named_in_refusals(self) -> Iterator[None]:
        """For callers that have no node to name."""
        try:
            yield
        except IllegalOperandsError as error:
            raise IllegalOperandsError(f"{self.name}: {error}") from None


def _is_shape(shape: object) -> bool:
    return shape is None or (
        isinstance(shape, tuple | list) and all(isinstance(each, int | dims.Expr | None) for each in shape)
    )


OPERATORS: dict[str, Operator] = {}


def _gives_way(operator: Operator) -> bool:
    return operator.built_in and operator.name not in RESERVED


def register(operator: Operator) -> Operator:
    """A plugin's operator displaces a built-in one, unless the name is reserved."""
    holder = OPERATORS.get(operator.name, operator)
    if holder is not operator and (operator.built_in or not _gives_way(holder)):
        raise OpfuseError(f"an operator named {operator.name} is already registered")
    OPERATORS[operator.name] = operator
    # Where two names are spelled alike, as RMSNorm and RmsNorm are in snake case, the earlier one counts.
    for each in [each for each in OPERATORS.values() if _gives_way(each)]:
        OPERATORS[each.name] = OPERATORS.pop(each.name)
    return operator


class _Checked(NamedTuple):
    """Many steps read each node, so its check is kept for as long as the call stays the same."""

    call: object
    operator: Operator
    attributes: dict[str, Any]
    results: list[Facts]


def _call_of(node: ir.Node) -> object:
    """All that a check depends on. Facts and attributes are replaced, and never changed."""
    inputs = [value and facts_of(value) for value in node.inputs]
    return OPERATORS.get(node.op_type), inputs, node.attributes.data.copy()


def _check(node: ir.Node) -> _Checked:
    require(
        node.op_type in OPERATORS,
        f"this opfuse has no such operator in {DOMAIN}; load its file with --plugin, or upgrade opfuse",
    )
    operator = OPERATORS[node.op_type]
    attributes = operator.complete({name: given.value for name, given in node.attributes.items()})
    operator = operator.for_call(attributes)
    inputs = [value and facts_of(value) for value in operator.padded(node.inputs)]
    return keep_check(node, operator, attributes, operator.check(inputs, attributes))


def keep_check(
    node: ir.Node, operator: Operator, attributes: dict[str, Any], results: list[Facts]
) -> _Checked:
    """Note what `check` gave for the node as it now is, with the record of this call and all its attributes."""
    checked = node.meta.data[_CHECKED] = _Checked(_call_of(node), operator, attributes, results)
    return checked


@dataclass(frozen=True)
class FusedNode:
    """A node of the `ai.opfuse` domain, read through its operator's record."""

    node: ir.Node
    operator: Operator
    inputs: list[ir.Value | None]
    attributes: dict[str, Any]

    @staticmethod
    def of(node: ir.Node) -> FusedNode:
        """Raises OpfuseError, naming the node, unless it is a legal use of a known operator."""
        try:
            checked = node.meta.data.get(_CHECKED)
            if checked is None or checked.call != _call_of(node):
                checked = _check(node)
            _, operator, attributes, results = checked
            available = len(results)
            if len(node.outputs) > available and any(value.name != "" for value in node.outputs[available:]):
                raise IllegalOperandsError(
                    f"these inputs give only {available} of the {len(node.outputs)} outputs"
                )
        except IllegalOperandsError as error:
            has_float16 = any(value and facts_of(value).dtype == FLOAT16 for value in node.inputs)
            cure = f". If {_CONVERTED_LATER}" if has_float16 and "float32" in str(error) else ""
            raise OpfuseError(f"{graphs.describe(node)}: {error}{cure}") from None
        for slot, value, facts in zip(operator.outputs, node.outputs, results, strict=False):
            # A converter retypes every float value and the constants that meet it, but not the operator.
            if facts.dtype == FLOAT32 and value.dtype == FLOAT16:
                raise OpfuseError(
                    f"{graphs.describe(node)}: {slot.name} is float32, but the model declares it float16. "
                    f"If {_CONVERTED_LATER}"
                )
        return FusedNode(node, operator, operator.padded(node.inputs), dict(attributes))

    @property
    def input_facts(self) -> list[Facts | None]:
        return [None if value is None else facts_of(value) for value in self.inputs]

    @property
    def is_typed(self) -> bool:
        """Whether every input's dtype and rank are known, as building the body needs."""
        given = map(facts_of, filter(None, self.inputs))
        return all(facts.dtype is not None and facts.shape is not None for facts in given)


def fused_nodes(graph: ir.Graph) -> list[FusedNode]:
    return [FusedNode.of(node) for node in graphs.all_nodes(graph) if node.domain == DOMAIN]


def skip_unread_outputs(nodes: Iterable[ir.Node]) -> None:
    """Take the names from outputs that nothing reads, where that saves a kernel work."""
    for node in nodes:
        if node.domain == DOMAIN and OPERATORS[node.op_type].skips_unnamed_outputs:
            for value in node.outputs:
                if not graphs.is_used(value):
                    value.name = ""
