"""The types and shapes that a file declares, and when to believe them."""

import dataclasses
import itertools
from collections.abc import Collection, MutableMapping

import onnx_ir as ir

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Dim
from opfuse.core.graph.facts import UNKNOWN, Facts, facts_of

# Converters write these for any dynamic dimension, so two of them need not be equal.
_PLACEHOLDER_NAMES = {"", "?", "-1", "none", "null", "unk", "unknown", "dynamic"}


def _declared_dim(dim: int | ir.SymbolicDim, handle: str | None) -> Dim:
    if isinstance(dim, int):
        return dim if dim >= 0 else dims.unknown(handle)
    name = dim.value or ""
    return dims.unknown(handle) if name.lower() in _PLACEHOLDER_NAMES else dims.named(name)


def declared(value: ir.Value) -> Facts:
    if value.type is None:
        return UNKNOWN
    if not isinstance(value.type, ir.TensorType):
        return Facts(container=ir.serde.serialize_type(value.type))
    if value.shape is None:
        return Facts(value.dtype)
    is_input = value.is_graph_input()
    sizes = (
        _declared_dim(dim, f"{value.name}[{axis}]" if is_input else None)
        for axis, dim in enumerate(value.shape)
    )
    return Facts(value.dtype, tuple(sizes))


def contradicts(stored: Facts, inferred: Facts) -> bool:
    if None not in (stored.dtype, inferred.dtype) and stored.dtype != inferred.dtype:
        return True
    if stored.shape is None or inferred.shape is None:
        return False
    # A number where the inputs allow any size is left over from an export with static shapes.
    return stored.rank != inferred.rank or any(
        isinstance(claim, int) and claim != dim and not dims.is_unknown(dim)
        for claim, dim in zip(stored.shape, inferred.shape, strict=True)
    )


def _is_gap(dim: Dim) -> bool:
    return dims.is_unknown(dim) and not dims.is_disputed(dim)


def _is_formula(dim: Dim) -> bool:
    """Whether it is plain arithmetic on numbers and named sizes."""
    kind, operands = dims.parts(dim)
    return kind in ("number", "named", "sum", "product", "divide") and all(map(_is_formula, operands))


def with_meanings(stored: Facts, inferred: Facts, meanings: MutableMapping[Dim, Dim]) -> Facts:
    """The declaration, in which a name that was first given to a formula stands for that formula.

    PyTorch declares `width // 14` by a name, but computes it in the targets of its Reshapes.
    """
    if stored.shape is None:
        return stored
    for claim, dim in zip(stored.shape, inferred.shape or stored.shape, strict=True):
        if dims.name_of(claim):
            meanings.setdefault(claim, dim if _is_gap(dim) and _is_formula(dim) else claim)
    return dataclasses.replace(stored, shape=tuple(meanings.get(claim, claim) for claim in stored.shape))


def fill_gaps(inferred: Facts, stored: Facts, inherited: Collection[Dim]) -> Facts:
    """Take from a declaration what inference lacks. Sizes `inherited` from inputs keep their identity."""
    shape = stored.shape if inferred.shape is None else inferred.shape
    if inferred.shape is not None and stored.shape is not None:
        shape = tuple(
            claim if _is_gap(dim) and dim not in inherited and _is_formula(claim) else dim
            for dim, claim in zip(inferred.shape, stored.shape, strict=True)
        )
    return Facts(
        inferred.dtype or stored.dtype,
        shape,
        inferred.elements,
        inferred.constant,
        inferred.container or stored.container,
    )


def declare(value: ir.Value) -> None:
    """Write down what inference knows of a value. A graph's outputs keep the shapes that they declare."""
    facts = facts_of(value)
    if value.type is None and facts.dtype is not None:
        value.type = ir.TensorType(facts.dtype)
    if facts.shape is None or (value.is_graph_output() and value.shape is not None):
        return
    stored = [None] * len(facts.shape) if value.shape is None else list(value.shape)
    value.shape = ir.Shape(
        dim if isinstance(dim, int) else dims.name_of(dim) or claim
        for dim, claim in itertools.zip_longest(facts.shape, stored[: len(facts.shape)])
    )
