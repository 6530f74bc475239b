"""What `opfuse atc --precision fp16` makes of published models. Needs `opfuse[export]` and huggingface.co."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import published
from harness import print_row

import opfuse
from opfuse.core import io
from opfuse.optimizer import count_operators

CASES = {
    "all-MiniLM-L6-v2, 1 x 128": partial(published.minilm, (1, 128)),
    "ResNet-50, 224 x 224": published.resnet,
    "whisper-tiny's encoder": published.whisper,
    "flan-t5-small's encoder, 1 x 128": partial(published.flan_t5, (1, 128)),
    "dinov2-small, 224 x 224": partial(published.dinov2, 224),
    "SmolLM2 with labels, 1 x 128": partial(published.with_labels, published.SMOLLM, "dynamo", "sdpa", 128),
}
COLUMNS = (
    "Model",
    "Chip",
    "Nodes",
    "expanded",
    "built_in",
    "Refused, not found",
    "NPU nodes",
    "Float16 error",
)


def sizes_of(case: published.Case) -> dict[str, int]:
    return {
        str(dim): size
        for value in io.load(case.path).graph.inputs
        if value.name in case.inputs
        for dim, size in zip(value.shape, case.inputs[value.name].shape, strict=True)
        if not isinstance(dim, int)
    }


def cells(case: published.Case, soc: str) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        manifest = opfuse.export_atc(
            case.path, folder, soc, sizes_of(case), precision="fp16", inputs=case.inputs
        ).manifest
    models = manifest["whole_models"]
    verdicts = [each["verdict"] for each in manifest["verdicts"]]
    error = max(error for each in models.values() for error in each["verification"]["errors"].values())
    return [
        sum(count_operators(io.load(case.path)).values()),
        *(models[name]["node_count"] for name in ("expanded", "built_in")),
        f"{verdicts.count('refused')}, {verdicts.count('not found')}",
        ", ".join(
            f"{count} {name.removeprefix('NPU')}" for name, count in models["built_in"]["npu_nodes"].items()
        ),
        f"{error:.1e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soc", nargs="+", default=["Ascend910B3", "Ascend310P3"])
    parser.add_argument("--only", default="", help="only models whose name contains this")
    parser.add_argument("--exports", type=Path, default=Path("build/exports"), help="where exports are kept")
    arguments = parser.parse_args()
    arguments.exports.mkdir(parents=True, exist_ok=True)
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for name, build in CASES.items():
        if arguments.only in name:
            case = build(arguments.exports)
            for soc in arguments.soc:
                try:
                    print_row([name, soc.removeprefix("Ascend"), *cells(case, soc)])
                except opfuse.CheckFailedError as error:
                    print_row([name, soc.removeprefix("Ascend"), error])


if __name__ == "__main__":
    main()
