"""Builds each operator of a folder, runs it on every case, and compares it with NumPy."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opfuse.ascend.twin import building, sizes, tolerance
from opfuse.ascend.twin.faults import Fault, FaultsFoundError
from opfuse.ascend.twin.project import Kernel, Project, read_project
from opfuse.ascend.twin.running import Program, core_count
from opfuse.ascend.twin.values import Values
from opfuse.core import progress
from opfuse.core.graph.facts import Array
from opfuse.errors import CheckFailedError, OpfuseError, counted

_FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Checked:
    """One operator's outcome. The first case with a fault is the last that runs."""

    type: str
    # The sets of shapes that it got right, and their output elements.
    cases: int
    elements: int
    faults: tuple[Fault, ...]


@dataclass(frozen=True)
class TwinReport:
    soc: str
    operators: tuple[Checked, ...]


class TwinFailedError(CheckFailedError):
    def __init__(self, report: TwinReport) -> None:
        wrong = [each for each in report.operators if each.faults]
        lines = [f"the twin found faults in {len(wrong)} of {counted(len(report.operators), 'operator')}"]
        lines += [f"{each.type}: {fault}" for each in wrong for fault in each.faults[:_FAULTS_SHOWN]]
        super().__init__("\n".join(lines))
        self.report = report


def _element(array: Array, shape: tuple[int, ...], index: int) -> str:
    stored = array.view(np.uint8) if array.dtype == np.bool_ else array
    return str(np.broadcast_to(stored, shape).flat[index])


def compare(program: Program, arrays: Sequence[Array], cores: int) -> int:
    """Runs one case, and gives the number of elements compared."""
    kernel, expression = program.kernel, program.kernel.expression
    results = program.run(arrays, cores)
    for output, (got, expected) in enumerate(zip(results, expression.evaluate(arrays), strict=True)):
        wrong = tolerance.wrong_elements(expression, output, arrays, got, expected, program.chip.family)
        if wrong.size:
            first, shape = wrong[0], got.shape
            place = [int(each) for each in np.unravel_index(first, shape)]
            operands = ", ".join(
                f"{kernel.inputs[each]} = {_element(arrays[each], shape, first)}"
                for each in expression.sources[output]
            )
            message = (
                f"{kernel.outputs[output]}{place} is {_element(got, shape, first)}, "
                f"expected {_element(expected, shape, first)} for {operands}; "
                f"wrong elements: {wrong.size} of {got.size}"
            )
            raise FaultsFoundError(
                Fault("value", message, kernel.kernel_file, setting=program.setting(arrays, cores))
            )
    return sum(each.size for each in results)


def _run_cases(program: Program) -> Checked:
    kernel = program.kernel
    values = Values(kernel.expression)
    passed = elements = 0
    for case in sizes.cases(kernel.calls, kernel.expression.sources, core_count(program.chip)):
        try:
            elements += compare(program, values.draw(case.shapes), case.cores)
        except FaultsFoundError as error:
            return Checked(kernel.type, passed, elements, error.faults)
        passed += 1
    return Checked(kernel.type, passed, elements, ())


def _check(
    project: Project, kernel: Kernel, compiler: building.Compiler, machine: Future[bytes], time_limit: float
) -> Checked:
    with tempfile.TemporaryDirectory(prefix="opfuse-twin-") as name:
        scratch = Path(name).absolute()
        try:
            building.compile_operator(compiler, project.folder, kernel, scratch)
            path = building.link_operator(compiler, machine.result(), kernel, scratch)
        except FaultsFoundError as error:
            machine.result()  # a compiler that builds nothing is not the kernel's fault
            return Checked(kernel.type, 0, 0, error.faults)
        return _run_cases(Program(path, kernel, project.chip, time_limit))


def _together(variants: Sequence[Checked]) -> Checked:
    return Checked(
        variants[0].type,
        sum(each.cases for each in variants),
        sum(each.elements for each in variants),
        tuple(dict.fromkeys(fault for each in variants for fault in each.faults)),
    )


def twin(folder: str | os.PathLike[str], time_limit: float = 10.0) -> TwinReport:
    """Check the operators that `export_atc` wrote to `folder`, as their source now stands.

    `time_limit` is the processor time, in seconds, after which one run counts as a hang.
    A wrong operator raises TwinFailedError, a CheckFailedError that has the `report`.
    """
    if not 0.001 <= time_limit <= 86_400:
        raise OpfuseError(f"the time limit must be from 0.001 to 86400 seconds, not {time_limit}")
    project = read_project(Path(folder))
    compiler = building.find_compiler()
    pool = ThreadPoolExecutor(min(8, max(2, os.cpu_count() or 1)))
    try:
        machine = pool.submit(building.machine_object, compiler)
        futures = [
            pool.submit(_check, project, each, compiler, machine, time_limit) for each in project.kernels
        ]
        by_type: dict[str, list[Checked]] = {}
        for kernel, future in zip(project.kernels, futures, strict=True):
            progress.step(f"Checking {kernel.type}")
            by_type.setdefault(kernel.type, []).append(future.result())
    finally:
        pool.shutdown(cancel_futures=True)
    report = TwinReport(project.chip.name, tuple(map(_together, by_type.values())))
    if any(each.faults for each in report.operators):
        raise TwinFailedError(report)
    return report
