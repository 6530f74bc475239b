"""Reads a model's graph to fit it, and a session's options, to a back end.

External tensors stay references, since the options may supply them and cannot be asked which.
"""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opfuse import plugins
from opfuse.core import io, wire
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import MAX_TRACKED_ELEMENTS, Array
from opfuse.core.inference import infer
from opfuse.core.io import loading, protos, validity
from opfuse.core.io.saving import MIN_EXTERNAL_BYTES
from opfuse.core.operators.operator import DOMAIN, OPERATORS, fused_nodes
from opfuse.core.rules import bodies
from opfuse.errors import OpfuseError
from opfuse.runtime import bridge, handover, library, policy, readiness, softmax
from opfuse.runtime.handover import Loadable


def _read(file: Path, offset: int, length: int) -> bytes:
    data = b""
    if file.is_file():
        with file.open("rb") as opened:
            opened.seek(offset)
            data = opened.read(length)
    if len(data) != length:
        raise OpfuseError(f"the external data '{file.name}' is missing or too short; copy it again")
    return data


class _Reference(ir.ExternalTensor):
    """Reads its data from `file`, which may be a link, and serialises as the reference that it came from."""

    __slots__ = ("file",)

    def __init__(self, tensor: ir.ExternalTensor, file: Path) -> None:
        place = tensor.location, tensor.offset, tensor.length
        super().__init__(*place, tensor.dtype, shape=tensor.shape, name=tensor.name or "")
        self.file = file

    def numpy(self) -> Array:
        data = _read(self.file, self.offset or 0, self.nbytes)
        proto = onnx.TensorProto(data_type=self.dtype, dims=self.shape.numpy(), raw_data=data)
        return onnx.numpy_helper.to_array(proto)


def _fit_graph(model: ir.Model, backend: str, options: Any, uses_kernels: bool) -> bool:
    """Says whether that changed the model."""
    infer(model)
    changed = policy.expand_where_faster(model) > 0
    if uses_kernels:
        changed |= policy.use_elementwise_kernel(model) > 0
    nodes = fused_nodes(model.graph)
    if uses_kernels:
        options.register_custom_ops_library(library.library_path())
        nodes = [fused for fused in nodes if not fused.operator.has_kernel]
    in_python = [fused for fused in nodes if backend == "python" or fused.operator.body is None]
    if in_python and backend == "portable":
        bodies.expand(model)  # refuses the operator that has no body
    elif in_python:
        bridge.route_to_python(model, in_python, options)
    if in_python or any(fused.node.op_identifier() not in model.functions for fused in nodes):
        bodies.attach_functions(model)
        return True
    return changed


class Preparation:
    def __init__(self, source: io.ModelSource, options: Any) -> None:
        self._source, self._options = source, options
        with loading.naming(source):
            self._proto = loading.parse(source)
            # The file at each location of external data.
            self._files = {
                name: handover.file_at(name, source, options)
                for name in map(protos.location, filter(protos.is_external, protos.tensors(self._proto)))
            }
        self._absent = [name for name, file in self._files.items() if not os.path.isfile(file)]

    def _deserialized(self) -> ir.Model:
        def readable(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if isinstance(tensor, ir.ExternalTensor):
                return _Reference(tensor, self._files[str(tensor.location)])
            return tensor

        with loading.naming(self._source):
            model = loading.deserialize(self._proto)
        for root in graphs.roots(model):
            for graph in graphs.graphs_within(root):
                graphs.map_tensors(graph, readable)
        return model

    def _list_supplied_weights_as_inputs(self) -> None:
        """Inference reads small weights, which may hold shapes, unless a feed can override them."""
        graph = self._proto.graph
        inputs = {each.name for each in graph.input}
        for each in graph.initializer:
            is_small = math.prod(each.dims) <= MAX_TRACKED_ELEMENTS
            is_supplied = protos.is_external(each) and protos.location(each) in self._absent
            if is_small and is_supplied and each.name not in inputs:
                graph.input.append(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))

    def _fit(self, backend: str, uses_kernels: bool) -> bool:
        """Says whether that changed the model."""
        if not any(node.domain == DOMAIN for node in protos.nodes(self._proto)):
            return False
        plugins.load_installed()
        # A node runs as in a stock session unless the record of its name has the same author as its function.
        of_plugins = readiness.plugins_operators(self._proto)
        known = {name for name, operator in OPERATORS.items() if operator.built_in != (name in of_plugins)}
        changed = readiness.run_as_functions(self._proto, lambda node: node.op_type not in known)
        input_count = len(self._proto.graph.input)
        self._list_supplied_weights_as_inputs()
        model = self._deserialized()
        changed |= _fit_graph(model, backend, self._options, uses_kernels)
        self._proto = io.serialize(model).skeleton
        del self._proto.graph.input[input_count:]
        unfit = readiness.unfit_for_stock(self._proto, self._options)
        if uses_kernels:
            unfit = {name for name in unfit if not OPERATORS[name].has_kernel}
        changed |= readiness.run_as_functions(self._proto, lambda node: node.op_type in unfit)
        if uses_kernels:
            changed |= softmax.merge(self._proto)
        return changed

    def _read_small_tensors(self) -> None:
        for tensor in filter(protos.is_external, protos.tensors(self._proto)):
            size, place = validity.byte_size(tensor), protos.external_entries(tensor)
            if size < MIN_EXTERNAL_BYTES:
                file = self._files[protos.location(tensor)]
                protos.make_inline(tensor, _read(file, int(place.get("offset") or 0), size))

    def _packed(self) -> Loadable:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        return handover.pack(proto, self._source, self._options)

    def load(self, load: Callable[[Loadable], None], backend: str, uses_kernels: bool) -> None:
        source = self._source
        changed = self._fit(backend, uses_kernels)
        is_binary = not isinstance(source, onnx.ModelProto) and not io.is_text(source)
        has_data_files = bool(self._files.keys() - {wire.OWN_FILE})
        try:
            load(Loadable(source) if is_binary and not changed and not has_data_files else self._packed())
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            # An absent file that the error does not mention is one that the options supply.
            is_supplied = self._absent and not any(Path(name).name in str(error) for name in self._absent)
            if "ShapeInferenceError" in str(error) and has_data_files and not self._absent:
                self._read_small_tensors()  # its shape inference cannot read external data
                return load(self._packed())
            if not is_supplied and not handover.chosen_folder(self._options):
                io.load(source)  # says better what is wrong with a data file
            raise
