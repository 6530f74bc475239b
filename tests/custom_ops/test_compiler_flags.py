"""A user's CXXFLAGS reach the loops of every instruction set."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

CUSTOM_OPS = Path(__file__).parents[2] / "custom_ops"


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("c++"), reason="needs c++ for x86-64")
def test_narrower_loops_compile_where_the_flags_allow_avx512():
    flags = ["-std=c++17", "-march=skylake-avx512", "-DOPFUSE_INSTRUCTION_SET=kBaseline", f"-I{CUSTOM_OPS}"]
    subprocess.run(["c++", "-fsyntax-only", *flags, CUSTOM_OPS / "attention/loops.cpp"], check=True)
