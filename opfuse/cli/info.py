"""`opfuse info`."""

import dataclasses
import itertools
from importlib.metadata import PackageNotFoundError, version

from opfuse import plugins
from opfuse.cli.output import say, show_table
from opfuse.core.graph.facts import dtype_name
from opfuse.core.operators.operator import OPERATORS
from opfuse.hardware.chips import CHIPS, Chip
from opfuse.passes import RULES
from opfuse.runtime import library


def _versions() -> str:
    found = []
    for package in ("opfuse", "onnx", "onnx-ir", "onnxruntime"):
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:  # ONNX Runtime's other builds go by other names
            continue
    return ", ".join(found)


def _operators(chip: Chip) -> str:
    def floats(name: str) -> str:
        dtypes = dict.fromkeys(itertools.chain(*chip.dtypes(OPERATORS[name]).values()))  # each once
        return ", ".join(dtype_name(dtype) for dtype in dtypes if dtype.is_floating_point())

    return (
        "\n".join(
            f"{name}: {floats(name) or 'generated'}" for name in OPERATORS if not chip.lacks(OPERATORS[name])
        )
        or "none"
    )


def show_info() -> None:
    plugins.load_installed()
    say(_versions())
    if library.find("kernels"):
        dots = " with bfloat16 dot products" if library.uses_bfloat16_dots() else ""
        say(f"Back ends: native ({library.instruction_set()}{dots}), python, portable")
        say(f"Kernel library: {library.library_path()}")
    else:
        say(f"Back ends: portable. {library.PORTABLE_NOTICE}")
    show_table(
        ("Pass", "Default", "What it does"),
        [(rule.name, "on" if rule.default else "off", rule.summary) for rule in RULES.values()],
    )
    show_table(("Operator", "What it computes"), [(each.name, each.summary) for each in OPERATORS.values()])
    rows = []
    for _, group in itertools.groupby(CHIPS.values(), lambda chip: dataclasses.replace(chip, name="")):
        first, *_ = chips = list(group)
        cores = f"{first.cube_cores} + {first.vector_cores}"
        rows.append(
            (first.family, ", ".join(chip.name for chip in chips), cores, first.ub_bytes, _operators(first))
        )
    show_table(("Product", "soc_version", "Cube + vector cores", "UB bytes", "Operators"), rows)
