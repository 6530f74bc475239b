"""Reads kernels/operators.json, which says what each operator computes and how the model calls it."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opfuse.chip_families import Family
from opfuse.core.expressions import Expression, parse
from opfuse.core.io.folders import MANIFEST
from opfuse.core.operators.operands import IllegalOperandsError, require
from opfuse.errors import OpfuseError, counted
from opfuse.hardware.chips import Chip, find_chip

FORMAT_VERSION = 1
# In the order of the machine's `Family`.
FAMILIES = Family.A2, Family.A3, Family.INFERENCE, Family.EDGE
_MAX_RANK = 25
_MAX_OPERANDS = 64
_PACKED = {"bool": "?", "int": "i8", "float": "f4", "list_int": "i8", "list_float": "f4"}

# One shape for each input. A string is a dynamic size.
Call = tuple[tuple[int | str, ...], ...]


@dataclass(frozen=True)
class AttributeValue:
    name: str
    kind: str
    # As the stand-in's RuntimeAttrs points at it.
    stored: bytes


@dataclass(frozen=True)
class Kernel:
    """An operator, or one variant of it."""

    type: str
    stem: str
    expression: Expression
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    calls: tuple[Call, ...]
    # The places in the prototype of the optional inputs that these calls leave out.
    absent: tuple[int, ...] = ()
    attributes: tuple[AttributeValue, ...] = ()
    # Such as "variant 2", if its type is listed more than once.
    variant: str = ""

    @property
    def kernel_file(self) -> str:
        return f"kernels/op_kernel/{self.stem}.cpp"

    @property
    def host_file(self) -> str:
        return f"kernels/op_host/{self.stem}.cpp"


@dataclass(frozen=True)
class Project:
    folder: Path
    chip: Chip
    kernels: tuple[Kernel, ...]


def _field(record: Any, key: str, kind: type) -> Any:
    require(isinstance(record, dict), f"there must be an object with '{key}'")
    wanted = {str: "a string", list: "a list", int: "a whole number"}[kind]
    require(isinstance(record.get(key), kind), f"'{key}' must be {wanted}")
    return record[key]


def _identifier(name: Any) -> str:
    require(
        isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII), f"{name!r} is not a name"
    )
    return str(name)


def _names(record: Any, key: str, count: int) -> tuple[str, ...]:
    names = tuple(map(_identifier, _field(record, key, list)))
    require(len(names) == count, f"'{key}' must have {counted(count, 'name')}, as the expression does")
    return names


def _call(shapes: Any, expression: Expression) -> Call:
    require(
        isinstance(shapes, list)
        and len(shapes) == len(expression.inputs)
        and all(isinstance(each, list) and len(each) <= _MAX_RANK for each in shapes),
        "a call must have one shape for each input",
    )
    for size in (size for shape in shapes for size in shape):
        require(isinstance(size, str) or (type(size) is int and size >= 0), f"{size!r} is not a size")
    for sources in expression.sources:
        for axis in range(-_MAX_RANK, 0):
            sizes = {shapes[each][axis] for each in sources if len(shapes[each]) >= -axis}
            fixed = [size for size in sizes if isinstance(size, int) and size != 1]
            require(len(fixed) <= 1, f"the shapes {shapes} do not broadcast")
    return tuple(map(tuple, shapes))


def _absent(places: list[Any], given: int) -> tuple[int, ...]:
    allowed = range(min(given + len(places), _MAX_OPERANDS))
    require(
        all(type(each) is int and each in allowed for each in places) and len(set(places)) == len(places),
        "'absent' must have different places among the inputs",
    )
    return tuple(places)


def _attribute(record: Any) -> AttributeValue:
    name, kind, value = (
        _identifier(_field(record, "name", str)),
        _field(record, "type", str),
        record.get("value"),
    )
    if kind == "string":
        return AttributeValue(name, kind, _field(record, "value", str).encode() + b"\0")
    require(kind in _PACKED, f"{name} has the unknown type {kind!r}")
    is_list = kind.startswith("list_")
    try:
        with np.errstate(over="ignore"):
            array = np.array(value, _PACKED[kind])
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{name}: {error}") from error
    require(value is not None and array.ndim == is_list, f"{name} must be of type {kind}")
    return AttributeValue(name, kind, np.uint64(array.size).tobytes() * is_list + array.tobytes())


def _kernel(record: Any) -> Kernel:
    expression = parse(_field(record, "expression", str))
    calls = tuple(_call(each, expression) for each in _field(record, "calls", list))
    require(calls, "'calls' is empty")
    return Kernel(
        _identifier(_field(record, "type", str)),
        _identifier(_field(record, "stem", str)),
        expression,
        _names(record, "inputs", len(expression.inputs)),
        _names(record, "outputs", len(expression.outputs)),
        calls,
        _absent(_field({"absent": [], **record}, "absent", list), len(expression.inputs)),
        tuple(map(_attribute, _field({"attributes": [], **record}, "attributes", list))),
    )


def _read(folder: Path, path: Path) -> Project:
    record = json.loads(path.read_bytes())
    if (version := _field(record, "format_version", int)) != FORMAT_VERSION:
        raise OpfuseError(f"{path} has format {version}, and this opfuse reads format {FORMAT_VERSION}")
    chip = find_chip(soc := _field(record, "soc", str))
    if chip is None or chip.family not in FAMILIES:
        raise OpfuseError(f"{path} is for {soc}, and the twin knows only the chips of {', '.join(FAMILIES)}")
    kernels = list(map(_kernel, _field(record, "operators", list)))
    types = [each.type for each in kernels]
    for index, each in enumerate(kernels):
        if types.count(each.type) > 1:
            kernels[index] = replace(each, variant=f"variant {types[: index + 1].count(each.type)}")
    return Project(folder, chip, tuple(kernels))


def read_project(folder: Path) -> Project:
    path = folder / "kernels" / "operators.json"
    nothing = f"{folder} has no generated operator, so there is nothing for the twin to check"
    try:
        if not folder.is_dir():
            raise OpfuseError(
                f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}"
            )
        if not path.parent.is_dir():
            unknown = f"{folder} has no kernels/; give the folder that `opfuse atc -o` wrote"
            raise OpfuseError(nothing if (folder / MANIFEST).is_file() else unknown)
        project = _read(folder, path)
    except OSError as error:
        raise OpfuseError(f"cannot read {path}: {error.strerror}") from error
    except (IllegalOperandsError, ValueError, RecursionError) as error:
        raise OpfuseError(f"{path} is damaged: {error}") from error
    if not project.kernels:
        raise OpfuseError(nothing)
    for name in (name for each in project.kernels for name in (each.kernel_file, each.host_file)):
        if not (folder / name).is_file():
            raise OpfuseError(f"{folder / name} is missing, and operators.json lists its operator")
    return project
