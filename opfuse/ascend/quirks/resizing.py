"""Operators that sample an image."""

import numpy as np
import onnx_ir as ir

from opfuse.ascend.quirks.definition import (
    USE_OPSET_17,
    Mended,
    first,
    limit,
    numbers,
    opset,
    quirk,
    rank,
    rebuilt,
)
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Array, shape_of
from opfuse.core.patterns.settings import setting

# The plugin drops nearest_mode. This is how Ascend then rounds in each coordinate mode that it knows.
_ROUNDING = {
    "asymmetric": "floor",
    "half_pixel": "round_prefer_ceil",
    "pytorch_half_pixel": "round_prefer_ceil",
    "align_corners": "round_prefer_ceil",
}
_HALF_PIXEL = "half_pixel", "pytorch_half_pixel"


def _coordinates(node: ir.Node) -> str:
    return str(setting(node, "coordinate_transformation_mode") or "asymmetric")


def _rounding(node: ir.Node) -> str:
    return str(setting(node, "nearest_mode") or "floor")


def _scales(node: ir.Node) -> list[float] | None:
    """The scales input, if it is constant and is not an empty placeholder."""
    return numbers(graphs.optional_operand(node, 2 if opset(node) >= 11 else 1)) or None


def _has_newer_attributes(node: ir.Node) -> bool:
    keeps_aspect = setting(node, "keep_aspect_ratio_policy") not in (None, "stretch")
    return keeps_aspect or "axes" in node.attributes


def _misreads_nearest(node: ir.Node) -> bool:
    if setting(node, "mode") != "nearest" or _has_newer_attributes(node):
        return False
    if _ROUNDING.get(_coordinates(node)) != _rounding(node) or rank(node) not in (4, None):
        return True
    before, after = shape_of(first(node)), shape_of(node.outputs[0])
    if (scales := _scales(node)) is None:
        return bool(before and after and any(map(dims.differ, before[:2], after[:2])))
    # The plugin works from the truncated sizes, which give other scales unless nothing is cut off.
    for axis, scale in enumerate(scales):
        length = before[axis] if before else None
        if not float(scale * length if isinstance(length, int) else scale).is_integer():
            return True
    return scales[:2] != [1, 1]


def _sources(node: ir.Node, old: int, new: int, scale: float) -> Array:
    """The position that each result along one axis is copied from. Runtimes work this out in float32."""
    mode, places, factor = _coordinates(node), np.arange(new, dtype=np.float32), np.float32(scale)
    if mode == "asymmetric":
        exact = places / factor
    elif mode == "align_corners":
        exact = places * (old - 1) / max(new - 1, 1)
    elif mode == "pytorch_half_pixel" and new == 1:
        exact = places
    else:
        exact = (places + 0.5) / factor - 0.5
    rounded = {
        "floor": np.floor(exact),
        "ceil": np.ceil(exact),
        "round_prefer_floor": np.ceil(exact - 0.5),
        "round_prefer_ceil": np.floor(exact + 0.5),
    }
    return np.asarray(rounded[_rounding(node)].clip(0, old - 1), np.int64)


def _ratios(lengths: list[tuple[dims.Dim, dims.Dim]]) -> list[float] | None:
    """The scales that take each old length to its new one, if they are all known."""
    ratios = []
    for old, new in lengths:
        if old == new:
            ratios.append(1.0)
        elif isinstance(old, int) and isinstance(new, int) and old:
            ratios.append(new / old)
        elif isinstance(whole := dims.divide_exactly(new, old), int):
            ratios.append(whole)
        else:
            return None
    return ratios


def _only_repeats(node: ir.Node, scales: list[float]) -> bool:
    """Whether each pixel of an image is repeated a whole number of times."""
    if len(scales) != 4 or scales[:2] != [1, 1] or not all(float(each).is_integer() for each in scales):
        return False
    if _coordinates(node) == "asymmetric":
        return _rounding(node) == "round_prefer_floor" and max(scales) <= 2
    return _coordinates(node) in _HALF_PIXEL and _rounding(node).startswith("round")


@quirk(
    "Resize",
    _misreads_nearest,
    "the plugin would pick other pixels: it has its own rounding, and resizes only axes 2 and 3",
    "fix the sizes with --dim, or use asymmetric coordinates, floor and whole scales",
)
def _same_pixels(node: ir.Node, b: Builder) -> Mended:
    if opset(node) < 11 or _coordinates(node) not in _ROUNDING:
        return None
    x = first(node)
    lengths = list(zip(shape_of(x) or (), shape_of(node.outputs[0]) or (), strict=False))
    scales = _scales(node) or _ratios(lengths)
    if not scales or len(scales) != len(lengths):
        return None
    if _only_repeats(node, scales):
        return rebuilt(node, b, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if all(old == new for old, new in lengths) and any(scale != 1 for scale in scales):
        return None  # ONNX Runtime copies such a tensor, whatever the scales say
    for axis, ((old, new), scale) in enumerate(zip(lengths, scales, strict=True)):
        if scale == 1:
            continue
        if not isinstance(old, int) or not isinstance(new, int):
            return None
        x = b.Gather(x, b.constant(_sources(node, old, new, scale)), axis=axis)
    return x


def _has_unusual_filter(node: ir.Node) -> bool:
    is_unusual = setting(node, "cubic_coeff_a") != -0.75 or setting(node, "exclude_outside")
    return bool(setting(node, "antialias") or (setting(node, "mode") == "cubic" and is_unusual))


limit("Resize", _has_newer_attributes, "the plugin drops axes and keep_aspect_ratio_policy", USE_OPSET_17)
limit(
    "Resize",
    _has_unusual_filter,
    "the plugin drops antialias, cubic_coeff_a and exclude_outside",
    "resize outside the model, or with the default filter",
)
limit(
    "Resize",
    lambda node: _coordinates(node) == "tf_crop_and_resize" and setting(node, "extrapolation_value"),
    "the plugin drops extrapolation_value",
    "crop with Slice and Pad",
)


@quirk(
    "GridSample",
    lambda node: "mode" not in node.attributes or "padding_mode" not in node.attributes,
    "the plugin has no default for mode or padding_mode",
    "write both",
)
def _explicit_modes(node: ir.Node, b: Builder) -> Mended:
    return rebuilt(node, b, mode=setting(node, "mode"), padding_mode=setting(node, "padding_mode"))


limit(
    "GridSample",
    lambda node: rank(node) not in (4, None),
    "the plugin samples only 2-D images",
    "use Huawei's GridSample3D",
)
limit(
    "RoiAlign",
    lambda node: setting(node, "mode") == "max",
    "the plugin averages where the node asks for the maximum",
    "use the mode avg",
)
