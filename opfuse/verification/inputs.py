"""Inputs for a model that came without any."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from opfuse.core.graph import dims, graphs
from opfuse.core.graph.facts import Array, Facts, dtype_of, facts_of, shape_of
from opfuse.core.inference import interface
from opfuse.core.operators.examples import random_array
from opfuse.errors import OpfuseError
from opfuse.runtime.memory import available_bytes
from opfuse.verification.comparison import typical_size
from opfuse.verification.integers import LABELLED_LOSSES, IntegerUse, integer_use

Feed: TypeAlias = Mapping[str, Any]

_WORDS = "a", "the", "Word", "naïve", "42"
_SEQUENCE_LENGTH = 2
# How PyTorch's dynamo exporter names the size of a slice: "seq - 1".
_SHIFTED_NAME = re.compile(r"(\w+) ([+-]) ([0-9]{1,3})")
# Small enough for an epsilon to show, and large enough for a limit such as ReLU6's.
_FACTORS = 2.0**-8, 8.0


@dataclass(frozen=True)
class Trial:
    size: int
    # Whether integers cover their range. If not, they are 0 or 1.
    spanning: bool = False
    # Whether each dimension gets a size of its own.
    uneven: bool = False
    # Whether a formula over unknown sizes is one size itself. Inside a model, such sizes are often equal.
    flat: bool = False
    # How far uneven sizes lie apart. At 1, a sequence that is shifted by a token is as long as the batch.
    step: int = 1


# Tried in turn, until two sizes work. Convolutional networks need the larger ones.
TRIALS = (
    Trial(2, spanning=True, uneven=True),
    Trial(5, spanning=True, uneven=True, step=2),
    Trial(2, spanning=True),
    Trial(5, spanning=True),
    Trial(2),
    Trial(5),
    Trial(32),
    Trial(64),
    Trial(224),
    Trial(3, flat=True),
)


def _tied_sizes(nodes: Iterable[ir.Node]) -> Iterator[tuple[dims.Dim, dims.Dim]]:
    """Sizes that ONNX says are equal, though ONNX Runtime accepts a loss with fewer labels than rows."""
    for node in nodes:
        if graphs.is_op(node, *LABELLED_LOSSES):
            scores, labels = shape_of(graphs.operand(node, 0)), shape_of(graphs.operand(node, 1))
            if scores and labels:
                yield from zip([scores[0], *scores[2:]], labels, strict=False)


def _is_float(array: Any) -> bool:
    dtype = Facts.of_array(array).dtype if isinstance(array, np.ndarray) else None
    return dtype is not None and dtype.is_floating_point()


class _Sizes:
    """The size of each dynamic dimension in one trial."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._chosen: dict[dims.Dim, int] = {}

    def of(self, shape: dims.Shape) -> list[int]:
        if self._trial.flat:
            shape = tuple(self._trial.size if dims.is_unknown(dim) else dim for dim in shape)
        return [
            max(dims.evaluate(dim, functools.partial(self._choose, axis)), 0)
            for axis, dim in enumerate(shape)
        ]

    def _choose(self, axis: int, dim: dims.Dim) -> int:
        if shifted := _SHIFTED_NAME.fullmatch(dims.name_of(dim) or ""):
            base = self._choose(axis, dims.named(shifted[1]))
            return self._chosen.setdefault(dim, base + int(shifted[2] + shifted[3]))
        size = self._trial.size
        if self._trial.uneven:
            size += len(self._chosen) % 3 * self._trial.step
        if axis == 0 and self._trial.size > 5:
            size = 2  # a batch stays small
        return self._chosen.setdefault(dim, size)

    def tie(self, pairs: Iterable[tuple[dims.Dim, dims.Dim]]) -> None:
        """Make each pair equal by changing a chosen size, or refuse the trial."""
        for left, right in pairs:
            try:
                sizes = [dims.evaluate(dim, self._chosen.__getitem__) for dim in (left, right)]
            except KeyError:
                continue  # it does not follow from the inputs' sizes
            if right in self._chosen:
                self._chosen[right] = sizes[0]
            elif left in self._chosen:
                self._chosen[left] = sizes[1]
            elif sizes[0] != sizes[1]:
                raise OpfuseError("a loss has other rows than labels")


