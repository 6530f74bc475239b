"""The folder `kernels/`, laid out as an msopgen project is."""

import json
import math
import textwrap
from collections.abc import Iterable, Sequence

from opfuse.ascend import plugin
from opfuse.ascend.kernels import computing, formulas, host
from opfuse.ascend.kernels.records import FOLDER, Kernel, Variant
from opfuse.ascend.kernels.text import description, filled, wrapped
from opfuse.core.expressions import Port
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


def _shared_files(unit: vector.Unit) -> dict[str, str]:
    return {
        "op_kernel/opfuse_layout.h": filled("opfuse_layout.h"),
        "op_kernel/opfuse_copies.h": filled("copies_padded.h" if unit.has_padded_copy else "copies_blocks.h"),
        "op_kernel/opfuse_tile.h": filled("opfuse_tile.h", broadcast=filled("broadcast") * unit.has_library),
        "op_host/opfuse_tiling.h": filled(
            "opfuse_tiling.h",
            safe_ub_bytes=f"{unit.safe_ub_bytes // 1024} * 1024",
            limit_cores=_ONE_CORE * (not unit.has_padded_copy),
            spreads_at_once=filled("spreads_at_once") * unit.has_library,
            ask_spreads=_ASK_SPREADS * unit.has_library,
        ),
    }


def _size(ports: Iterable[Port]) -> list[int]:
    return [port.dtype.numpy().itemsize for port in ports]


def _walk(kernel: Kernel, key: str, variant: Variant, names: Sequence[str]) -> str:
    expression = variant.expression
    operands = [
        *(
            ("Input", names[index], port)
            for index, port in zip(variant.given, expression.inputs, strict=True)
        ),
        *(("Output", f"y{index}", port) for index, port in enumerate(expression.outputs)),
    ]
    lines = (
        f"    tile.Add{kind}({name}, sizeof({computing.C_TYPES[port.dtype]}));"
        for kind, name, port in operands
    )
    walk = filled("walk", type=kernel.type, key=key, operands="\n".join(lines))
    return f"if (TILING_KEY_IS({key})) {{\n{textwrap.indent(walk, '    ')}    }}" if key else walk.strip()


def _kernel_source(kernel: Kernel, programs: Sequence[vector.Program], chip: Chip) -> str:
    # A formula counts only the inputs that are there.
    prefix = "input" if any(each.absent for each in kernel.variants) else "x"
    inputs = [f"{prefix}{index}" for index in range(len(kernel.inputs))]
    outputs = [f"y{index}" for index in range(len(kernel.operator.outputs))]
    parameters = ", ".join(f"GM_ADDR~{name}" for name in (*inputs, *outputs, "workspace", "tiling"))
    return filled(
        "kernel.cpp",
        type=kernel.type,
        stem=kernel.stem,
        family=chip.family,
        description=description(kernel),
        functions="\n".join(
            filled("compute", type=kernel.type, key=key, body=computing.body(program))
            for (key, _), program in zip(kernel.numbered, programs, strict=True)
        ),
        parameters=wrapped(parameters, "    ").replace("~", " "),
        walks=" else ".join(_walk(kernel, key, variant, inputs) for key, variant in kernel.numbered),
    )


def _needs(name: str, program: vector.Program) -> str:
    expression = program.expression
    return filled(
        "needs",
        name=name,
        inputs=len(expression.inputs),
        outputs=len(expression.outputs),
        input_bytes=sum(_size(expression.inputs)),
        output_bytes=sum(_size(expression.outputs)),
        alignment=limits.BLOCK_BYTES // min(_size((*expression.inputs, *expression.outputs))),
        scratch=max(1, program.count(SCRATCH)),
        masks=program.count(MASKS),
        tmp=program.tmp_count,
    )


def _tiling_header(kernel: Kernel, programs: Sequence[vector.Program]) -> str:
    return filled(
        "tiling.h",
        type=kernel.type,
        guard=f"OPFUSE_OPERATOR_{kernel.stem.upper()}",
        needs="\n".join(
            _needs(f"{kernel.type}Needs{key}", program)
            for (key, _), program in zip(kernel.numbered, programs, strict=True)
        ),
        layouts=max(len(set(map(tuple, each.expression.sources))) for each in kernel.variants),
    )


def _parser_plugin(kernel: Kernel, opsets: Sequence[int]) -> str:
    if kernel.operator.attributes:
        return plugin.source(kernel.operator, list(opsets))
    keys = ",\n".join(f'        ge::AscendString("ai.onnx::{opset}::{kernel.type}")' for opset in opsets)
    return filled("plugin.cc", type=kernel.type, keys=keys)


def _stored(value: object) -> object:
    """JSON has no number for an infinity."""
    if isinstance(value, tuple):
        return list(map(_stored, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _listed(kernel: Kernel, variant: Variant) -> dict[str, object]:
    attributes = [
        {"name": each.name, "type": each.kind, "value": _stored(variant.attributes[each.name])}
        for each in kernel.operator.attributes
    ]
    return {
        "type": kernel.type,
        "stem": kernel.stem,
        "expression": str(variant.expression),
        "inputs": [kernel.inputs[index].name for index in variant.given],
        "outputs": [slot.name for slot in kernel.operator.outputs],
        "calls": variant.calls,
        "absent": variant.absent,
        "attributes": attributes,
    }


def _listing(kernels: Sequence[Kernel], chip: Chip) -> str:
    """What the twin checks each variant against."""
    operators = [_listed(kernel, variant) for kernel in kernels for variant in kernel.variants]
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
        programs = [vector.lower(each.expression, unit) for each in kernel.variants]
        found |= {
            f"op_kernel/{kernel.stem}.cpp": _kernel_source(kernel, programs, chip),
            f"op_kernel/{kernel.stem}_tiling.h": _tiling_header(kernel, programs),
            **host.files(kernel, unit),
            f"framework/onnx_plugin/{kernel.stem}_plugin.cc": _parser_plugin(kernel, opsets),
        }
    script = filled(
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
    lines = [
        f"variant {key}: " * bool(key) + line
        for key, variant in kernel.numbered
        for line in formulas.lines(variant.expression)
    ]
    return {"type": kernel.type, "source": kernel.source, "formula": lines}
