"""Builds limits.cpp for this processor. Each function returns a job to time."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

import numpy as np

from opfuse.core.graph.facts import Array

Job = Callable[[], object]


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"
        subprocess.run(
            ["c++", *flags, Path(__file__).with_suffix(".cpp"), "-o", f"{folder}/limits.so"], check=True
        )
        return ctypes.CDLL(f"{folder}/limits.so")


def copy(array: Array, threads: int) -> Job:
    target, routine = np.empty_like(array), _library().copy
    return lambda: routine(
        c_void_p(target.ctypes.data), c_void_p(array.ctypes.data), c_int64(array.nbytes), threads
    )


def read(array: Array, threads: int) -> Job:
    return functools.partial(_library().scan, c_void_p(array.ctypes.data), c_int64(array.nbytes), threads)


def multiply_add(operations: int, threads: int) -> Job:
    return functools.partial(_library().multiply_add, c_int64(operations), threads, c_float(0.5))
