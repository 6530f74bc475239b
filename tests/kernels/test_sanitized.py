"""Runs the operators' tests again, on a kernel library that is built with AddressSanitizer and UBSan."""

import os
import subprocess
from pathlib import Path

import pytest

from support import python

ROOT = Path(__file__).parents[2]


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.sanitized
def test_odd_sizes_and_illegal_shapes(tmp_path):
    flags = "-DCMAKE_CXX_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    # The same checks as calls, which compile in half the time.
    flags += " --param=asan-instrumentation-with-call-threshold=0"
    output_of("cmake", "-S", ROOT, "-B", tmp_path, flags)
    output_of("cmake", "--build", tmp_path, "--parallel", "2", "--target", "opfuse_kernels")
    [library] = tmp_path.rglob("libopfuse_kernels.so")
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(
            output_of("c++", f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++")
        ),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",  # Python and ONNX Runtime trip both
    }
    selection = ROOT / "tests" / "custom_ops", "-k", "native or library or thread"
    done = python("-m", "pytest", "-q", "-s", f"--kernels={library}", *selection, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
