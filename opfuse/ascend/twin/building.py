"""Compiles an operator's two sources against the stand-in, and links them with the simulated chip."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from opfuse.ascend.twin import language
from opfuse.ascend.twin.faults import Fault, FaultsFoundError
from opfuse.ascend.twin.language.scalars import DOUBLE, UNSIGNED
from opfuse.ascend.twin.project import Kernel
from opfuse.errors import OpfuseError

STANDIN = Path(__file__).with_name("standin")
# In the order of the machine's `Type`.
C_TYPES = {
    ir.DataType.FLOAT16: "half",
    ir.DataType.FLOAT: "float",
    ir.DataType.BFLOAT16: "bfloat16_t",
    ir.DataType.BOOL: "bool",
    ir.DataType.UINT8: "uint8_t",
    ir.DataType.INT32: "int32_t",
    ir.DataType.INT64: "int64_t",
}

_FLAGS = "-std=c++17", "-ffp-contract=off", "-isystem", str(STANDIN / "include")
# Huawei's compiler is a Clang, which refuses narrowing.
_STRICT = "-Werror=narrowing", "-Werror=return-type"
_COMPILE_SECONDS = 300

# The compiler knows the types, which the text does not show: each warning that is a fault, and its message.
_SCALAR_WARNINGS = {
    r"twin: arithmetic": "there is arithmetic on a half or bfloat16_t scalar; convert it to float",
    r"-Wdouble-promotion": DOUBLE,
    r"conversion (?=.*unsigned)(?=.*'float')(?!.*changes value)": UNSIGNED,
}
_DIAGNOSTIC = re.compile(r"^(?:\./)?(.+?):(\d+):(?:\d+:)? +(.*)", re.MULTILINE)
_MACRO_FIELD = re.compile(r"TILING_DATA_FIELD_DEF(?:_ARR)?\s*\(([^,()]+),(?:([^,;]+),)?([^,()]+)\)")

Compiler = tuple[str, ...]


def find_compiler() -> Compiler:
    given = os.environ.get("CXX", "").strip() or "c++"
    try:
        name, *flags = [given] if shutil.which(given) else shlex.split(given)
    except ValueError as error:
        raise OpfuseError(f"cannot read CXX={given}: {error}") from error
    if path := shutil.which(name):
        return os.path.abspath(path), *flags
    raise OpfuseError(
        f"the twin needs a C++ compiler, and there is no {name}; install g++ or clang++, or set CXX"
    )


def _run(compiler: Compiler, arguments: Sequence[object], folder: Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [*compiler, *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_COMPILE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OpfuseError(f"cannot run the C++ compiler {compiler[0]}: {error}") from error


def _first_error(output: str) -> str:
    lines = output.splitlines() or ["it gave no reason"]
    return next((each for each in lines if re.search("error:|undefined|multiple def", each)), lines[0])


@functools.cache
def machine_object(compiler: Compiler) -> bytes:
    with tempfile.TemporaryDirectory(prefix="opfuse-twin-") as scratch:
        output = Path(scratch, "machine.o")
        done = _run(
            compiler, [*_FLAGS, "-O1", "-c", STANDIN / "machine" / "machine.cpp", "-o", output], STANDIN
        )
        if done.returncode or not output.is_file():
            raise OpfuseError(
                f"the C++ compiler {compiler[0]} cannot build the twin: {_first_error(done.stderr)}"
            )
        return output.read_bytes()


def _compile_fault(output: str, source: str) -> Fault:
    """The first error. One inside the stand-in is put at the line of the source that led to it."""
    found = [(file, int(line), text) for file, line, text in _DIAGNOSTIC.findall(output)]
    first = next((index for index, each in enumerate(found) if "error:" in each[2]), None)
    if first is None:
        return Fault("compile", _first_error(output), source)
    leading = [each for each in found[:first] if "required from" in each[2]][-1:]
    nearby = [found[first], *leading, *found[first:]]
    file, line, _ = next((each for each in nearby if each[0].startswith("kernels/")), (source, 0, ""))
    return Fault("compile", found[first][2].partition("error: ")[2], file, line)


def _scalar_faults(output: str) -> list[Fault]:
    return [
        Fault("scalars", message, file, int(line))
        for file, line, text in _DIAGNOSTIC.findall(output)
        for pattern, message in _SCALAR_WARNINGS.items()
        if text.startswith("warning:") and re.search(pattern, text)
    ]


def _macro_tiling(host_text: str) -> str:
    """The struct that CANN's build would make of tiling data in the macro form."""
    fields = [
        f"{kind} {name}{f'[{count}]' if count else ''};"
        for kind, count, name in _MACRO_FIELD.findall(host_text)
    ]
    return f"#include <cstdint>\nstruct TwinTilingData {{ {' '.join(fields)} }};\n"


def compile_operator(compiler: Compiler, folder: Path, kernel: Kernel, scratch: Path) -> None:
    """Leaves kernel.o and host.o in `scratch`."""

    def compiled(source: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        done = _run(compiler, [*_FLAGS, *_STRICT, *arguments], folder)
        if done.returncode:
            raise FaultsFoundError(_compile_fault(done.stderr, source))
        return done

    ports = zip(
        (*kernel.inputs, *kernel.outputs),
        (*kernel.expression.inputs, *kernel.expression.outputs),
        strict=True,
    )
    defines = [
        # Kernels hide their launch code for the chip behind either name.
        "-D__CCE_KT_TEST__",
        "-DASCENDC_CPU_DEBUG",
        *(f"-DDTYPE_{name.upper()}={C_TYPES[port.dtype]}" for name, port in ports),
    ]
    source, host = kernel.kernel_file, kernel.host_file
    text = compiled(source, *defines, "-DTWIN_TEXT_ONLY", "-E", "-dI", source).stdout
    faults = language.check(text)

    compiled(host, "-c", host, "-o", scratch / "host.o")
    if "GET_TILING_DATA" in text and "REGISTER_TILING_DEFAULT" not in text:
        host_text = compiled(host, "-DTWIN_TEXT_ONLY", "-E", host).stdout
        (scratch / "tiling.h").write_text(_macro_tiling(host_text), "utf-8")
        defines += ["-include", str(scratch / "tiling.h")]
    entry = f"-DTWIN_ENTRY={kernel.stem}", "-include", source, STANDIN / "entry.cpp"
    warnings = "-Wconversion", "-Wdouble-promotion"
    try:
        done = compiled(source, *defines, *warnings, "-c", *entry, "-o", scratch / "kernel.o")
        faults += _scalar_faults(done.stderr)
    except FaultsFoundError as error:
        faults += error.faults
    if faults:
        raise FaultsFoundError(*sorted(set(faults), key=lambda each: (each.file, each.line, each.message)))


def link_operator(compiler: Compiler, machine: bytes, kernel: Kernel, scratch: Path) -> Path:
    (scratch / "machine.o").write_bytes(machine)
    done = _run(compiler, ["machine.o", "kernel.o", "host.o", "-o", "operator"], scratch)
    if done.returncode:
        raise FaultsFoundError(Fault("compile", _first_error(done.stderr), kernel.kernel_file))
    return scratch / "operator"
