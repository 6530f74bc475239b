"""Finds the compiled libraries. An install without a C++ compiler has none."""

import ctypes
import functools
import importlib.resources
from pathlib import Path

from opfuse.errors import OpfuseError

REINSTALL_HINT = "install GCC or Clang, then reinstall opfuse"
PORTABLE_NOTICE = (
    "opfuse was installed without its kernel library, so it uses the portable back end, which gives "
    f"the same results without the speed. For the native one, {REINSTALL_HINT}."
)


@functools.cache
def find(name: str) -> Path | None:
    for suffix in (".so", ".dylib", ".dll"):
        file = importlib.resources.files("opfuse") / "lib" / f"libopfuse_{name}{suffix}"
        if file.is_file():
            return Path(str(file))
    return None


def library_path() -> str:
    """The native kernel library, for `SessionOptions.register_custom_ops_library` in any language."""
    path = find("kernels")
    if path is None:
        raise OpfuseError(f"opfuse was installed without its kernel library; {REINSTALL_HINT}")
    return str(path)


def instruction_set() -> str:
    """The instruction set that the kernels chose on this machine."""
    function = ctypes.CDLL(library_path()).opfuse_instruction_set
    function.restype = ctypes.c_char_p
    return str(function().decode())


def uses_bfloat16_dots() -> bool:
    """Whether the kernels add the processor's bfloat16 dot products to that instruction set."""
    return bool(ctypes.CDLL(library_path()).opfuse_uses_bfloat16_dots())
