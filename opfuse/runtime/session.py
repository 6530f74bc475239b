"""An ONNX Runtime session that runs fused nodes on one of opfuse's back ends."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from opfuse.errors import OpfuseError, did_you_mean
from opfuse.runtime import library, readiness

if TYPE_CHECKING:
    from opfuse.core import io

BACKENDS = ("native", "python", "portable")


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

    def _load_as_it_is(self, load: Callable[[object], None]) -> bool:
        if self.backend != "native" or not readiness.is_ready(self._source):
            return False
        self._options.register_custom_ops_library(library.library_path())
        with contextlib.suppress(Exception):  # the long way round mends the fault or names it
            load(os.fspath(self._source) if isinstance(self._source, os.PathLike) else self._source)
            return True
        return False

    def _open(self, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> None:
        if not providers and not getattr(self._options, "has_providers", bool)():
            providers = ["CPUExecutionProvider"]
        load = functools.partial(
            super().__init__,
            sess_options=self._options,
            providers=providers,
            provider_options=provider_options,
            **self._keywords,
        )
        if not self._load_as_it_is(load):
            from opfuse.runtime.preparation import prepared

            with prepared(self._source, self.backend, self._options) as loadable:
                load(loadable)
        if any(each.type == "tensor(bfloat16)" for each in (*self.get_inputs(), *self.get_outputs())):
            from opfuse.runtime import bfloat16

            # Set here rather than overridden, so that other models pay nothing per run.
            self.run = functools.partial(bfloat16.run, self)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        # ONNX Runtime would reopen a temporary file that is gone.
        self._open(providers, provider_options)
