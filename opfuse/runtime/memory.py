"""How much memory there is, and how much a process takes to load a model and run it."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from opfuse import plugins
from opfuse.core.graph.facts import Array
from opfuse.runtime.runner import RunError

# It imports only what a user's program would, so that the baseline does not pay for opfuse.
_PROGRAM = """
import importlib, pickle, sys
import onnxruntime

path, package, threads, inputs, plugins = pickle.load(sys.stdin.buffer)
for plugin in plugins:
    importlib.import_module(package).load_plugin(plugin)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = threads, 4
session = importlib.import_module(package).InferenceSession(path, options, providers=["CPUExecutionProvider"])
for _ in range(2):  # the second run is the first to use a planned block of memory
    session.run(None, inputs)
if sys.platform == "linux":  # getrusage would include the parent's peak
    print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
else:
    try:
        import resource
    except ImportError:  # as on Windows
        print(0)
    else:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def available_bytes() -> int:
    """The memory that is free or can be freed, within any container's limit."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
        with contextlib.suppress(OSError, ValueError):
            return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return free
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize


def peak_bytes(
    model: os.PathLike[str], inputs: Mapping[str, Array], threads: int = 0, stock: bool = False
) -> int:
    """The peak resident size of a fresh process, on opfuse's session or on a `stock` one. 0 if unknown."""
    package, files = ("onnxruntime", []) if stock else ("opfuse", plugins.loaded_files())
    job = os.fspath(model), package, threads, dict(inputs), files
    done = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM], input=pickle.dumps(job), capture_output=True
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"{model}: the process that measures memory failed: {last_words or done.returncode}")
    return int(done.stdout.split()[-1])
