"""Arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

import opfuse
from opfuse.errors import OpfuseError

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]
ModelOrShards = Annotated[
    Path,
    typer.Argument(metavar="MODEL|SHARD_DIR", help="An ONNX file or a shard folder.", show_default=False),
]
OutputFolder = Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")]
Original = Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The model before fusing.")]
FUSED = typer.Argument(metavar="FUSED", help="The model after fusing.", show_default=False)
OutputModel = Annotated[Path, typer.Option("-o", "--output", help="Where to write the model.")]
Target = Annotated[
    str,
    typer.Option(
        help="generic: every legal site. cpu: not where ONNX Runtime does better. "
        "Or a chip, such as Ascend910B3."
    ),
]
Passes = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Run only these passes; 'default' stands for the usual ones."),
]
Skip = Annotated[str, typer.Option(metavar="A,B", help="Leave these passes out.", show_default=False)]
Sizes = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=N", help="Fix an input dimension; repeat for more.")
]
Inputs = Annotated[Path | None, typer.Option(metavar="IN.npz", help="Use these inputs, not generated ones.")]
Threads = Annotated[
    int, typer.Option(min=0, max=4096, help="Threads per session; 0 is ONNX Runtime's choice.")
]
NoVerify = Annotated[bool, typer.Option("--no-verify", help="Do not run and compare the models.")]
Rtol = Annotated[
    float | None, typer.Option(min=0, metavar="R", help="The relative tolerance, in place of opfuse's own.")
]
Atol = Annotated[
    float | None, typer.Option(min=0, metavar="A", help="The absolute tolerance, in place of opfuse's own.")
]


def _load_plugins(files: list[Path] | None) -> None:
    for file in files or ():
        opfuse.load_plugin(file)


Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        metavar="FILE.py",
        help="Load operators and rules; repeat for more.",
        callback=_load_plugins,
    ),
]


_Size = int | tuple[int, int] | frozenset[int]


def _parse_dim(option: str) -> tuple[str, _Size]:
    from opfuse.ascend.tensors import checked_size  # here, so that --help need not import onnx

    if found := re.fullmatch(r"\s*(.+?)\s*=((?:\s*[0-9]{1,18}\s*,)+\s*[0-9]{1,18})\s*", option):
        return found[1], checked_size(found[1], {int(gear) for gear in found[2].split(",")})
    found = re.fullmatch(r"\s*(.+?)\s*=\s*([0-9]{1,18})\s*(?:(:)\s*(-1|[0-9]{0,18}))?\s*", option)
    if found is None:
        raise OpfuseError(
            f"--dim {option}: write NAME=N or NAME=LOW:HIGH or NAME=A,B,C, "
            "as in batch=8, seq=1:512 or seq=64,128,256"
        )
    name, low, high = found[1], int(found[2]), int(found[4] or -1)
    if 0 <= high < low or (low < 1 and (not found[3] or high == 0)):
        raise OpfuseError(
            f"--dim {option}: a size is 1 or more, though a range may start at 0, and LOW must not exceed HIGH"
        )
    return name, (low, high) if found[3] and low != high else low


def parse_dims(options: list[str] | None) -> dict[str, _Size]:
    """`NAME=N`, the gears `NAME=A,B,C`, or `NAME=LOW:HIGH`, where a HIGH of -1 or nothing is unbounded."""
    sizes: dict[str, _Size] = {}
    for name, size in map(_parse_dim, options or ()):
        if sizes.setdefault(name, size) != size:
            raise OpfuseError(f"--dim {name} is given twice, with different sizes")
    return sizes


def parse_sizes(options: list[str] | None) -> dict[str, int]:
    sizes = {}
    for name, size in parse_dims(options).items():
        if not isinstance(size, int):
            kind = "a range" if isinstance(size, tuple) else "a list of sizes"
            raise OpfuseError(f"--dim {name}: only `opfuse atc` takes {kind}; write {name}=N")
        sizes[name] = size
    return sizes
