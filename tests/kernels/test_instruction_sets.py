"""Builds check_routines.cpp for each instruction set: natively under sanitizers, and for Arm under qemu."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from support import python

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "custom_ops" / "kernels"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CPU = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


def check(folder, compiler, flags, launcher=()):
    if not all(map(shutil.which, [compiler, *launcher])):
        pytest.skip(f"needs {' and '.join([compiler, *launcher])}")
    sources = (
        HERE / "check_routines.cpp",
        KERNELS / "simd" / "routines.cpp",
        KERNELS / "simd" / "dispatch.cpp",
    )
    common = ["-std=c++17", "-O1", "-ffp-contract=off", "-DOPFUSE_TABLE=kBaseline", f"-I{KERNELS}"]
    subprocess.run([compiler, *common, *flags, *sources, "-o", folder / "check"], check=True)
    done = subprocess.run([*launcher, folder / "check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@on_x86
def test_sse2(tmp_path):
    assert check(tmp_path, "c++", SANITIZERS) == "sse2"


@pytest.mark.skipif("avx2" not in CPU, reason="needs AVX2")
def test_avx2(tmp_path):
    assert check(tmp_path, "c++", [*SANITIZERS, "-mavx2", "-mfma", "-mf16c"]) == "avx2"


@pytest.mark.skipif("avx2" not in CPU, reason="needs AVX2")
def test_avx512(tmp_path):
    real = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    emulated = ["-mavx2", "-Wno-psabi", "-include", HERE / "avx512_on_avx2.h"]
    flags = real if "avx512vl" in CPU else emulated
    assert check(tmp_path, "c++", [*SANITIZERS, *flags, "-mfma", "-mf16c", "-DOPFUSE_AVX512"]) == "avx512"


def test_neon(tmp_path):
    assert check(tmp_path, "aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64"]) == "neon"


@on_x86
def test_the_baseline_can_be_forced():
    code = "from opfuse.runtime.library import instruction_set; print(instruction_set())"
    assert python("-c", code, env={**os.environ, "OPFUSE_ISA": "sse2"}).stdout.strip() == "sse2"
