"""Standard nodes as an expression."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.expressions.expression import INPUT_TYPES, ROUNDINGS, Expression, Port, Step, Term, parse
from opfuse.core.expressions.functions import FUNCTIONS, TRUTH
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    FLOAT_TYPES,
    INT32,
    INT64,
    Facts,
    dtype_of,
    facts_of,
    set_facts,
)
from opfuse.core.operators.operator import IllegalOperandsError, Operator, require
from opfuse.core.patterns import views
from opfuse.core.patterns.settings import setting

_CASTS = "Cast", "CastLike"
# Operators of any number of inputs, and the function that takes them two at a time.
_FOLDED = {"Sum": "Add", "Min": "Min", "Max": "Max"}
_OWN_NAMES = {"GeluTanh", "ToBool", "ToFloat", "ToFloat16", "ToBFloat16"}
OP_TYPES = frozenset({*FUNCTIONS, *_FOLDED, *_CASTS, "Identity"} - _OWN_NAMES)
_EXACT_INTEGERS = 2**24


def operands(node: ir.Node) -> list[ir.Value]:
    """The values whose elements the node reads."""
    return list(filter(None, node.inputs[:1] if node.op_type in _CASTS else node.inputs))


def _is_readable_cast(source: ir.DataType | None, result: ir.DataType | None) -> bool:
    # A large integer would be rounded twice on its way to bfloat16.
    if source in (INT32, INT64) and result == BFLOAT16:
        return False
    return source in INPUT_TYPES and (result in FLOAT_TYPES or (result == BOOL and source in FLOAT_TYPES))


def _has_small_integer_exponent(node: ir.Node) -> bool:
    exponent = views.scalar(node.inputs[1])
    return isinstance(exponent, int) and abs(exponent) <= _EXACT_INTEGERS


def is_readable(node: ir.Node) -> bool:
    """Whether an expression can say what the node does. Its shapes are not looked at."""
    if node.domain or node.op_type not in OP_TYPES or len(node.outputs) != 1 or not operands(node):
        return False
    dtypes, result = [dtype_of(each) for each in operands(node)], dtype_of(node.outputs[0])
    if node.op_type in _CASTS:
        return _is_readable_cast(dtypes[0], result)
    if node.op_type == "Identity":
        return result in FLOAT_TYPES
    if node.op_type == "Pow" and len(dtypes) == 2 and _has_small_integer_exponent(node):
        return dtypes[0] in FLOAT_TYPES and dtypes[1] in INPUT_TYPES
    if node.op_type in (*_FOLDED, "Clip"):
        return all(each in FLOAT_TYPES for each in dtypes)
    if node.op_type == "Gelu" and setting(node, "approximate") not in ("none", "tanh"):
        return False
    takes = FUNCTIONS[node.op_type].takes
    return len(dtypes) == len(takes) and all(
        dtype == BOOL if kind == TRUTH else dtype in FLOAT_TYPES
        for dtype, kind in zip(dtypes, takes, strict=True)
    )


def _number(value: ir.Value) -> float | None:
    """The number in a constant whose shape cannot matter."""
    facts = facts_of(value)
    return views.scalar(value) if facts.constant and facts.rank == 0 and facts.dtype != BOOL else None


def kind_of(node: ir.Node) -> Hashable:
    """All that is read of a readable node. Nodes of equal kind give the same expression."""
    inputs = node.inputs
    terms = [each and (inputs.index(each), dtype_of(each), repr(_number(each))) for each in inputs]
    return (
        node.op_type,
        node.version,
        dtype_of(node.outputs[0]),
        *terms,
        *map(repr, node.attributes.data.values()),
    )


class _Reader:
    def __init__(self, may_inline: Callable[[ir.Value], bool]) -> None:
        self._may_inline = may_inline
        self._terms: dict[ir.Value, str] = {}
        self.inputs: dict[ir.Value, Port] = {}
        self.steps: list[Step] = []

    def name(self, value: ir.Value) -> str:
        if value not in self._terms:
            dtype = dtype_of(value)
            assert dtype is not None
            self.inputs[value] = Port(f"x{len(self.inputs)}", dtype)
            self._terms[value] = self.inputs[value].name
        return self._terms[value]

    def _term(self, value: ir.Value, is_setting: bool = False) -> Term:
        number = _number(value) if value not in self._terms or value in self.inputs else None
        if number is not None and (is_setting or self._may_inline(value)):
            return float(np.float32(number))
        return self.name(value)

    def _step(self, function: str, *terms: Term) -> str:
        self.steps.append(Step(f"t{len(self.steps)}", function, terms))
        return self.steps[-1].name

    def _cast(self, source: ir.Value, dtype: ir.DataType | None) -> str:
        name = self.name(source)
        if dtype_of(source) == BOOL:
            return self._step("ToFloat", name)
        if dtype == BOOL:
            return self._step("ToBool", name)
        return (
            self._step(ROUNDINGS[dtype], name) if dtype in ROUNDINGS and dtype != dtype_of(source) else name
        )

    def _bound(self, clip: ir.Node, index: int, name: str) -> Term:
        if (given := graphs.optional_operand(clip, index)) is not None:
            return self._term(given)
        if name in clip.attributes:
            return float(clip.attributes[name].value)
        # Before opset 12, ONNX Runtime clips every type in float32, so a float16 infinity stays one.
        is_old = clip.version is not None and clip.version < 12
        dtype = FLOAT32 if is_old else dtype_of(clip.outputs[0]) or FLOAT32
        return float(dtype.min if name == "min" else dtype.max)

    def _terms_of(self, node: ir.Node) -> list[Term]:
        values = operands(node)
        if None not in map(_number, values):
            return [self.name(each) for each in values]
        # An exponent chooses the method, so the kernel should know it.
        return [self._term(each, (node.op_type, index) == ("Pow", 1)) for index, each in enumerate(values)]

    def _result(self, node: ir.Node) -> str:
        first = operands(node)[0]
        if node.op_type in (*_CASTS, "Identity"):
            return self._cast(first, dtype_of(node.outputs[0]))
        if node.op_type == "Clip":
            return self._step(
                "Clip", self.name(first), self._bound(node, 1, "min"), self._bound(node, 2, "max")
            )
        if node.op_type in _FOLDED and len(node.inputs) != 2:
            total = self.name(first)
            for value in operands(node)[1:]:
                total = self._step(_FOLDED[node.op_type], total, self._term(value))
            return total
        is_tanh_form = node.op_type == "Gelu" and setting(node, "approximate") == "tanh"
        function = "GeluTanh" if is_tanh_form else _FOLDED.get(node.op_type, node.op_type)
        settings = [float(setting(node, name)) for name in FUNCTIONS[function].settings]
        return self._step(function, *self._terms_of(node), *settings)

    def read(self, node: ir.Node) -> None:
        name = self._result(node)
        if dtype_of(node.outputs[0]) == BFLOAT16 and node.op_type not in (*_CASTS, "Identity"):
            name = self._step("ToBFloat16", name)
        self._terms[node.outputs[0]] = name

    def expression(self, results: Iterable[ir.Value]) -> Expression:
        outputs = tuple(Port(self.name(value), dtype_of(value) or FLOAT32) for value in results)
        return parse(str(Expression(tuple(self.inputs.values()), tuple(self.steps), outputs)))


def read(
    nodes: Iterable[ir.Node], results: Iterable[ir.Value], may_inline: Callable[[ir.Value], bool]
) -> tuple[Expression, list[ir.Value]]:
    """The expression of readable nodes in running order, and the value of each of its inputs.

    Scalar constants become literals where `may_inline` allows. A float16 node's result stays float32, as it does in
    ONNX Runtime. That has no bfloat16 arithmetic to agree with, so a bfloat16 node rounds, as ONNX defines it.
    """
    reader = _Reader(may_inline)
    for node in nodes:
        reader.read(node)
    return reader.expression(results), list(reader.inputs)


def read_body(
    operator: Operator, inputs: Sequence[Facts | None], attributes: dict[str, object], opset: int
) -> Expression | None:
    """The expression of a call whose body is elementwise. Its inputs are the call's, less the absent ones."""
    if operator.body is None or any(each and None in (each.dtype, each.rank) for each in inputs):
        return None
    formals = [None if facts is None else ir.Value() for facts in inputs]
    for formal, facts in zip(formals, inputs, strict=True):
        if formal is not None and facts is not None:
            set_facts(formal, Facts(facts.dtype, tuple(dims.unknown() for _ in facts.shape or ())))
    b, reader = Builder(opset), _Reader(lambda _: True)
    with b.writing_for(operator, is_body=True):
        results = b.fused(operator, *formals, **attributes)
    b.keep_only(results)
    given = [formal for formal in formals if formal is not None]
    try:
        require(all(map(is_readable, b.nodes)), "a node is not elementwise")
        for formal in given:
            reader.name(formal)
        for node in b.nodes:
            reader.read(node)
        expression = reader.expression(results)
    except IllegalOperandsError:
        return None
    # Any further input is a table that the body holds.
    return expression if len(expression.inputs) == len(given) else None
