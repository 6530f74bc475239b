"""The folder `kernels/`, laid out as an msopgen project is."""

import json
import string
import textwrap
from collections.abc import Iterable, Sequence
from importlib import resources

from opfuse.ascend.kernels import computing, formulas
from opfuse.ascend.kernels.choosing import FOLDER, Kernel
from opfuse.core.expressions import Port
from opfuse.core.graph.facts import BFLOAT16, dtype_name
from opfuse.hardware import vector
from opfuse.hardware.chips import Chip
from opfuse.hardware.vector import limits
from opfuse.hardware.vector.program import MASKS, SCRATCH

FORMAT_VERSION = 1
SCRIPT = f"{FOLDER}/make_project.sh"

_ONE_CORE = """\
    // A plane that is shorter than a block is written with SetValue, which cores cannot share.
    if (rows * columns < alignment) layout.cores = 1;
"""
_ASK_SPREADS = (
    "        layout.spreadsAtOnce = SpreadsAtOnce(platform, layout, data->tileLength, Needs::ALIGNMENT);\n"
)


def _filled(template: str, /, **values: object) -> str:
    text = (resources.files(__package__) / "templates" / f"{template}.in").read_text("ascii")
    return string.Template(text).substitute(values)


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 116, initial_indent=indent, subsequent_indent=indent, break_long_words=False)


def _shared_files(unit: vector.Unit) -> dict[str, str]:
    return {
        "op_kernel/opfuse_layout.h": _filled("opfuse_layout.h"),
        "op_kernel/opfuse_copies.h": _filled(
            "copies_padded.h" if unit.has_padded_copy else "copies_blocks.h"
        ),
        "op_kernel/opfuse_tile.h": _filled(
            "opfuse_tile.h", broadcast=_filled("broadcast") * unit.has_library
        ),
        "op_host/opfuse_tiling.h": _filled(
            "opfuse_tiling.h",
            safe_ub_bytes=f"{unit.safe_ub_bytes // 1024} * 1024",
            limit_cores=_ONE_CORE * (not unit.has_padded_copy),
            spreads_at_once=_filled("spreads_at_once") * unit.has_library,
            ask_spreads=_ASK_SPREADS * unit.has_library,
        ),
    }


def _formula(kernel: Kernel) -> str:
    return "\n".join(_wrapped(line, "//     ") for line in formulas.lines(kernel.expression))


def _size(ports: Iterable[Port]) -> list[int]:
    return [port.dtype.numpy().itemsize for port in ports]


def _kernel_source(kernel: Kernel, program: vector.Program, chip: Chip) -> str:
    inputs, outputs = kernel.expression.inputs, kernel.expression.outputs
    operands = [
        *(("Input", f"x{index}", port) for index, port in enumerate(inputs)),
        *(("Output", f"y{index}", port) for index, port in enumerate(outputs)),
    ]
    names = [name for _, name, _ in operands]
    signature = ", ".join(f"{name} is {dtype_name(port.dtype)}" for _, name, port in operands)
    parameters = ", ".join(f"GM_ADDR~{name}" for name in (*names, "workspace", "tiling"))
    return _filled(
        "kernel.cpp",
        type=kernel.type,
        stem=kernel.stem,
        family=chip.family,
        formula=_formula(kernel),
        signature=_wrapped(f"{signature}. The inputs broadcast as in NumPy.", "// "),
        body=computing.body(program),
        parameters=_wrapped(parameters, "    ").replace("~", " "),
        operands="\n".join(
            f"    tile.Add{kind}({name}, sizeof({computing.C_TYPES[port.dtype]}));"
            for kind, name, port in operands
        ),
    )


def _tiling_header(kernel: Kernel, program: vector.Program) -> str:
    expression = kernel.expression
    return _filled(
        "tiling.h",
        type=kernel.type,
        guard=f"OPFUSE_OPERATOR_{kernel.stem.upper()}",
        inputs=len(expression.inputs),
        outputs=len(expression.outputs),
        input_bytes=sum(_size(expression.inputs)),
        output_bytes=sum(_size(expression.outputs)),
        alignment=limits.BLOCK_BYTES // min(_size((*expression.inputs, *expression.outputs))),
        scratch=max(1, program.count(SCRATCH)),
        masks=program.count(MASKS),
        tmp=program.tmp_count,
        layouts=len({tuple(each) for each in expression.sources}),
    )


