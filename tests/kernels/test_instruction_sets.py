"""Checks every loops.cpp on each instruction set: natively under sanitizers, and for Arm under qemu.

The loops of a folder `name` or `_name` must have a function `check_name` in checks/name.h.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from support import python

HERE = Path(__file__).parent
CUSTOM_OPS = HERE.parents[1] / "custom_ops"
LOOPS = {file.parent.name.lstrip("_"): file for file in sorted(CUSTOM_OPS.rglob("loops.cpp"))}
# Whatever its flags, a build takes the baseline's place, so that nothing is dispatched.
COMMON = ["-std=c++17", "-O1", "-ffp-contract=off", "-DOPFUSE_INSTRUCTION_SET=kBaseline", f"-I{CUSTOM_OPS}"]
SANITIZERS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    # The same checks as calls, which compile in half the time.
    "--param=asan-instrumentation-with-call-threshold=0",
]
CPU = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


def require(*programs):
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs {' and '.join(programs)}")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def compile_checks(folder, compiler, flags):
    includes = "".join(f'#include "checks/{name}.h"\n' for name in LOOPS)
    calls = "".join(f"check_{name}();" for name in LOOPS)
    (folder / "main.cpp").write_text(f"{includes}int main() {{ {calls} }}\n")
    output_of(compiler, *COMMON, *flags, f"-I{HERE}", "-c", "main.cpp", cwd=folder)
    return folder / "main.o"


def compile_loops(folder, compiler, flags):
    # Precompiled, since it takes a second to read.
    intrinsics = folder / "intrinsics.h"
    intrinsics.write_text("#if defined(__SSE2__)\n#include <immintrin.h>\n#endif\n")
    output_of(compiler, *COMMON, *flags, "-x", "c++-header", intrinsics)
    objects = [folder / f"{name}.o" for name in LOOPS]
    for source, target in zip(LOOPS.values(), objects, strict=True):
        output_of(compiler, "-include", intrinsics, *COMMON, *flags, "-c", source, "-o", target)
    return objects


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The checks are scalar, so one build of them serves every instruction set."""
    require("c++")
    checks = compile_checks(tmp_path_factory.mktemp("checks"), "c++", SANITIZERS)

    def build(*flags):
        folder = tmp_path_factory.mktemp("loops")
        loops = compile_loops(folder, "c++", [*SANITIZERS, *flags])
        output_of("c++", *SANITIZERS, checks, *loops, "-o", folder / "check")
        return folder / "check"

    return build


@pytest.mark.other_isas
@on_x86
def test_sse2(sanitized):
    assert output_of(sanitized()) == "sse2"


@pytest.mark.skipif("avx2" not in CPU, reason="needs AVX2")
def test_avx2(sanitized):
    assert output_of(sanitized("-mavx2", "-mfma", "-mf16c")) == "avx2"


@pytest.mark.other_isas
@pytest.mark.skipif("avx2" not in CPU, reason="needs AVX2")
def test_avx512_with_and_without_bfloat16_dots(sanitized):
    real = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    emulated = ["-mavx2", "-Wno-psabi", "-include", HERE / "avx512_on_avx2.h"]
    flags = real if "avx512vl" in CPU else emulated
    if "avx512_bf16" not in CPU:
        flags += ["-include", HERE / "bfloat16_dots.h"]
    check = sanitized(*flags, "-mfma", "-mf16c", "-DOPFUSE_AVX512", "-DOPFUSE_HAS_BFLOAT16_DOTS")
    assert output_of(check) == "avx512"
    assert output_of(check, env={**os.environ, "BFLOAT16_DOTS": "1"}) == "avx512"


@pytest.mark.other_isas
def test_neon(tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    require(compiler, "qemu-aarch64")
    objects = compile_checks(tmp_path, compiler, []), *compile_loops(tmp_path, compiler, [])
    output_of(compiler, "-static", *objects, "-o", tmp_path / "check")
    assert output_of("qemu-aarch64", tmp_path / "check") == "neon"


def test_no_code_of_one_instruction_set_can_run_on_another(tmp_path):
    """A build may export only its table, and may run nothing when the library loads."""
    require("c++", "nm")
    # Unoptimised, every inline function that is used gets a copy that the linker could share.
    for built in compile_loops(tmp_path, "c++", ["-O0", "-fno-exceptions"]):
        [exported] = output_of("nm", "--extern-only", "--defined-only", built).splitlines()
        assert "compiled_loops" in exported
        assert "_GLOBAL__sub_I" not in output_of("nm", built)


@on_x86
def test_the_baseline_can_be_forced():
    code = "from opfuse.runtime.library import instruction_set; print(instruction_set())"
    assert python("-c", code, env={**os.environ, "OPFUSE_ISA": "sse2"}).stdout.strip() == "sse2"


@pytest.mark.skipif(not CPU, reason="needs /proc/cpuinfo")
@pytest.mark.parametrize("limit", ["", "avx512"])
def test_bfloat16_dots_are_used_on_amd_unless_limited(limit):
    code = "from opfuse.runtime.library import uses_bfloat16_dots; print(uses_bfloat16_dots())"
    wanted = "AuthenticAMD" in CPU and "avx512_bf16" in CPU and not limit
    assert python("-c", code, env={**os.environ, "OPFUSE_ISA": limit}).stdout.strip() == str(wanted)
