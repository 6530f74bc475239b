"""What whole-model ATC is told about the model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from opfuse.ascend import fixups
from opfuse.ascend.tensors import DYNAMIC, Size
from opfuse.core.graph import dims
from opfuse.core.inference import interface
from opfuse.core.inference.declarations import declared
from opfuse.core.operators.operator import Family
from opfuse.hardware.chips import Chip


@dataclass(frozen=True)
class InputShapes:
    # The value of `--input_shape`. Empty if the model's own shapes are fixed, or if there is an obstacle.
    flag: str = ""
    # Why the user has to give the shapes.
    obstacle: str = ""
    # New names by the old.
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        notes = [
            f"In the whole model the input {old!r} is called {new!r}, since --input_shape cannot hold its name."
            for old, new in self.renamed.items()
        ]
        return [*notes, self.obstacle] if self.obstacle else notes


def _spell(size: Size) -> str:
    if isinstance(size, int):
        return str(size)
    return str(DYNAMIC) if size[1] == DYNAMIC else f"{size[0]}~{size[1]}"


def prepare(model: ir.Model, chip: Chip, sizes: Mapping[str, Size]) -> InputShapes:
    """Renames the inputs that the flag could not name."""
    shapes = {value: declared(value).shape for value in interface.required_inputs(model)}
    if all(shape is not None and dims.as_ints(shape) is not None for shape in shapes.values()):
        return InputShapes()
    renamed = fixups.rename_inputs(model)

    def blocked(cause: str, cure: str) -> InputShapes:
        obstacle = f"{cause}: {cure}, or give whole_model/compile.sh your own --input_shape."
        return InputShapes(obstacle=obstacle, renamed=renamed)

    parts = []
    for value, shape in shapes.items():
        if shape is None:
            return blocked(
                f"ATC would take the input {value.name!r} for a scalar, since it has no shape",
                "declare one in the model",
            )
        spelled = []
        for dim in shape:
            handle = dims.handle_of(dim) or ""
            size = dim if isinstance(dim, int) else sizes.get(handle, (0, DYNAMIC))
            if isinstance(size, tuple) and size[0] == size[1]:
                size = size[0]
            if chip.family is Family.EDGE and not isinstance(size, int):
                return blocked(
                    f"{chip.name} takes no range of shapes for a whole model",
                    f"give the dimension {handle!r} one size with --dim",
                )
            spelled.append(_spell(size))
        parts.append(f"{value.name}:{','.join(spelled)}")
    return InputShapes(";".join(parts), renamed=renamed)
