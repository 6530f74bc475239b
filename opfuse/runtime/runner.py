"""Runs a model for opfuse's own tools: quietly, by name, with every failure an OpfuseError."""

import contextlib
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnxruntime as ort

from opfuse.core import io
from opfuse.errors import OpfuseError
from opfuse.runtime.handover import FOLDER_SETTING
from opfuse.runtime.session import InferenceSession

_FATAL_ONLY = 4


class RunError(OpfuseError):
    """ONNX Runtime could not load or run a model."""


class UnfinishedError(RunError):
    """A run was stopped because its time was up."""


@contextlib.contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except OpfuseError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
        raise RunError(f"ONNX Runtime cannot {action}: {message}") from error


def quiet_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # An idle session's threads would otherwise spin, and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class Runner:
    def __init__(
        self, model: io.ModelSource, backend: str = "native", threads: int = 0, data_folder: str = ""
    ) -> None:
        options = quiet_options(threads)
        if data_folder:
            options.add_session_config_entry(FOLDER_SETTING, data_folder)
        with translated("load the model"):
            self.session = InferenceSession(model, options, backend)
        self._names = [output.name for output in self.session.get_outputs()]

    @staticmethod
    def of(model: io.Serialized, backend: str = "native", threads: int = 0) -> "Runner":
        with model.in_place() as (loadable, folder):
            return Runner(loadable, backend, threads, folder)

    def __call__(self, inputs: Mapping[str, Any], options: Any = None) -> dict[str, Any]:
        try:
            with translated("run the model"):
                return dict(zip(self._names, self.session.run(None, inputs, options), strict=True))
        except RunError as error:
            raise RunError(f"{self._clashing_sizes(inputs)}{error}") from error

    def run(self, inputs: Mapping[str, Any], seconds: float | None = None) -> dict[str, Any]:
        """Like a call, but a signal such as Ctrl-C stops it, and so does the end of `seconds`."""
        options = ort.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        # Python handles signals only in its main thread, and only while that is not inside ONNX Runtime.
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(self, inputs, options).result(seconds)
            except TimeoutError:
                raise UnfinishedError(f"It was still running after {seconds:.0f} s") from None
            finally:
                options.terminate = True

    def _clashing_sizes(self, inputs: Mapping[str, Any]) -> str:
        """A model may allow two sizes under one name, so this only helps to explain a failure."""
        seen: dict[str, tuple[str, int]] = {}
        for each in self.session.get_inputs():
            for dim, size in zip(each.shape, getattr(inputs.get(each.name), "shape", ()), strict=False):
                if isinstance(dim, str) and seen.setdefault(dim, (each.name, size))[1] != size:
                    other, known = seen[dim]
                    return f"The dimension '{dim}' is {size} in the input '{each.name}' but {known} in '{other}'. "
        return ""


def interleaved_seconds(jobs: Mapping[str, Callable[[], object]], seconds: float = 1.0) -> dict[str, float]:
    """Each job's median time. They take turns, so that a busy machine slows all of them alike."""
    for job in jobs.values():
        job()
    times: dict[str, list[float]] = {name: [] for name in jobs}
    order = random.Random(0)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times.values())) < 5:
        # What ran just before decides what is in the cache, so the order changes too.
        for name, job in order.sample(list(jobs.items()), len(jobs)):
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}
