"""A whole single-op file."""

import codecs
import json
import os
from pathlib import Path
from typing import Any, NoReturn

from opfuse.ascend.checking import grammar
from opfuse.ascend.checking.findings import Checked, Place
from opfuse.ascend.checking.prototypes import check_prototype
from opfuse.errors import OpfuseError
from opfuse.hardware.chips import require_chip


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")


def _cause(error: Exception) -> str:
    """Python's message gives the place. This names the usual mistakes there."""
    if not isinstance(error, json.JSONDecodeError):
        return ""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not before and not after:
        return "; the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "; JSON has no comments"
    if after.startswith("```"):
        return "; remove the Markdown fence"
    if before.endswith(",") and after.startswith(("]", "}")):
        return "; remove the comma before the closing bracket"
    return ""


def _read(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        code = "E10024" if os.path.exists(path) else "E10023"
        raise OpfuseError(f"{path}: cannot be read: {error.strerror} [{code}]") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise OpfuseError(f"{path}: is UTF-16, which ATC cannot read; save it as UTF-8 [E10025]")
    try:
        return json.loads(data.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise OpfuseError(f"{path}: not JSON in UTF-8: {error}{_cause(error)} [E10025]") from error


def check_atc(path: str | os.PathLike[str], soc: str | None = None) -> Checked:
    """Raises OpfuseError if the file is not JSON at all. With `soc`, the chip must also run each known operator."""
    chip = None if soc is None else require_chip(soc)
    entries, result = _read(Path(path)), Checked()
    if not isinstance(entries, list):
        Place(result.findings, "the file").error(
            "must be an array of entries; put [ ] around it", grammar.MALFORMED
        )
        return result
    compiled = 0
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict):
            Place(result.findings, f"entry {index}").error("must be an object", "E10026")
            continue
        title = entry.get("name") or entry.get("op")
        place = Place([], f"entry {index}" + (f" ({title})" if isinstance(title, str) else ""))
        if entry.get("compile_flag") == 1:
            (place / "compile_flag").warn("1 skips this entry, and makes later ones compile for any shape")
            result.findings.extend(place.findings)
            continue
        grammar.check_entry(entry, place)
        if not Checked(place.findings).errors:
            check_prototype(entry, chip, place)
            if (name := grammar.om_name(entry, compiled)) in result.om_names:
                (place / "name").error(f"an earlier entry also compiles to {name}")
            elif not Checked(place.findings).errors:
                result.om_names.append(name)
        result.findings.extend(place.findings)
        compiled += 1
    return result
