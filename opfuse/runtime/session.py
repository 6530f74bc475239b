"""An ONNX Runtime session that runs fused nodes on one of opfuse's back ends."""

import contextlib
import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort

import opfuse.custom_ops  # noqa: F401  (registers the operators)
from opfuse.core import bodies, io
from opfuse.core.inference import infer
from opfuse.core.io.loading import DATA_FILES
from opfuse.core.operator import DOMAIN, fused_nodes
from opfuse.errors import OpfuseError, did_you_mean
from opfuse.runtime import bfloat16, bridge, library, policy

BACKENDS = ("native", "python", "portable")


def _usable(backend: str) -> str:
    if backend not in BACKENDS:
        choices = ", ".join(BACKENDS)
        raise OpfuseError(f"there is no back end '{backend}'{did_you_mean(backend, BACKENDS)}; use {choices}")
    if backend == "native" and library.find("kernels") is None:
        warnings.warn(library.PORTABLE_NOTICE, stacklevel=3)
        return "portable"
    return backend


def _has_kernels(options: Any) -> bool:
    """The library leaves this mark on options that it is registered with."""
    try:
        return bool(options.get_session_config_entry(f"{DOMAIN}.registered"))
    except RuntimeError:
        return False


def _prepare(model: ir.Model, backend: str, options: Any) -> bool:
    """Fit the model and the options to a back end, and say whether that changed the model."""
    if DOMAIN not in model.opset_imports:
        return False
    infer(model)
    changed = policy.expand_where_faster(model) > 0
    nodes = fused_nodes(model.graph)
    if backend == "native":
        options.register_custom_ops_library(library.library_path())
        return changed
    if backend == "python":
        bridge.route_to_python(model, nodes)
        options.register_custom_ops_library(bridge.library_path())
    elif _has_kernels(options):
        bodies.expand(model)  # a registered kernel would win over the function
    elif all(fused.node.op_identifier() in model.functions for fused in nodes):
        return changed
    bodies.attach_functions(model)
    return True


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

    def _open(self, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> None:
        model = io.load(self._source)
        with contextlib.ExitStack() as stack:
            changed = _prepare(model, self.backend, self._options)
            # ONNX Runtime refuses data that a link leads out of the folder, as in a Hugging Face cache.
            is_linked = any(file.path.is_symlink() for file in model.meta[DATA_FILES])
            if changed or is_linked or isinstance(self._source, onnx.ModelProto) or io.is_text(self._source):
                loadable = stack.enter_context(io.serialize(model).loadable())
            else:
                loadable = self._source if isinstance(self._source, bytes) else os.fspath(self._source)
            del model
            if not providers and not getattr(self._options, "has_providers", bool)():
                providers = ["CPUExecutionProvider"]
            super().__init__(loadable, self._options, providers, provider_options, **self._keywords)
        if bfloat16.is_on_the_interface(self):
            # Set here rather than overridden, so that other models pay nothing per run.
            self.run = functools.partial(bfloat16.run, self)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        # ONNX Runtime would reopen a temporary file that is gone.
        self._open(providers, provider_options)
