"""An ONNX Runtime session that runs fused nodes on one of opfuse's back ends."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from opfuse.errors import OpfuseError, did_you_mean
from opfuse.runtime import library, readiness

if TYPE_CHECKING:
    from opfuse.core import io

BACKENDS = ("native", "python", "portable")
_CPU = ["CPUExecutionProvider"]


def _usable(backend: str) -> str:
    if backend not in BACKENDS:
        choices = ", ".join(BACKENDS)
        raise OpfuseError(f"there is no back end '{backend}'{did_you_mean(backend, BACKENDS)}; use {choices}")
    if backend == "native" and library.find("kernels") is None:
        warnings.warn(library.PORTABLE_NOTICE, stacklevel=3)
        return "portable"
    return backend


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
        self.backend = _usable(backend)
        self._source, self._options, self._keywords = (
            path_or_bytes,
            sess_options or ort.SessionOptions(),
            kwargs,
        )
        self._open(providers, provider_options)

    def _load_if_ready(self, load: Callable[[object], None]) -> bool:
        if self.backend != "native":
            return False
        with readiness.ready(self._source) as loadable:
            if loadable is not None:
                self._options.register_custom_ops_library(library.library_path())
                with contextlib.suppress(Exception):  # the long way round mends the fault or names it
                    load(loadable)
                    return True
        return False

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
        if not self._load_if_ready(load):
            from opfuse.runtime.preparation import prepared

            with prepared(self._source, self.backend, self._options) as loadable:
                load(loadable)
        inputs, outputs = super().get_inputs(), super().get_outputs()
        self._has_bfloat16 = any(each.type == "tensor(bfloat16)" for each in (*inputs, *outputs))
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
        self._open(providers, provider_options)
