"""The files that describe each operator: for msopgen, msopst and MindSpore."""

from collections.abc import Mapping
from typing import Any

from opfuse.ascend import mindspore, msopgen, msopst
from opfuse.ascend.kernels import Kernel, Kernels
from opfuse.ascend.tensors import NodeSpec
from opfuse.core.operators.operator import Operator
from opfuse.deployment.whole import Files
from opfuse.hardware.chips import Chip


def _expect_files(operator: Operator, kernel: Kernel | None = None) -> Files:
    return {f"msopst/{path}": source for path, source in msopst.expect_files(operator, kernel).items()}


def _test_files(specs: Mapping[str, NodeSpec]) -> tuple[Files, list[str]]:
    files: Files = {"msopst/msopst.ini": msopst.SETTINGS} if specs else {}
    notes = []
    cases: dict[str, list[Any]] = {}
    for name, spec in specs.items():
        operator = spec.fused.operator
        if operator.name not in cases:
            files |= _expect_files(operator, spec.kernel)
            files[f"msopst/{operator.name}_case.json"] = cases[operator.name] = []
        try:
            case, data = msopst.case(spec, name)
        except msopst.NoCaseError as reason:
            notes.append(f"{name} has no msopst case: {reason}.")
            continue
        cases[operator.name].append(case)
        files.update({f"msopst/{path}": array.tobytes() for path, array in data.items()})
    return files, notes


def files(specs: Mapping[str, NodeSpec], kernels: Kernels, chip: Chip) -> tuple[Files, list[str]]:
    """`specs` has a node for each entry's name. Returns notes too."""
    operators = (
        *(spec.fused.operator for spec in specs.values()),
        *(kernel.operator for kernel in kernels.distinct),
        *kernels.renamed,  # for a user who would rather write the kernel
    )
    definitions: Files = {}
    for operator in operators:
        definitions[f"msopgen/{operator.name}.json"] = msopgen.definition(operator, chip)
        definitions[f"mindspore/{operator.name}.json"] = mindspore.op_info(operator, chip)
    tests, notes = _test_files(specs)
    for operator in kernels.renamed:
        tests |= _expect_files(operator)
    return definitions | tests, notes
