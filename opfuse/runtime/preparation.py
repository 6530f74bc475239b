"""Fits a model and a session's options to a back end."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opfuse import plugins
from opfuse.core import io
from opfuse.core.graph import graphs
from opfuse.core.inference import infer
from opfuse.core.io.loading import DATA_FILES
from opfuse.core.operators.operator import DOMAIN, DOMAIN_VERSION, OPERATORS, fused_nodes
from opfuse.core.rules import bodies
from opfuse.runtime import bridge, library, policy
from opfuse.runtime.readiness import PLAIN_DOMAIN
from opfuse.runtime.references import FOLDER_SETTING, Referring, config_entry

Loader = Callable[[object], None]


def _run_as_functions(model: ir.Model, op_types: Collection[str]) -> bool:
    """Move these operators to where there are no kernels, and no overloads, which older ONNX Runtimes ignore."""
    keys = [key for key in model.functions if key[0] == DOMAIN and key[1] in op_types]
    for root in graphs.roots(model) if keys else ():
        for node in graphs.all_nodes(root):
            if node.op_identifier() in keys:
                node.domain, node.op_type, node.overload = PLAIN_DOMAIN, f"{node.op_type}_{node.overload}", ""
                root.opset_imports[PLAIN_DOMAIN] = DOMAIN_VERSION
    for function in map(model.functions.pop, keys):
        function.domain, function.name, function.overload = (
            PLAIN_DOMAIN,
            f"{function.name}_{function.overload}",
            "",
        )
        model.functions[function.identifier()] = function
        model.opset_imports[PLAIN_DOMAIN] = DOMAIN_VERSION
    return bool(keys)


def _prepare(model: ir.Model, backend: str, options: Any, has_accelerator: bool) -> bool:
    """Fit the model and the options to a back end, and say whether that changed the model."""
    if DOMAIN not in model.opset_imports:
        return False
    plugins.load_installed()
    # A node whose plugin is not loaded runs as in a stock session.
    changed = _run_as_functions(model, {key[1] for key in model.functions} - OPERATORS.keys())
    infer(model)
    changed |= policy.expand_where_faster(model) > 0
    nodes = fused_nodes(model.graph)
    uses_kernels = backend == "native" and not has_accelerator
    if uses_kernels:
        options.register_custom_ops_library(library.library_path())
        nodes = [fused for fused in nodes if not fused.operator.built_in]
    in_python = [fused for fused in nodes if backend == "python" or fused.operator.body is None]
    if in_python and backend == "portable":
        bodies.expand(model)  # refuses the operator that has no body
    elif in_python:
        bridge.route_to_python(model, in_python, options)
    if in_python or any(
        fused.node.graph is None or fused.node.op_identifier() not in model.functions for fused in nodes
    ):
        bodies.attach_functions(model)
        changed = True
    # The library marks the options that it is registered with. Its kernels would win over the functions.
    if not uses_kernels and config_entry(options, f"{DOMAIN}.registered"):
        return _run_as_functions(model, OPERATORS) or changed
    return (
        _run_as_functions(model, {fused.operator.name for fused in nodes if fused.node.overload}) or changed
    )


@dataclass(frozen=True)
class Preparation:
    """With an accelerator, the native back end leaves its kernels out."""

    source: io.ModelSource
    backend: str
    options: Any
    has_accelerator: bool

    def _fit(self, model: ir.Model) -> bool:
        """Whether ONNX Runtime needs this model in place of the source."""
        changed = _prepare(model, self.backend, self.options, self.has_accelerator)
        return changed or isinstance(self.source, onnx.ModelProto) or io.is_text(self.source)

    def _load_resolved(self, load: Loader, must_rewrite: bool = False) -> None:
        model = io.load(self.source)
        # ONNX Runtime refuses data that a link leads out of the folder, as in a Hugging Face cache.
        is_linked = any(file.path.is_symlink() for file in model.meta[DATA_FILES])
        if self._fit(model) or is_linked or must_rewrite:
            with io.serialize(model).loadable() as loadable:
                del model
                load(loadable)
        else:
            del model
            load(self.source)

    def load(self, load: Loader) -> None:
        """Call `load` with what to hand to ONNX Runtime."""
        referring = Referring.of(self.source, self.options)
        if referring is None:
            return self._load_resolved(load)
        changed = self._fit(referring.model)
        try:
            with referring.loadable() if changed else contextlib.nullcontext(self.source) as loadable:
                load(loadable)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            # An absent file that the error does not mention is one that the options supply.
            is_lost = any(Path(each).name in str(error) for each in referring.absent)
            if config_entry(self.options, FOLDER_SETTING) or (referring.absent and not is_lost):
                raise
            # Its shape inference cannot read external data, and rewriting moves small tensors inside.
            if "ShapeInferenceError" in str(error):
                return self._load_resolved(load, must_rewrite=True)
            io.load(self.source)  # says better what is wrong with a data file
            raise
