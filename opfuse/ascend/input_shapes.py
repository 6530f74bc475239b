"""What whole-model ATC is told about the model's inputs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from opfuse.ascend import fixups
from opfuse.ascend.tensors import DYNAMIC, CheckedSize, Size, checked_size
from opfuse.core.graph import dims
from opfuse.core.inference import interface
from opfuse.core.inference.declarations import declared
from opfuse.core.operators.operator import Family
from opfuse.errors import OpfuseError
from opfuse.hardware.chips import Chip

_MAX_GEARS = 100
_MAX_GEARS_ON_950 = 256
_SMALL_SIZE = 8

# For each axis of an input, its size or the name of its dimension.
_Axes = list[int | str]


@dataclass(frozen=True)
class InputShapes:
    # The value of `--input_shape`. Empty if the model's own shapes are fixed, or if there is an obstacle.
    flag: str = ""
    # Why the user has to give the shapes.
    obstacle: str = ""
    # New names by the old.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # The arguments that list the gears, if there are any.
    gear_flags: Sequence[str] = ()

    @property
    def flags(self) -> list[str]:
        """Every argument about shapes that atc needs, unquoted."""
        return [f"--input_shape={self.flag}", *self.gear_flags] if self.flag else []

    @property
    def notes(self) -> list[str]:
        notes = [
            f"In the whole model the input {old!r} is called {new!r}, since --input_shape cannot hold its name."
            for old, new in self.renamed.items()
        ]
        return [*notes, self.obstacle] if self.obstacle else notes


def _checked(sizes: Mapping[str, Size]) -> dict[str, CheckedSize]:
    """A range of one size becomes that size."""
    checked = {name: checked_size(name, size) for name, size in sizes.items()}
    for name, size in checked.items():
        if isinstance(size, tuple) and size[0] == size[1]:
            checked[name] = size[0]
    return checked


def _axes(value: ir.Value, sizes: Mapping[str, CheckedSize]) -> _Axes:
    axes: _Axes = []
    for dim in declared(value).shape or ():
        name = dims.handle_of(dim) or ""
        size = dim if isinstance(dim, int) else sizes.get(name)
        axes.append(size if isinstance(size, int) else name)
    return axes


def _names(axes: _Axes) -> list[str]:
    return [axis for axis in axes if isinstance(axis, str)]


def _spell(axis: int | str, sizes: Mapping[str, CheckedSize]) -> str:
    if isinstance(axis, int):
        return str(axis)
    size = sizes.get(axis)
    return f"{size[0]}~{size[1]}" if isinstance(size, tuple) and size[1] != DYNAMIC else str(DYNAMIC)


def _check_gears(names: Sequence[str], gears: Mapping[str, frozenset[int]], chip: Chip) -> None:
    if unused := [name for name in gears if name not in names]:
        raise OpfuseError(
            f"the dimension '{unused[0]}' cannot have gears: only inputs with a default have it, "
            "and ATC takes those for constants"
        )
    if others := [name for name in names if name not in gears]:
        raise OpfuseError(
            f"ATC takes no gears beside a range or a dimension without a size: give '{others[0]}' "
            "one size or gears too, with --dim"
        )
    count = math.prod(map(len, gears.values()))
    limit = _MAX_GEARS_ON_950 if chip.family is Family.ASCEND_950 else _MAX_GEARS
    if count > limit:
        raise OpfuseError(
            f"the sizes of {', '.join(gears)} make {count} gears, and ATC takes at most {limit} "
            f"for {chip.name}: list fewer"
        )


def _gear_flags(inputs: Sequence[_Axes], gears: Mapping[str, frozenset[int]]) -> list[str]:
    """The flag for batches or for images where one fits, and otherwise the general one."""
    combinations = [
        dict(zip(gears, each, strict=True)) for each in itertools.product(*map(sorted, gears.values()))
    ]

    def listed(names: Sequence[str], separator: str) -> str:
        return separator.join(",".join(str(gear[name]) for name in names) for gear in combinations)

    dynamic = [axes for axes in inputs if _names(axes)]
    first = _names(dynamic[0])
    has_scalar = not all(inputs)  # the two special flags fail on one (E10012)
    if not has_scalar and all(_names(axes) == first for axes in dynamic):
        if all(axes[:1] == first for axes in dynamic):
            return [f"--dynamic_batch_size={listed(first, ',')}"]
        if all(len(axes) == 4 and axes[2:] == first for axes in dynamic):
            return [f"--dynamic_image_size={listed(first, ';')}"]
    every = [name for axes in dynamic for name in _names(axes)]
    return [f"--dynamic_dims={listed(every, ';')}", "--input_format=ND"]


def prepare(model: ir.Model, chip: Chip, sizes: Mapping[str, Size]) -> InputShapes:
    """Renames the inputs that the flag could not name. Single sizes may already be fixed in the model."""
    checked = _checked(sizes)
    gears = {name: size for name, size in checked.items() if isinstance(size, frozenset)}
    interface.check_dimension_names(model, gears)
    inputs = {value: _axes(value, checked) for value in interface.required_inputs(model)}
    names = [name for axes in inputs.values() for name in _names(axes)]
    if gears:
        _check_gears(names, gears, chip)
    if all(dims.as_ints(declared(value).shape) is not None for value in inputs):
        return InputShapes()
    renamed = fixups.rename_inputs(model)

    def blocked(cause: str, cure: str) -> InputShapes:
        obstacle = f"{cause}: {cure}, or give whole_model/compile.sh your own --input_shape."
        return InputShapes(obstacle=obstacle, renamed=renamed)

    if shapeless := [value.name for value in inputs if declared(value).shape is None]:
        return blocked(
            f"ATC would take the input {shapeless[0]!r} for a scalar, since it has no shape",
            "declare one in the model",
        )
    if chip.family is Family.EDGE and names and not gears:
        return blocked(
            f"{chip.name} takes no range of shapes for a whole model",
            f"give the dimension {names[0]!r} one size with --dim, or gears with --dim NAME=A,B,C",
        )
    flag = ";".join(
        f"{value.name}:{','.join(_spell(axis, checked) for axis in axes)}" for value, axes in inputs.items()
    )
    gear_flags = _gear_flags(list(inputs.values()), gears) if gears else []
    return InputShapes(flag, renamed=renamed, gear_flags=gear_flags)


def _two_sizes(size: CheckedSize) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if isinstance(size, frozenset):
        return min(size), max(size)
    low, high = size
    larger = max(2 * low, _SMALL_SIZE)  # a multiple, since a model may need its sizes to divide
    return max(low, 1), larger if high == DYNAMIC else min(larger, high)


def samples(sizes: Mapping[str, Size]) -> list[dict[str, int]]:
    """One or two choices of all the sizes to verify at: the outermost gears, and small sizes of a range."""
    pairs = {name: _two_sizes(size) for name, size in _checked(sizes).items()}
    smaller = {name: pair[0] for name, pair in pairs.items()}
    larger = {name: pair[1] for name, pair in pairs.items()}
    return [smaller] if smaller == larger else [smaller, larger]
