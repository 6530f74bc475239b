"""Fits a model and a session's options to a back end."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Any

import onnx
import onnx_ir as ir

from opfuse import plugins
from opfuse.core import bodies, graphs, io
from opfuse.core.inference import infer
from opfuse.core.io.loading import DATA_FILES
from opfuse.core.operator import DOMAIN, DOMAIN_VERSION, OPERATORS, fused_nodes
from opfuse.runtime import bridge, library, policy
from opfuse.runtime.readiness import PLAIN_DOMAIN


def _has_kernels(options: Any) -> bool:
    """The library leaves this mark on options that it is registered with."""
    try:
        return bool(options.get_session_config_entry(f"{DOMAIN}.registered"))
    except RuntimeError:
        return False


def _run_as_functions(model: ir.Model, op_types: Collection[str]) -> bool:
    """Move these operators to where there are no kernels, and no overloads, which older ONNX Runtimes ignore."""
    keys = [key for key in model.functions if key[0] == DOMAIN and key[1] in op_types]
    for node in (node for root in graphs.roots(model) for node in graphs.all_nodes(root)) if keys else ():
        if node.op_identifier() in keys:
            node.domain, node.op_type, node.overload = PLAIN_DOMAIN, f"{node.op_type}_{node.overload}", ""
    for function in map(model.functions.pop, keys):
        function.domain, function.name, function.overload = (
            PLAIN_DOMAIN,
            f"{function.name}_{function.overload}",
            "",
        )
        model.functions[function.identifier()] = function
        model.opset_imports[PLAIN_DOMAIN] = DOMAIN_VERSION
    return bool(keys)


def _prepare(model: ir.Model, backend: str, options: Any) -> bool:
    """Fit the model and the options to a back end, and say whether that changed the model."""
    if DOMAIN not in model.opset_imports:
        return False
    plugins.load_installed()
    # A node whose plugin is not loaded runs as in a stock session.
    changed = _run_as_functions(model, {key[1] for key in model.functions} - OPERATORS.keys())
    infer(model)
    changed |= policy.expand_where_faster(model) > 0
    nodes = fused_nodes(model.graph)
    if backend == "native":
        options.register_custom_ops_library(library.library_path())
        nodes = [fused for fused in nodes if not fused.operator.built_in]
    in_python = [fused for fused in nodes if backend == "python" or fused.operator.body is None]
    if backend == "portable" and (in_python or _has_kernels(options)):
        bodies.expand(model)  # a registered kernel would win over the function
    elif in_python:
        bridge.route_to_python(model, in_python)
        options.register_custom_ops_library(bridge.library_path())
    if in_python or any(
        fused.node.graph is None or fused.node.op_identifier() not in model.functions for fused in nodes
    ):
        bodies.attach_functions(model)
        changed = True
    return (
        _run_as_functions(model, {fused.operator.name for fused in nodes if fused.node.overload}) or changed
    )


@contextlib.contextmanager
def prepared(source: io.ModelSource, backend: str, options: Any) -> Iterator[str | bytes]:
    """What to hand to ONNX Runtime."""
    model = io.load(source)
    changed = _prepare(model, backend, options)
    # ONNX Runtime refuses data that a link leads out of the folder, as in a Hugging Face cache.
    is_linked = any(file.path.is_symlink() for file in model.meta[DATA_FILES])
    if changed or is_linked or isinstance(source, onnx.ModelProto) or io.is_text(source):
        with io.serialize(model).loadable() as loadable:
            del model
            yield loadable
    else:
        del model
        yield source if isinstance(source, bytes) else os.fspath(source)
