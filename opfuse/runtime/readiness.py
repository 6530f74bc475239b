"""Opens an unfused or marked model without importing onnx, which alone costs about a second.

The marks only choose between a node's kernel and its own function, which is what a stock session would run.
"""

import contextlib
import json
import mmap
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

from google.protobuf.message import DecodeError

from opfuse.core import wire
from opfuse.core.io import protos
from opfuse.core.io.schema import FunctionProto, ModelProto, NodeProto
from opfuse.core.operators import ownership
from opfuse.runtime import handover, library, softmax
from opfuse.runtime.handover import Loadable

# Keys of the model's metadata. READY: no fused node would be faster expanded, except those in PLAIN.
READY = "opfuse.ready_for_cpu"
# A JSON list of the outputs of the nodes that are faster as their functions.
PLAIN = "opfuse.plain_on_cpu"
# No kernel is registered here, so ONNX Runtime inlines the function before it optimises.
PLAIN_DOMAIN = "ai.opfuse.plain"

_DOMAIN, _VERSION = "ai.opfuse", 1
# In a model that it saves, ONNX Runtime lists every domain that the process has registered, at this version.
_ONLY_LISTED = 1000
_DECLARED_BY_US = "opfuse.declared"


@contextlib.contextmanager
def _contents(source: Any) -> Iterator[wire.Buffer]:
    """Empty unless the source is bytes or a file that holds some."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(source) and os.path.getsize(source):
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data
    else:
        yield source if isinstance(source, bytes) else b""


def is_ort_format(source: object) -> bool:
    with contextlib.suppress(OSError), _contents(source) as data:
        return data[4:8] == b"ORTM"
    return False


def run_as_functions(model: ModelProto, is_chosen: Callable[[NodeProto], bool]) -> bool:
    """Move fused nodes to where there are no kernels, and say whether there were any.

    An overload becomes part of the name, since older ONNX Runtimes ignore it.
    """
    functions = {(each.name, each.overload): each for each in model.functions if each.domain == _DOMAIN}
    moved: dict[str, FunctionProto] = {}
    still_called = set()
    for node in protos.nodes(model):
        if node.domain != _DOMAIN:
            continue
        function = functions.get((node.op_type, node.overload))
        if function is not None and is_chosen(node):
            node.domain, node.op_type, node.overload = PLAIN_DOMAIN, f"{node.op_type}_{node.overload}", ""
            moved[node.op_type] = function
        else:
            still_called.add(node.op_type)
    if not moved:
        return False
    for name, function in moved.items():
        copy = model.functions.add()
        copy.CopyFrom(function)
        copy.domain, copy.name, copy.overload = PLAIN_DOMAIN, name, ""
    for (name, _), function in functions.items():
        if name not in still_called:
            model.functions.remove(function)
    for imports in model.opset_import, *(each.opset_import for each in model.functions):
        domains = {each.domain for each in imports}
        if _DOMAIN in domains and PLAIN_DOMAIN not in domains:
            imports.add(domain=PLAIN_DOMAIN, version=_VERSION)
    return True


def plugins_operators(model: ModelProto) -> set[str]:
    """The names whose functions are a plugin's. The library may have a kernel of the same name."""
    functions = (each for each in model.functions if each.domain == _DOMAIN)
    return {each.name for each in functions if not ownership.is_built_in(each.name, each.attribute)}


def unfit_for_stock(model: ModelProto, options: Any) -> set[str]:
    """The operators that ONNX Runtime would not run as their functions, unless their nodes are moved."""
    # The library marks the options that it is registered with. Its kernels would win over the functions.
    has_kernels = bool(handover.config_entry(options, f"{_DOMAIN}.registered"))
    return {
        each.name for each in model.functions if each.domain == _DOMAIN and (has_kernels or each.overload)
    }


def _forget_shapes(model: ModelProto, names: Collection[str]) -> None:
    """ONNX Runtime picks its fusions by the shapes that it sees, and must pick the original's."""
    for graph in protos.graphs_under(model.graph):
        for index, info in reversed(list(enumerate(graph.value_info))):
            if info.name in names and any(each.key == _DECLARED_BY_US for each in info.metadata_props):
                del graph.value_info[index]


def header_of(source: object) -> ModelProto:
    """The model without its graph. Empty unless the source is a binary model, as a path or bytes."""
    with contextlib.suppress(OSError, wire.WireError, DecodeError), _contents(source) as data:
        return ModelProto.FromString(wire.without_graph(data))
    return ModelProto()


def is_unfused(header: ModelProto) -> bool:
    imports = header.opset_import
    return bool(imports) and all(each.domain != _DOMAIN or each.version == _ONLY_LISTED for each in imports)


def is_ready(header: ModelProto) -> bool:
    versions = [each.version for each in header.opset_import if each.domain == _DOMAIN]
    return versions == [_VERSION] and any(each.key == READY for each in header.metadata_props)


def fit(source: object, header: ModelProto, options: Any, uses_kernels: bool) -> Loadable:
    """What to hand to ONNX Runtime for a model that is ready."""
    metadata = {each.key: each.value for each in header.metadata_props}
    plain = set(json.loads(metadata.get(PLAIN, "[]")))
    if uses_kernels:
        options.register_custom_ops_library(library.library_path())
    unfit = plugins_operators(header) if uses_kernels else unfit_for_stock(header, options)
    has_softmax = uses_kernels and softmax.may_merge(header)
    if not plain and not unfit and not has_softmax:
        return Loadable(source)
    with _contents(source) as data:
        model = ModelProto.FromString(data if isinstance(data, bytes) else wire.without_weights(data))
    run_as_functions(model, lambda node: node.op_type in unfit or not plain.isdisjoint(node.output))
    _forget_shapes(model, plain)
    merged = has_softmax and softmax.merge(model)
    return handover.pack(model, source, options) if plain or unfit or merged else Loadable(source)
