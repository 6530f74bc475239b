"""What inference has proven about a value. The file's own declarations stay on the value, untouched."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy.typing as npt
import onnx
import onnx_ir as ir

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape

Array: TypeAlias = npt.NDArray[Any]

FLOAT32 = ir.DataType.FLOAT
FLOAT16 = ir.DataType.FLOAT16
BFLOAT16 = ir.DataType.BFLOAT16
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
UINT8 = ir.DataType.UINT8
BOOL = ir.DataType.BOOL
FLOAT_TYPES = (FLOAT32, FLOAT16, BFLOAT16)
LABEL_TYPES = (INT64, INT32)
# Every floating-point type. To look one up here is many times faster than to ask it.
FLOATING = frozenset(each for each in ir.DataType if each.is_floating_point())

# Tensors up to this size are evaluated during inference, since they may hold shapes.
MAX_TRACKED_ELEMENTS = 64

_KEY = "opfuse.facts"


@dataclass(frozen=True, slots=True, eq=False)
class Facts:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # The contents of a small tensor. An array of dtype object holds symbolic dimensions.
    elements: Array | None = None
    # Whether the value is the same in every run.
    constant: bool = False
    # The type of a sequence, map or optional, which only ONNX's own inference looks into.
    container: onnx.TypeProto | None = None

    @staticmethod
    def of_array(array: Array) -> Facts:
        try:
            return Facts(ir.DataType.from_numpy(array.dtype), array.shape)
        except TypeError:
            return Facts(ir.DataType.UNDEFINED, array.shape)

    @staticmethod
    def of_tensor(tensor: ir.TensorProtocol) -> Facts:
        small = tensor.size <= MAX_TRACKED_ELEMENTS and tensor.dtype != ir.DataType.STRING
        return Facts(
            tensor.dtype, tuple(tensor.shape.numpy()), tensor.numpy() if small else None, constant=True
        )

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def contradicts(self, other: Facts) -> bool:
        """Whether the dtypes or the shapes differ in every run."""
        dtypes_differ = self.dtype != other.dtype and None not in (self.dtype, other.dtype)
        return dtypes_differ or not dims.may_equal(self.shape, other.shape)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{dims.describe(self.shape)}"


UNKNOWN = Facts()


def facts_of(value: ir.Value) -> Facts:
    # Nothing is called more often, and `value.meta.get` is three more calls in Python.
    store = value._metadata
    facts: Facts = UNKNOWN if store is None else store.data.get(_KEY, UNKNOWN)
    return facts


def set_facts(value: ir.Value, facts: Facts) -> None:
    value.meta.data[_KEY] = facts


def shape_of(value: ir.Value) -> Shape | None:
    return facts_of(value).shape


def known_shape(value: ir.Value) -> Shape:
    """The shape of a value whose rank the caller has already established."""
    shape = shape_of(value)
    assert shape is not None, f"the rank of {value.name} was not checked"
    return shape


def dtype_of(value: ir.Value) -> ir.DataType | None:
    return facts_of(value).dtype


@functools.cache
def dtype_name(dtype: ir.DataType | None) -> str:
    if dtype is None:
        return "unknown"
    return {FLOAT32: "float32", ir.DataType.DOUBLE: "float64"}.get(dtype, dtype.name.lower())
