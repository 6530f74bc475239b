"""An ONNX Runtime session that runs fused nodes on one of opfuse's back ends."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from opfuse.errors import OpfuseError, did_you_mean
from opfuse.runtime import handover, library, readiness
from opfuse.runtime.handover import Loadable

if TYPE_CHECKING:
    from opfuse.core import io

BACKENDS = ("native", "python", "portable")
_CPU = ["CPUExecutionProvider"]
# The Azure provider only adds operators that call a service.
_NOT_ACCELERATORS = {*_CPU, "AzureExecutionProvider"}
# Opening a session changes its options for a while, and other threads may share them.
_locks: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()
# The libraries know options by their address, so a copy keeps its original alive, or a later copy could pose as it.
_originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _usable(backend: str) -> str:
    if backend not in BACKENDS:
        choices = ", ".join(BACKENDS)
        raise OpfuseError(f"there is no back end '{backend}'{did_you_mean(backend, BACKENDS)}; use {choices}")
    if backend == "native" and library.find("kernels") is None:
        warnings.warn(library.PORTABLE_NOTICE, stacklevel=3)
        return "portable"
    return backend


def _has_accelerator(providers: Sequence[Any] | None) -> bool:
    """Whether one of the providers is installed and takes nodes off the CPU provider."""
    names = [each[0] if isinstance(each, tuple) and each else each for each in providers or ()]
    return any(name in names for name in set(ort.get_available_providers()) - _NOT_ACCELERATORS)


@contextlib.contextmanager
def _overridden(options: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(options, name)
    setattr(options, name, value)
    try:
        yield
    finally:
        setattr(options, name, before)


def _version(source: object) -> tuple[int, ...] | None:
    """Changes when the source is a file that is replaced or written to."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return None
    status = os.stat(source)
    return status.st_ino, status.st_size, status.st_mtime_ns


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession` with a `backend` argument: native, python or portable.

    It also takes an `onnx.ModelProto`, and bfloat16 arrays. `session.backend` is the back end in use.
    """

    def __init__(
        self,
        path_or_bytes: io.ModelSource,
        sess_options: Any = None,
        backend: str | Sequence[Any] | None = "native",
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(backend, str):  # ONNX Runtime's own third and fourth arguments
            if backend is not None:
                providers, provider_options = backend, providers or provider_options
            backend = "native"
        self.backend = self._chosen_backend = _usable(backend)
        self._source = path_or_bytes
        self._options = sess_options or ort.SessionOptions()
        self._keywords = kwargs
        self._open(providers, provider_options)

    def _hand_over(self, loadable: Loadable) -> None:
        with handover.directed(loadable, self._options) as model:
            super().__init__(model, self._options, *self._asked_providers, **self._keywords)
        # The session has its own copy of the options, which callers may use again.
        copy = self.get_session_options()
        handover.set_folder(copy, handover.chosen_folder(self._options))
        _originals[copy] = self._options
        if loadable.model is not self._source:
            self._model_bytes = None  # kept only for ONNX Runtime's own `set_providers`

    def _load_ort_format(self) -> None:
        """Such a file has no functions, and opfuse cannot edit it."""
        if self._chosen_backend == "native":
            self._options.register_custom_ops_library(library.library_path())
        try:
            self._hand_over(Loadable(self._source))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if self._chosen_backend == "native" or "ai.opfuse" not in str(error):
                raise
            name = "the model" if isinstance(self._source, bytes) else self._source
            raise OpfuseError(
                f"{name}: fused nodes in the .ort format run only on the native back end; "
                "use that, or the .onnx file that it was made from"
            ) from error

    def _load_on(self, backend: str, uses_kernels: bool) -> None:
        source, options = self._source, self._options
        header = readiness.header_of(source)
        if handover.chosen_folder(options) and not handover.HAS_FOLDER_SETTING:
            header.Clear()  # so the graph is read, and its locations are rewritten
        with contextlib.suppress(Exception):  # reading the graph mends the fault or names it
            if readiness.is_unfused(header):
                return self._hand_over(Loadable(source))
            if readiness.is_ready(header) and backend != "python":
                return self._hand_over(readiness.fit(source, header, options, uses_kernels))
        from opfuse.runtime.preparation import Preparation

        return Preparation(source, options).load(self._hand_over, backend, uses_kernels)

    def _load(self, has_accelerator: bool) -> None:
        options, backend = self._options, self._chosen_backend
        if readiness.is_ort_format(self._source):
            return self._load_ort_format()
        # The kernels run on the CPU, so each would copy its operands off the device and back.
        self.backend = "portable" if backend == "native" and has_accelerator else backend
        uses_kernels = self.backend == "native"
        saves = options.optimized_model_filepath and self.backend != "portable"
        if not saves or readiness.is_unfused(readiness.header_of(self._source)):
            return self._load_on(backend, uses_kernels)
        # ONNX Runtime saves a node that has a kernel without its function, so one load only saves.
        with _overridden(options, "enable_profiling", False):
            self._load_on("portable", uses_kernels=False)
        with _overridden(options, "optimized_model_filepath", ""):
            return self._load_on(backend, uses_kernels)

    def _open(self, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> None:
        if not providers and not getattr(self._options, "has_providers", bool)():
            providers = _CPU
        self._asked_providers = providers, provider_options
        expected, version = _has_accelerator(providers), _version(self._source)
        with _locks.setdefault(self._options, threading.Lock()):
            self._load(expected)
            # An accelerator may fail to start, or come with the options.
            actual = not _NOT_ACCELERATORS.issuperset(self.get_providers())
            if actual != expected and self._chosen_backend == "native":
                self._load(actual)
        if _version(self._source) != version:  # one file's graph may have got another's weights
            raise OpfuseError(f"{self._source!s} changed while it was being opened; open it again")
        inputs, outputs = super().get_inputs(), super().get_outputs()
        values = (*inputs, *outputs, *super().get_overridable_initializers())
        self._has_bfloat16 = any("bfloat16" in each.type for each in values)
        is_plain = not self._has_bfloat16 and super().get_providers() == _CPU and hasattr(self, "_sess")
        self._plain_inputs = {each.name for each in inputs} if is_plain else None
        self._output_names = [each.name for each in outputs]

    def run(self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None) -> Any:
        """The outputs with these names, or all of them, for a dict of input arrays."""
        # ONNX Runtime's checks for other devices take as long as a small kernel does.
        if type(input_feed) is dict and input_feed.keys() == self._plain_inputs:
            return self._sess.run(output_names or self._output_names, input_feed, run_options)
        if self._has_bfloat16:
            from opfuse.runtime import bfloat16

            return bfloat16.run(self, output_names, input_feed, run_options)
        return super().run(output_names, input_feed, run_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        # ONNX Runtime would reopen the graph as it was fitted to the old providers.
        may_fall_back: bool = self._enable_fallback
        self._open(providers, provider_options)
        if not may_fall_back:
            self.disable_fallback()
