"""A site as an SVG picture: tensors at the top, each node below all that it reads."""

import graphlib
from collections.abc import Sequence
from html import escape

from opfuse.report.findings import Box

_CHARACTER, _HEIGHT, _PADDING, _GAP, _ROW = 7.3, 24, 16, 14, 48


def _rows(boxes: Sequence[Box]) -> list[list[int]]:
    order = list(graphlib.TopologicalSorter({i: box.sources for i, box in enumerate(boxes)}).static_order())
    level: dict[int, int] = {}
    for index in order:
        level[index] = 1 + max((level[source] for source in boxes[index].sources), default=-1)
    # Then each sinks to just above its first reader, which keeps the lines short.
    for index in reversed(order):
        readers = [level[other] for other, box in enumerate(boxes) if index in box.sources]
        level[index] = min(readers) - 1 if readers else level[index]
    return [[index for index in order if level[index] == row] for row in sorted(set(level.values()))]


def svg(boxes: Sequence[Box]) -> str:
    widths = [len(box.label) * _CHARACTER + _PADDING for box in boxes]
    rows = _rows(boxes)
    spans = [sum(widths[index] + _GAP for index in row) for row in rows]
    width = max(spans, default=0) + 4 * _GAP
    centres: dict[int, tuple[float, float]] = {}
    for number, (row, span) in enumerate(zip(rows, spans, strict=True)):
        left = (width - span + _GAP) / 2
        for index in row:
            centres[index] = left + widths[index] / 2, number * _ROW + _HEIGHT / 2 + 1
            left += widths[index] + _GAP

    lines, shapes = [], []
    for index, box in enumerate(boxes):
        x, y = centres[index]
        for from_x, from_y in map(centres.__getitem__, box.sources):
            top, bottom = from_y + _HEIGHT / 2, y - _HEIGHT / 2
            # A line that skips rows bows out, or it would hide behind the boxes between.
            bow = (0 if y - from_y <= _ROW else 90) * (-1 if from_x < x else 1)
            middle = (top + bottom) / 2
            curve = f"C{from_x + bow:.0f} {middle:.0f} {x + bow:.0f} {middle:.0f} {x:.0f} {bottom:.0f}"
            lines.append(f'<path d="M{from_x:.0f} {top:.0f} {curve}"/>')
        frame = f'x="{x - widths[index] / 2:.0f}" y="{y - _HEIGHT / 2:.0f}" width="{widths[index]:.0f}"'
        shapes.append(
            f'<g class="{box.kind}"><rect {frame} height="{_HEIGHT}" rx="5"/>'
            f'<text x="{x:.0f}" y="{y + 4:.0f}">{escape(box.label)}</text></g>'
        )
    height = max(len(rows) * _ROW - (_ROW - _HEIGHT) + 2, 0)
    # It shrinks to fit the page only while it can be read, and then it scrolls.
    size = f'width="{width:.0f}" style="min-width:{0.7 * width:.0f}px" viewBox="0 0 {width:.0f} {height}"'
    return f'<svg role="img" {size}>{"".join(lines + shapes)}</svg>'