class Inputs:
    """Makes feeds for these values, which `nodes` read. `twins` are their versions in the other model."""

    def __init__(
        self, values: Sequence[ir.Value], nodes: Iterable[ir.Node] = (), twins: Iterable[ir.Value] = ()
    ) -> None:
        self._values = values
        self._ties = list(_tied_sizes(nodes))
        twin_named = {twin.name: twin for twin in twins}
        self._uses: dict[str, IntegerUse] = {}
        for value in values:
            dtype = dtype_of(value)
            if dtype is not None and dtype.is_integer():
                self._uses[f"{value.name}"] = integer_use([value, twin_named.get(value.name, value)])

    def generate(self, trial: Trial, seed: int = 0) -> dict[str, Any]:
        """A random array for each value, by its facts, or a list of them for a sequence."""
        random, sizes = np.random.default_rng(seed), _Sizes(trial)
        tensors = {value: interface.tensor_facts(value, facts_of(value)) for value in self._values}
        for facts in tensors.values():
            sizes.of(facts.shape or ())
        sizes.tie(self._ties)
        feed: dict[str, Any] = {}
        for value, facts in tensors.items():
            name = f"{value.name}"
            if facts.dtype is None or facts.shape is None:
                raise OpfuseError(f"'{name}' is not a tensor of known rank, so no input can be made for it")
            make = functools.partial(self._array, name, facts.dtype, sizes.of(facts.shape), trial, random)
            feed[name] = [make() for _ in range(_SEQUENCE_LENGTH)] if interface.is_sequence(value) else make()
        return feed

    def _array(
        self, name: str, dtype: ir.DataType, shape: Sequence[int], trial: Trial, random: np.random.Generator
    ) -> Array:
        if np.prod(shape, dtype=float) * 16 > available_bytes():
            raise OpfuseError(f"'{name}' is too large for memory")
        if dtype.is_string():
            return np.asarray(random.choice(_WORDS, shape)).astype(object)
        if trial.spanning and name in self._uses:
            count = min(self._uses[name].count, int(dtype.max))
            return np.asarray(random.integers(0, count, shape)).astype(dtype.numpy())
        if dtype.is_floating_point() and np.prod(shape) == 1:
            # A lone number is often a speed or a temperature, which must stay away from 0.
            return np.full(shape, random.choice([-1, 1]) * random.uniform(0.5, 1.5), dtype.numpy())
        return random_array(random, dtype, shape)

    def variations(self, feed: Feed) -> Iterator[Feed]:
        """Feeds of the same sizes that reach what random numbers would miss. A model may refuse any of them."""
        floats = {name: array for name, array in feed.items() if _is_float(array)}
        if floats:
            yield {**feed, **{name: np.asarray(np.abs(array)) for name, array in floats.items()}}
        if wide := {name: array for name, array in floats.items() if array.itemsize >= 4 and array.size > 1}:
            for factor in _FACTORS:
                yield {**feed, **{name: np.asarray(array * factor) for name, array in wide.items()}}
        for value in self._values:
            name = f"{value.name}"
            if interface.is_optional(value):
                yield {key: array for key, array in feed.items() if key != name}
            elif dtype_of(value) == ir.DataType.BOOL:
                yield {**feed, name: np.asarray(~feed[name])}
        for name, use in self._uses.items():
            limits = np.iinfo(feed[name].dtype)
            for edge in use.edges:
                if limits.min <= edge <= limits.max:
                    changed = feed[name].copy()
                    changed.flat[::-2] = edge  # from the end, since a shift drops the first label
                    yield {**feed, name: changed}


def generate(values: Sequence[ir.Value], trial: Trial, seed: int = 0) -> dict[str, Any]:
    return Inputs(values).generate(trial, seed)


def with_other_weights(model: ir.Model, feed: Feed) -> Iterator[Feed]:
    """Feeds that override the weights that a model also lists as inputs."""
    random = np.random.default_rng(0)
    defaults = {
        f"{value.name}": value.const_value.numpy()
        for value in model.graph.inputs
        if value.const_value is not None and value.name not in feed
    }

    def moved(array: Array) -> Array:
        # Signs stay, since a variance must not turn negative.
        start = np.where(array == 0, typical_size(array) or 0.1, array.astype(np.float32))
        return np.asarray(start * (0.5 + random.random(array.shape, np.float32))).astype(array.dtype)

    if floats := {name: moved(array) for name, array in defaults.items() if _is_float(array)}:
        yield {**feed, **floats}
    # One at a time, since many are shapes or axes that a model needs as they are.
    for name, array in defaults.items():
        if array.dtype.kind == "b":
            yield {**feed, name: np.asarray(~array)}
        elif array.dtype.kind in "iu":
            yield {**feed, name: np.asarray(np.where(array > 0, array - 1, array + 1))}
