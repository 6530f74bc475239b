"""One call of a kernel on tensors: for real, or as a node of a model that is being exported."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from opfuse.core.graph import dims
from opfuse.core.graph.facts import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT8, Array, Facts
from opfuse.core.operators.operator import DOMAIN, DOMAIN_VERSION, Operator
from opfuse.errors import OpfuseError
from opfuse.runtime import direct

_DTYPES = {
    **{
        FLOAT32: torch.float32,
        FLOAT16: torch.float16,
        BFLOAT16: torch.bfloat16,
        ir.DataType.DOUBLE: torch.float64,
    },
    **{INT32: torch.int32, INT64: torch.int64, UINT8: torch.uint8, BOOL: torch.bool},
}
_ONNX_DTYPES = {theirs: ours for ours, theirs in _DTYPES.items()}


def as_array(tensor: torch.Tensor) -> Array:
    """A view of the tensor's own memory, unless that is not contiguous. Keep it no longer than one call.

    `Tensor.numpy` would forbid resizing the storage for good, and FSDP frees a weight by resizing it.
    """
    dtype = _ONNX_DTYPES[tensor.dtype].numpy()
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    if tensor.untyped_storage().nbytes() <= last * tensor.itemsize:
        raise OpfuseError(f"the storage of a tensor of shape {list(tensor.shape)} has been freed or shrunk")
    tensor = tensor.detach().resolve_neg().contiguous()
    layout = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,), "typestr": "|u1", "version": 3}
    memory = SimpleNamespace(__array_interface__=layout, owner=tensor)
    return np.asarray(memory).view(dtype).reshape(tensor.shape)


def _facts(tensor: torch.Tensor | None) -> Facts | None:
    if tensor is None:
        return None
    shape = tuple(size if isinstance(size, int) else dims.unknown() for size in tensor.shape)
    return Facts(_ONNX_DTYPES.get(tensor.dtype, ir.DataType.UNDEFINED), shape)


def check(operator: Operator, *inputs: torch.Tensor | None, **attributes: Any) -> list[Facts]:
    with operator.named_in_refusals():
        return operator.check(list(map(_facts, inputs)), attributes)


def run(
    operator: Operator, *inputs: torch.Tensor | None, skip: Collection[int] = (), **attributes: Any
) -> list[Any]:
    """The outputs, with None for those to skip."""
    outputs = [
        None
        if index in skip
        else torch.empty(facts.shape, dtype=_DTYPES[facts.dtype or FLOAT32], device="cpu")
        for index, facts in enumerate(check(operator, *inputs, **attributes))
    ]
    read, written = (
        [None if each is None else as_array(each) for each in side] for side in (inputs, outputs)
    )
    direct.run_into(operator, read, written, operator.complete(attributes), torch.get_num_threads())
    return outputs


class _TracedNode(torch.autograd.Function):  # type: ignore[misc]
    """For the TorchScript exporter, which runs the model as it traces."""

    @staticmethod
    def forward(context: Any, call: Any, *inputs: torch.Tensor | None) -> tuple[Any, ...]:
        operator, attributes, _ = call
        state = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # or sizes would be tensors
        try:
            outputs = run(operator, *inputs, **attributes)
        finally:
            torch._C._set_tracing_state(state)
        return tuple(each.clone() for each in outputs)  # the tracer must see them being made

    @staticmethod
    def symbolic(graph: Any, call: Any, *inputs: Any) -> Any:
        operator, attributes, results = call
        absent = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
        settings = {
            f"{name}_{'f' if isinstance(value, float) else 'i'}": value for name, value in attributes.items()
        }
        operands = [absent if each is None else each for each in inputs]
        made = graph.op(f"{DOMAIN}::{operator.name}", *operands, **settings, outputs=len(results))
        for value, (dtype, shape) in zip(made if len(results) > 1 else [made], results, strict=True):
            value.setType(inputs[0].type().with_dtype(dtype).with_sizes([None] * len(shape)))
        return made


def export(
    operator: Operator,
    inputs: Sequence[torch.Tensor | None],
    results: Sequence[tuple[torch.dtype, Sequence[Any]]],
    **attributes: Any,
) -> Sequence[torch.Tensor]:
    """The outputs of an `ai.opfuse` node, which have these dtypes and shapes."""
    complete = {
        name: int(v) if isinstance(v, bool) else v for name, v in operator.complete(attributes).items()
    }
    inputs = list(inputs)
    while inputs[-1] is None:
        inputs.pop()
    outputs: Sequence[torch.Tensor]
    if torch.jit.is_tracing():
        outputs = _TracedNode.apply((operator, complete, results), *inputs)
    else:
        check(operator, *inputs, **attributes)
        dtypes, shapes = zip(*results, strict=True)
        name = f"{DOMAIN}::{operator.name}"
        outputs = torch.onnx.ops.symbolic_multi_out(
            name, inputs, complete, dtypes=dtypes, shapes=shapes, version=DOMAIN_VERSION
        )
    return outputs
