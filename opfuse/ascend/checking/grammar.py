"""One entry against the grammar of ATC's parser."""

import difflib
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from opfuse.ascend import spellings
from opfuse.ascend.checking.findings import Place
from opfuse.ascend.manifest import MAX_ELEMENTS
from opfuse.errors import did_you_mean

# The parser's code for a field that is missing or of the wrong JSON type.
MALFORMED = "E10032"
_LONGEST_STEM = 128
_WITH_CONSTANTS = re.compile(r"u?int(8|16|32|64)|float(16|32)?|double")
_SCALARS: dict[str, tuple[type, ...]] = {
    **{"bool": (bool,), "int": (int, float), "float": (int, float), "string": (str,)},
    **{"data_type": (str, int), "object": (dict,)},
}


def _fits(value: Any, kind: str) -> bool:
    if kind.startswith("list_"):
        return isinstance(value, list) and all(_fits(each, kind.removeprefix("list_")) for each in value)
    return type(value) in _SCALARS[kind] and not (type(value) is int and abs(value) >= 2**64)


def _has_fraction(value: Any) -> bool:
    return any(map(_has_fraction, value)) if isinstance(value, list) else value % 1 != 0


def _field(holder: dict[str, Any], key: str, kind: str, place: Place, required: bool = False) -> Any:
    """The field's value, or None if it is absent or unusable."""
    if key not in holder:
        if required:
            (place / key).error("is required", MALFORMED)
        return None
    value = holder[key]
    if not _fits(value, kind):
        wanted = "true or false" if kind == "bool" else kind.replace("list_", "a list of ")
        (place / key).error(f"must be {wanted}, not {json.dumps(value, ensure_ascii=False)[:60]}", MALFORMED)
        return None
    if kind.endswith("int") and _has_fraction(value):
        (place / key).error("holds a fraction, which would be cut off")
        return None
    return value


def _misspelt_keys(holder: dict[str, Any], known: Iterable[str], place: Place) -> None:
    for key in holder:
        if key not in known and (near := difflib.get_close_matches(key.lower().strip(), known, 1, 0.75)):
            (place / key).error(f"is ignored (did you mean {near[0]}?)")


def _word(word: str | None, table: Iterable[str], place: Place, suggestion: str = "") -> bool:
    if word is not None and word.lower() not in table:
        place.error(f"ATC does not know '{word}'{suggestion or did_you_mean(word, table)}", "E10027")
    return word is not None and word.lower() in table


def _check_shape(tensor: dict[str, Any], place: Place) -> None:
    shape = _field(tensor, "shape", "list_int", place, required=True)
    ranges = _field(tensor, "shape_range", "list_list_int", place) or []
    _field(tensor, "origin_shape", "list_int", place)
    if shape is None:
        return
    if -2 in shape and (len(shape) > 1 or ranges):
        (place / "shape").error("an unknown rank is exactly [-2], with no shape_range", "E13014")
    elif -2 in shape:
        (place / "shape").warn("Huawei documents an unknown rank as unsupported")
    elif len(ranges) != shape.count(-1) or any(len(pair) != 2 for pair in ranges):
        (place / "shape_range").error(
            f"needs one [low, high] for each -1 in the shape: {shape.count(-1)}", "E13014"
        )
    elif any(low < 0 or (high != -1 and high < low) for low, high in ranges):
        (place / "shape_range").error("needs 0 <= low <= high, or a high of -1")
    elif (
        min(shape, default=0) < -1 or math.prod(map(abs, shape)) * math.prod(map(max, ranges)) > MAX_ELEMENTS
    ):
        (place / "shape").error(f"needs sizes of -1 or more, and {MAX_ELEMENTS} elements at most")


def _check_constant(tensor: dict[str, Any], dtype: str, place: Place) -> None:
    _field(tensor, "is_const", "bool", place)
    values = _field(tensor, "const_value", "list_float", place)
    if values is None:
        return
    shape = tensor.get("shape")
    if not _WITH_CONSTANTS.fullmatch(dtype):
        (place / "const_value").error(f"ATC drops constants of type {dtype} and still succeeds", "E13006")
    elif _fits(shape, "list_int") and shape is not None and len(values) != math.prod(shape):
        (place / "const_value").error(f"has {len(values)} numbers for the shape {shape}")


def is_absent(tensor: dict[str, Any]) -> bool:
    return str(tensor["type"]).lower() == "undefined"


def _check_tensor(tensor: dict[str, Any], is_output: bool, place: Place) -> None:
    _misspelt_keys(tensor, spellings.TENSOR_KEYS, place)
    layout, dtype = (_field(tensor, key, "string", place, required=True) for key in ("format", "type"))
    alias = spellings.TYPE_ALIASES.get(str(dtype).lower().removeprefix("dt_"))
    known_type = _word(dtype, spellings.TYPES, place / "type", f" (did you mean {alias}?)" if alias else "")
    known_format = _word(layout, spellings.FORMATS, place / "format")
    _word(_field(tensor, "origin_format", "string", place), spellings.FORMATS, place / "origin_format")
    _field(tensor, "dynamic_input", "string", place)
    if known_type and known_format:
        is_reserved = layout.lower() in ("reserved", "undefined")
        if is_output and (is_absent(tensor) or is_reserved):
            place.error("an output cannot be absent; give it a type, a format and the shape [0]", "E10027")
        elif is_absent(tensor) != is_reserved:
            place.error("an absent input has both format RESERVED and type UNDEFINED", "E10027")
        _check_constant(tensor, dtype.lower(), place)
    _check_shape(tensor, place)


def _check_attribute(attribute: dict[str, Any], place: Place) -> None:
    kind = _field(attribute, "type", "string", place, required=True)
    if kind in spellings.ATTRIBUTE_TYPES:
        _field(attribute, "value", kind, place, required=True)
    elif kind is not None:
        (place / "type").error(
            f"ATC does not know '{kind}'{did_you_mean(kind, spellings.ATTRIBUTE_TYPES)}", "E10030"
        )


def check_entry(entry: dict[str, Any], place: Place) -> None:
    _misspelt_keys(entry, spellings.ENTRY_KEYS, place)
    if entry.get("op", "") == "":
        (place / "op").error("is required, and cannot be empty", "E10026")
    for key, kind in ("op", "string"), ("name", "string"), ("compile_flag", "int"):
        _field(entry, key, kind, place)
    for key in "input_desc", "output_desc", "attr":
        seen = set()
        for index, item in enumerate(_field(entry, key, "list_object", place) or ()):
            here = place / key / index
            name = _field(item, "name", "string", here, required=key == "attr")
            if name and name in seen:
                (here / "name").error(f"'{name}' is used twice", "" if key == "attr" else "E14001")
            seen.add(name)
            if key != "attr":
                _check_tensor(item, key == "output_desc", here)
                continue
            if name == "":
                (here / "name").error("cannot be empty", "E10029")
            _check_attribute(item, here)


def om_name(entry: dict[str, Any], index: int) -> str:
    """The file that a valid entry compiles to."""
    name = entry.get("name", "")[:_LONGEST_STEM]
    if re.fullmatch(r"[A-Za-z0-9._-]+", name) and name not in (".", ".."):
        return f"{name}.om"
    parts = [index, entry["op"]]
    for tensor in *entry.get("input_desc", ()), *entry.get("output_desc", ()):
        parts += spellings.TYPES[tensor["type"].lower()], spellings.FORMATS[tensor["format"].lower()]
        parts += map(int, tensor["shape"])
    return "_".join(map(str, parts))[:_LONGEST_STEM] + ".om"
