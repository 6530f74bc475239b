"""Runs one call of a compiled operator in a child process."""

import math
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opfuse.ascend.twin.building import C_TYPES
from opfuse.ascend.twin.faults import Fault, FaultsFoundError
from opfuse.ascend.twin.project import FAMILIES, Kernel
from opfuse.chip_families import Family
from opfuse.core.expressions import Port
from opfuse.core.graph.facts import Array
from opfuse.errors import OpfuseError
from opfuse.hardware.chips import Chip

Shape = tuple[int, ...]


def core_count(chip: Chip) -> int:
    """What GetCoreNumAiv gives."""
    return chip.cube_cores if chip.family is Family.INFERENCE else chip.vector_cores


def _tensor_words(names: Sequence[str], ports: Sequence[Port], shapes: Sequence[Shape]) -> list[object]:
    words: list[object] = [len(names)]
    for name, port, shape in zip(names, ports, shapes, strict=True):
        words += [name, list(C_TYPES).index(port.dtype), len(shape), *shape]
    return words


@dataclass(frozen=True)
class Program:
    path: Path
    kernel: Kernel
    chip: Chip
    # In seconds of processor time, for one call.
    time_limit: float

    def setting(self, arrays: Sequence[Array], cores: int) -> str:
        shapes = ", ".join(
            f"{name} {list(each.shape)}" for name, each in zip(self.kernel.inputs, arrays, strict=True)
        )
        shapes += f"; {self.kernel.variant}" * bool(self.kernel.variant)
        return shapes if cores == core_count(self.chip) else f"{shapes}, on a chip cut down to {cores} cores"

    def run(self, arrays: Sequence[Array], cores: int) -> list[Array]:
        """Raises FaultsFoundError if the operator breaks a rule."""
        kernel, chip, expression = self.kernel, self.chip, self.kernel.expression
        shapes = [
            np.broadcast_shapes(*(arrays[index].shape for index in each)) for each in expression.sources
        ]
        fault, given, results = (self.path.with_name(name) for name in ("fault", "inputs", "outputs"))
        fault.unlink(missing_ok=True)
        results.unlink(missing_ok=True)
        given.write_bytes(b"".join(each.tobytes() for each in arrays))
        words: list[object] = [fault, given, results, self.time_limit]
        words += [chip.name, FAMILIES.index(chip.family), chip.ub_bytes, chip.usable_ub_bytes, cores]
        words += [kernel.type, kernel.kernel_file]
        words += _tensor_words(kernel.inputs, expression.inputs, [each.shape for each in arrays])
        words += _tensor_words(kernel.outputs, expression.outputs, shapes)
        words += [len(kernel.absent), *kernel.absent, len(kernel.attributes)]
        words += [word for each in kernel.attributes for word in (each.name, each.kind, each.stored.hex())]
        ending = self._execute(words)
        setting = self.setting(arrays, cores)
        if fault.exists():
            rule, call, file, line, core, message = fault.read_text("utf-8", "replace").split("\n", 5)
            setting = setting if core == "-1" else f"core {core}; {setting}"
            file = file.removeprefix("./") or kernel.host_file
            raise FaultsFoundError(Fault(rule, message, file, int(line), call, setting))
        if ending != 0 or not results.exists():
            rule, message = (
                ("hang", "it never ended") if ending is None else ("crash", f"it ended with status {ending}")
            )
            raise FaultsFoundError(Fault(rule, message, kernel.kernel_file, setting=setting))
        with results.open("rb") as stream:
            return [
                np.frombuffer(
                    stream.read(math.prod(shape) * port.dtype.numpy().itemsize), port.dtype.numpy()
                ).reshape(shape)
                for port, shape in zip(expression.outputs, shapes, strict=True)
            ]

    def _execute(self, words: Sequence[object]) -> int | None:
        """The program limits its own processor time. The limit here is for one that sleeps."""
        try:
            return subprocess.run(
                [self.path, *map(str, words)],
                cwd=self.path.parent,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=10 + 6 * self.time_limit,
            ).returncode
        except subprocess.TimeoutExpired:
            return None
        except OSError as error:
            raise OpfuseError(
                f"cannot run a program in {self.path.parent}: {error.strerror}; set TMPDIR"
            ) from error
