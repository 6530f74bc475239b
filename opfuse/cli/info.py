"""`opfuse info`."""

import itertools
from importlib.metadata import PackageNotFoundError, version

from opfuse.ascend.chips import CHIPS
from opfuse.cli.output import say, show_table
from opfuse.core.operator import OPERATORS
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


def show_info() -> None:
    say(_versions())
    if library.find("kernels"):
        say(f"Back ends: native ({library.instruction_set()}), python, portable")
        say(f"Kernel library: {library.library_path()}")
    else:
        say(f"Back ends: portable. {library.PORTABLE_NOTICE}")
    show_table(
        ("Pass", "Default", "What it does"),
        [(rule.name, "on" if rule.default else "off", rule.summary) for rule in RULES.values()],
    )
    show_table(("Operator", "What it computes"), [(each.name, each.summary) for each in OPERATORS.values()])
    show_table(
        ("Product", "soc_version", "Operators"),
        [
            (
                family,
                ", ".join(chip.name for chip in chips),
                ", ".join(each.name for each in OPERATORS.values() if family in each.chips) or "none",
            )
            for family, chips in itertools.groupby(CHIPS.values(), lambda chip: chip.family)
        ],
    )
