"""The chart in docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

MARKERS = {"ONNX Runtime": "o", "torch eager": "s", "torch.compile": "^"}


def draw(ratios: Mapping[str, Mapping[str, float]], threads: int, path: Path) -> None:
    figure = Figure(figsize=(8, 0.28 * len(ratios) + 1.3), layout="constrained")
    axes = figure.subplots()
    for peer, marker in MARKERS.items():
        values = [row.get(peer, float("nan")) for row in ratios.values()]
        axes.scatter(values, range(len(ratios)), marker=marker, label=peer, zorder=2, alpha=0.85)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.3)
    axes.set_xlabel(f"opfuse's speed over the peer's, {threads} threads")
    figure.legend(loc="outside upper right", ncols=len(MARKERS), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opfuse"}):
        figure.savefig(path, metadata={"Date": None})
