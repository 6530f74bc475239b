"""What is wrong with a user's record or rule, said when it is registered and not when it is first used."""

import re

import onnx_ir as ir

from opfuse.chip_families import Family
from opfuse.core.operators.operator import Attribute, Case, IllegalOperandsError, Operand, Operator, require
from opfuse.core.operators.shifts import ShiftRule
from opfuse.core.rules import Rule
from opfuse.errors import OpfuseError

FUSION_TYPES = ("ELEMWISE", "COMMREDUCE", "SEGMENT", "CONVOLUTION", "DYNAMIC", "OPAQUE")
# These names end up in file names, C++ and Python.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_DTYPES = {
    ir.DataType[name]
    for name in "FLOAT FLOAT16 BFLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
}


def _check_signature(operator: Operator) -> None:
    for field, kind in ("inputs", Operand), ("outputs", Operand), ("attributes", Attribute):
        items = getattr(operator, field)
        require(
            isinstance(items, tuple | list) and all(isinstance(each, kind) for each in items),
            f"{field} must be a tuple of {kind.__name__}",
        )
    require(operator.inputs and operator.outputs, "it needs an input and an output")
    names = [each.name for each in (*operator.operands, *operator.attributes)]  # type: ignore[attr-defined]
    for name in operator.name, *names:
        require(isinstance(name, str) and _NAME.fullmatch(name), f"{name!r} must be letters, digits and _")
    require(len(set(names)) == len(names), "its operands and attributes must have different names")
    operator.complete({each.name: each.default for each in operator.attributes})


def _check_types(operator: Operator) -> None:
    bound = {slot.dtype for slot in operator.inputs}
    for variable, dtypes in operator.types.items():
        require(
            isinstance(dtypes, tuple | list) and dtypes and _DTYPES.issuperset(dtypes),
            f"types['{variable}'] must be a tuple of real or bool DataTypes",
        )
    for slot in operator.operands:
        require(
            slot.dtype in _DTYPES or slot.dtype in bound.intersection(operator.types),
            f"the dtype of {slot.name} must be a DataType, or a key of `types` that an input has",
        )
    require(set(operator.chips) <= set(Family), "the keys of chips must be members of Family")
    for layout in operator.formats:
        names = [layout] * len(operator.operands) if isinstance(layout, str) else layout
        require(
            len(names) == len(operator.operands) and all(map(_NAME.fullmatch, names)),
            f"each of formats must be one format's name or one per operand, not {layout!r}",
        )
    require(
        operator.formats and not isinstance(operator.formats, str), "formats must be a tuple, like ('ND',)"
    )


def _check_functions(operator: Operator) -> None:
    require(operator.compute is not Operator.compute, "it needs a NumPy function, as `compute`")
    for part in "compute", "infer":
        require(callable(getattr(operator, part)), f"{part} is no function")
    for part in (
        "body",
        "bprop",
        "chip_limits",
        "tiling",
        "cpu_objection",
        "plain_nodes",
        "indices",
        "chip_nodes",
        "chip_inputs",
    ):
        function = getattr(operator, part)
        require(function is None or callable(function), f"{part} is no function")
    require(
        operator.cpu_objection is None or operator.body or operator.plain_nodes,
        "with a cpu_objection it needs a body or plain_nodes to take its place",
    )
    require(
        set(operator.family_limits) <= set(Family) and all(map(callable, operator.family_limits.values())),
        "family_limits must map members of Family to functions",
    )
    require(
        operator.chip_nodes is None or operator.body, "with chip_nodes it needs a body for the whole model"
    )
    require(isinstance(operator.shift, ShiftRule), "shift must be a ShiftRule")
    require(isinstance(operator.step_towards, Operator | None), "step_towards must be an Operator")


def _check_calls(operator: Operator) -> None:
    attributes = {each.name for each in operator.attributes}
    on_chips = attributes | {slot.name for slot in operator.operands if not slot.cpu_only}
    for field, known in (
        ("aclnn_order", on_chips),
        ("aclnn_types", on_chips),
        ("eager_order", attributes | {slot.name for slot in operator.inputs}),
    ):
        for name in getattr(operator, field):
            require(name in known, f"{field} has {name!r}, which is none of {', '.join(sorted(known))}")
    require(
        isinstance(operator.cases, tuple | list) and all(isinstance(each, Case) for each in operator.cases),
        "cases must be a tuple of Case",
    )


def validate_operator(operator: Operator) -> None:
    try:
        _check_signature(operator)
        _check_types(operator)
        _check_functions(operator)
        _check_calls(operator)
        require(operator.fusion_type in FUSION_TYPES, f"fusion_type must be one of {', '.join(FUSION_TYPES)}")
        require(not operator.built_in, "only opfuse's own operators are built_in")
    except IllegalOperandsError as error:
        raise OpfuseError(f"the operator {operator.name}: {error}") from None


def validate_rule(rule: Rule) -> None:
    if not re.fullmatch(r"[\w.-]+", rule.name) or rule.name == "default":
        raise OpfuseError(f"a pass cannot be named {rule.name!r}; use letters, digits, - and _")
    if not getattr(rule.pattern, "root_types", None):
        raise OpfuseError(f"the pass {rule.name}: its pattern must end in an operator, as op.Mul(x, x) does")
