"""A well-formed entry against its operator's record. ATC's parser only counts the operands."""

import difflib
from typing import Any

import onnx_ir as ir

from opfuse import plugins
from opfuse.ascend.checking.findings import Place
from opfuse.ascend.checking.grammar import is_absent
from opfuse.ascend.manifest import caveat
from opfuse.core.graph import dims
from opfuse.core.graph.facts import Facts
from opfuse.core.operators.operator import OPERATORS, Attribute, IllegalOperandsError, Operator
from opfuse.errors import did_you_mean
from opfuse.hardware.chips import CHIPS, Chip


def _facts(tensor: dict[str, Any]) -> Facts | None:
    """Dynamic dimensions are named after their ranges."""
    if is_absent(tensor):
        return None
    dtype = ir.DataType.__members__.get(
        tensor["type"].upper().replace("FLOAT32", "FLOAT"), ir.DataType.UNDEFINED
    )
    ranges = iter(tensor.get("shape_range", ()))
    shape = tuple(dims.named(str(next(ranges))) if size == -1 else int(size) for size in tensor["shape"])
    return Facts(dtype, None if -2 in shape else shape)


def _converted(attribute: Attribute, value: Any) -> Any:
    """JSON may write an integer as 1.0."""
    if attribute.kind == "list_int":
        return tuple(map(int, value))
    return value if attribute.kind == "list_float" else type(attribute.default)(value)


def _attributes(operator: Operator, entry: dict[str, Any], place: Place) -> dict[str, Any] | None:
    kinds = {attribute.name: attribute for attribute in operator.attributes}
    given = entry.get("attr", ())
    values = {}
    for index, attribute in enumerate(given):
        name, here = attribute["name"], place / "attr" / index
        if name not in kinds:
            (here / "name").error(f"{operator.name} has no attribute '{name}'{did_you_mean(name, kinds)}")
        elif attribute["type"] != kinds[name].kind:
            (here / "type").error(f"{name} must be of type {kinds[name].kind}")
        else:
            values[name] = _converted(kinds[name], attribute["value"])
    if len(values) < len(given):
        return None
    if missing := [
        each.name for each in operator.attributes if each.name not in values and not each.required
    ]:
        (place / "attr").warn(
            f"{', '.join(missing)} left out, so the call that runs it must leave out the same"
        )
    return values


def _check_outputs(
    operator: Operator, given: list[dict[str, Any]], expected: list[Facts], place: Place
) -> None:
    count = sum(not slot.cpu_only for slot in operator.outputs)
    if len(given) != count:
        code = "E13014" if operator.has_graph_prototype and len(given) < count else ""
        place.error(f"{operator.name} has {count} outputs; an unused one has the shape [0]", code)
        return
    for index, (tensor, want) in enumerate(zip(given, expected, strict=False)):
        got = _facts(tensor)
        if got is not None and (got.dtype != want.dtype or not dims.may_equal(got.shape, want.shape)):
            (place / index).error(f"these inputs give {want}, not {got}")
        elif got is not None and any(
            dims.name_of(a) and dims.name_of(b) and a != b
            for a, b in zip(got.shape or (), want.shape or (), strict=False)
        ):
            (place / index / "shape_range").warn(f"these inputs give the ranges {dims.describe(want.shape)}")
    for index in range(len(expected), len(given)):
        if given[index]["shape"] not in ([0], [1]):
            (place / index).error("these inputs leave this output unused, so its shape must be [0]")


def check_prototype(entry: dict[str, Any], chip: Chip | None, place: Place) -> None:
    plugins.load_installed()
    operator = OPERATORS.get(entry["op"])
    if operator is None:
        if near := difflib.get_close_matches(entry["op"].capitalize(), OPERATORS, 1, 0.85):
            (place / "op").warn(f"opfuse does not know '{entry['op']}' (did you mean {near[0]}?)")
        return
    if operator.chip_nodes:
        (place / "op").warn(
            f"no chip has opfuse's {operator.name}; `opfuse atc` writes it as a chip's operator"
        )
        return
    attributes = _attributes(operator, entry, place)
    inputs = [_facts(tensor) for tensor in entry.get("input_desc", ())]
    if unknown := [
        slot.name for slot, facts in zip(operator.inputs, inputs, strict=False) if slot.chip_only and facts
    ]:
        (place / "input_desc").warn(f"opfuse cannot check the tensors of a call with {unknown[0]}")
        return
    required = sum(not slot.optional for slot in operator.inputs)
    if sum(facts is not None for facts in inputs) < required:
        code = "E13014" if operator.has_graph_prototype else ""
        (place / "input_desc").error(f"{operator.name} needs {required} inputs", code)
        return
    if attributes is None:
        return
    try:
        expected = operator.check(inputs, attributes)
    except IllegalOperandsError as error:
        (place / "input_desc").error(str(error))
        return
    _check_outputs(operator, entry.get("output_desc", []), expected, place / "output_desc")

    call = operator, operator.padded(inputs), operator.complete(attributes)
    # Without a chip, it is enough that some chip runs it.
    objections = [each.objection_to_call(*call) for each in ([chip] if chip else CHIPS.values())]
    if all(objections):
        (place / "op").error(str(objections[0]))
    elif note := caveat(operator):
        (place / "op").warn(note)
