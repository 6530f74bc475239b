"""An ONNX Runtime session that runs fused nodes on one of opfuse's back ends."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from opfuse.errors import OpfuseError, did_you_mean
from opfuse.runtime import library, readiness, traits

if TYPE_CHECKING:
    from opfuse.core import io

BACKENDS = ("native", "python", "portable")
_CPU = ["CPUExecutionProvider"]
# The Azure provider only adds operators that call a service.
_NOT_ACCELERATORS = {*_CPU, "AzureExecutionProvider"}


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
        self._source, self._options, self._keywords = (
            path_or_bytes,
            sess_options or ort.SessionOptions(),
            kwargs,
        )
        self._open(providers, provider_options)

    def _load_ort_format(self, load: Callable[[object], None]) -> None:
        """Such a file has no functions, and opfuse cannot edit it."""
        if self._chosen_backend == "native":
            self._options.register_custom_ops_library(library.library_path())
        try:
            load(self._source)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if self._chosen_backend == "native" or "ai.opfuse" not in str(error):
                raise
            name = "the model" if isinstance(self._source, bytes) else self._source
            raise OpfuseError(
                f"{name}: fused nodes in the .ort format run only on the native back end; "
                "use that, or the .onnx file that it was made from"
            ) from error

    def _load_if_ready(self, load: Callable[[object], None]) -> bool:
        with readiness.ready(self._source) as loadable:
            if loadable is not None:
                self._options.register_custom_ops_library(library.library_path())
                with contextlib.suppress(Exception):  # the long way round mends the fault or names it
                    load(loadable)
                    return True
        return False

    def _load_prepared(self, load: Callable[[object], None], backend: str, has_accelerator: bool) -> None:
        from opfuse.runtime.preparation import Preparation

        Preparation(self._source, backend, self._options, has_accelerator).load(load)

    def _load(self, load: Callable[[object], None], has_accelerator: bool) -> None:
        options, backend = self._options, self._chosen_backend
        if traits.holds(traits.is_ort_format, self._source):
            return self._load_ort_format(load)
        # The kernels run on the CPU, so each would copy its operands off the device and back.
        self.backend = "portable" if backend == "native" and has_accelerator else backend
        is_unfused = traits.holds(traits.is_unfused, self._source)
        if options.optimized_model_filepath:
            if is_unfused or self.backend == "portable":
                return self._load_prepared(load, backend, has_accelerator)
            # ONNX Runtime saves a node that has a kernel without its function, so one load only saves.
            with _overridden(options, "enable_profiling", False):
                self._load_prepared(load, "portable", has_accelerator)
            with _overridden(options, "optimized_model_filepath", ""):
                return self._load(load, has_accelerator)
        if is_unfused:
            with contextlib.suppress(Exception):  # the long way round mends the fault or names it
                return load(self._source)
        elif self.backend == "native" and self._load_if_ready(load):
            return None
        return self._load_prepared(load, backend, has_accelerator)

    def _open(self, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> None:
        if not providers and not getattr(self._options, "has_providers", bool)():
            providers = _CPU
        load = functools.partial(
            super().__init__,
            sess_options=self._options,
            providers=providers,
            provider_options=provider_options,
            **self._keywords,
        )
        expected = _has_accelerator(providers)
        self._load(load, expected)
        # An accelerator may fail to start, or come with the options.
        actual = not _NOT_ACCELERATORS.issuperset(self.get_providers())
        if actual != expected and self._chosen_backend == "native":
            self._load(load, actual)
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
        # ONNX Runtime would reopen a temporary file that is gone.
        may_fall_back: bool = self._enable_fallback
        self._open(providers, provider_options)
        if not may_fall_back:
            self.disable_fallback()