def _ge_type(port: Port) -> str:
    return f"ge::DT_{'BF16' if port.dtype == BFLOAT16 else port.dtype.name}"


def _host_source(kernel: Kernel, unit: vector.Unit) -> str:
    expression, operator = kernel.expression, kernel.operator
    kinds = ["Input"] * len(expression.inputs) + ["Output"] * len(expression.outputs)
    tensors = (
        f'        this->{kind}("{slot.name}").ParamType(REQUIRED).DataType({{{_ge_type(port)}}})\n'
        "            .Format({ge::FORMAT_ND}).UnknownShapeFormat({ge::FORMAT_ND});"
        for kind, slot, port in zip(
            kinds, operator.operands, (*expression.inputs, *expression.outputs), strict=True
        )
    )
    return _filled(
        "host.cpp",
        type=kernel.type,
        stem=kernel.stem,
        formula=_formula(kernel),
        sources=", ".join(bin(sum(1 << index for index in each)) for each in expression.sources),
        output_types="\n".join(
            f"    context->SetOutputDataType({index}, {_ge_type(port)});"
            for index, port in enumerate(expression.outputs)
        ),
        tensors="\n".join(tensors),
        config=unit.config,
    )


def _listing(kernels: Sequence[Kernel], chip: Chip) -> str:
    """What the twin checks each operator against."""
    operators = [
        {
            "type": kernel.type,
            "stem": kernel.stem,
            "expression": str(kernel.expression),
            "inputs": [slot.name for slot in kernel.operator.inputs],
            "outputs": [slot.name for slot in kernel.operator.outputs],
            "calls": kernel.calls,
        }
        for kernel in kernels
    ]
    return (
        json.dumps({"format_version": FORMAT_VERSION, "soc": chip.name, "operators": operators}, indent=2)
        + "\n"
    )


def files(kernels: Sequence[Kernel], chip: Chip, opsets: Sequence[int]) -> dict[str, str]:
    """By their paths in the deployment folder. The parser plugins take models of these opsets."""
    if not kernels:
        return {}
    unit = vector.UNITS[chip.family]
    found = {"operators.json": _listing(kernels, chip), **_shared_files(unit)}
    for kernel in kernels:
        program = vector.lower(kernel.expression, unit)
        keys = ",\n".join(f'        ge::AscendString("ai.onnx::{opset}::{kernel.type}")' for opset in opsets)
        found |= {
            f"op_kernel/{kernel.stem}.cpp": _kernel_source(kernel, program, chip),
            f"op_kernel/{kernel.stem}_tiling.h": _tiling_header(kernel, program),
            f"op_host/{kernel.stem}.cpp": _host_source(kernel, unit),
            f"framework/onnx_plugin/{kernel.stem}_plugin.cc": _filled(
                "plugin.cc", type=kernel.type, keys=keys
            ),
        }
    script = _filled(
        "make_project.sh",
        compute_unit=unit.compute_unit,
        additions="\n".join(f"add {kernel.type} {kernel.stem}" for kernel in kernels),
        folders="op_host op_kernel framework/onnx_plugin",
    )
    return {SCRIPT: script, **{f"{FOLDER}/{name}": text for name, text in found.items()}}


def notes(kernels: Sequence[Kernel], chip: Chip) -> list[str]:
    if not kernels or vector.UNITS[chip.family].takes_onnx_plugins:
        return []
    return [f"Huawei documents no ONNX parser plugins for the {chip.family}, so ATC may refuse fused.onnx."]


def record(kernel: Kernel) -> dict[str, object]:
    """For the manifest."""
    return {"type": kernel.type, "source": kernel.source, "formula": formulas.lines(kernel.expression)}
