"""Rotary position embedding: each pair (a, b) of a row becomes (a cos - b sin, b cos + a sin)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import dims, graphs
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import known_shape, shape_of
from opfuse.core.patterns import Match, Pattern, Var, op, through, views
from opfuse.core.patterns.settings import setting
from opfuse.core.rules import Declined, Replacement, decline_unless_float, rule, surviving_reader, without
from opfuse.custom_ops.rotary_position_embedding import HALF, INTERLEAVED, ROTARY
from opfuse.passes.support import lanes

_STEPS_TO_X = 8
# Larger than an attention's pattern, so that a Transpose has moved by the time that rule could take it in.
_SIZE = 32
_OTHER_TURN = Declined("the pairs (a, b) are not halves or neighbours that turn into (-b, a)")


@dataclass(frozen=True)
class _Site:
    x: ir.Value
    mode: int


def _pairs(width: int, mode: int) -> tuple[list[int], list[int]]:
    """The lanes of each pair's first element, and those of its second."""
    every = list(range(1, width + 1))
    return (every[: width // 2], every[width // 2 :]) if mode == HALF else (every[::2], every[1::2])


def _turned(width: int, mode: int) -> list[int]:
    found = {}
    for first, second in zip(*_pairs(width, mode), strict=False):
        found[first], found[second] = -second, first
    return [found[lane] for lane in sorted(found)]


def _way_back(part: ir.Value) -> Iterator[ir.Value]:
    return itertools.islice(views.trail(part, lanes.earlier), _STEPS_TO_X)


def _way_to(x: ir.Value, part: ir.Value) -> Iterator[ir.Value]:
    return itertools.takewhile(lambda each: each is not x, _way_back(part))


def _whole_site(match: Match) -> _Site | Declined | None:
    x, sign = match["x"], -1 if "subtracted" in match else 1
    found = [sign * lane for lane in lanes.lanes_of(match["turned"], x) or ()]
    if (
        not found
        or len(found) != known_shape(x)[-1]
        or all(abs(lane) == own for own, lane in enumerate(found, 1))
    ):
        return None
    modes = [mode for mode in (HALF, INTERLEAVED) if found == _turned(len(found), mode)]
    return _Site(x, modes[0]) if modes else _OTHER_TURN


def _site_of_halves(match: Match) -> _Site | Declined | None:
    shape = shape_of(match.result)
    x = next((each for each in _way_back(match["a"]) if shape_of(each) == shape), None)
    if x is None or not shape or not isinstance(shape[-1], int) or shape[-1] == 0:
        return None
    pairs = lanes.lanes_of(match["a"], x), lanes.lanes_of(match["b"], x)
    if None in pairs:
        return None
    mode = INTERLEAVED if "stacked" in match else HALF
    return _Site(x, mode) if pairs == _pairs(shape[-1], mode) else _OTHER_TURN


def _is_stack(value: ir.Value) -> bool:
    node = graphs.producer(value, "Concat")
    return node is not None and [(shape_of(each) or ())[-1:] for each in node.inputs if each] == [(1,), (1,)]


def _has_two_parts(value: ir.Value) -> bool:
    node = graphs.producer(value, "Concat")
    return node is not None and len(node.inputs) == 2


def _joined(first: Pattern, second: Pattern) -> Pattern:
    """The two side by side, or interleaved: stacked on a new last axis, which is then merged."""
    stack = op.Concat(through(views.reshaped, first), through(views.reshaped, second), axis=-1)
    stacked = through(views.reshaped, stack.only(_is_stack).named("stacked"))
    return op.Concat(first, second, axis=-1).only(_has_two_parts) | op.Reshape(stacked) | op.Flatten(stacked)


_A, _B, _COS, _SIN = Var("a"), Var("b"), Var("cos"), Var("sin")
_PRODUCTS = (Var("x") * _COS).named("first"), (Var("turned") * _SIN).named("second")
_WHOLE = _PRODUCTS[0] + _PRODUCTS[1] | (_PRODUCTS[0] - _PRODUCTS[1]).named("subtracted")
_HALVES = _joined((_A * _COS - _B * _SIN).named("first"), (_B * _COS + _A * _SIN).named("second"))
PATTERN = (
    _WHOLE.having("site", _whole_site, _SIZE)
    | _HALVES.having("site", _site_of_halves)
    | op.RotaryEmbedding(Var("x"), _COS, _SIN).named("standard")
)


def _with_shape(b: Builder, table: ir.Value, shape: Shape) -> ir.Value:
    """The table with axes of size 1 added or moved, in as few nodes as will do."""
    for source in views.trail(table, views.reshaped):
        if shape_of(source) is not None and (added := _added_axes(known_shape(source), shape)) is not None:
            return b.unsqueeze(source, added)
    bare = b.squeeze(table, [axis for axis, size in enumerate(known_shape(table)) if size == 1])
    return b.unsqueeze(bare, [axis for axis, size in enumerate(shape) if size == 1])


def _added_axes(own: Shape, wanted: Shape) -> list[int] | None:
    """Where axes of size 1 turn one shape into the other, if they do."""
    added: list[int] = []
    for axis, size in enumerate(wanted):
        if own[axis - len(added) :][:1] != (size,):
            added.append(axis)
    fits = len(own) + len(added) == len(wanted) and all(wanted[axis] == 1 for axis in added)
    return added if fits else None


def _doubled(b: Builder, table: ir.Value, mode: int) -> ir.Value:
    """A table with one entry for each pair, as one with an entry for each element."""
    *leading, half = known_shape(table)
    last, kept = len(leading), [0] * len(leading)
    twice = b.Concat(table, table, axis=last)
    if mode == HALF:
        return twice
    assert isinstance(half, int)
    # ONNX Runtime transposes many times faster than it gathers or stacks single numbers.
    pairs = b.Transpose(b.Reshape(twice, b.constant([*kept, 2, half])), perm=[*range(last), last + 1, last])
    return b.Reshape(pairs, b.constant([*kept, 2 * half]))


def _table_shape(full: Shape, cos: ir.Value, sin: ir.Value) -> Shape | Declined:
    """The shape of both tables, in the rank of the one that they are broadcast to."""
    if declined := decline_unless_float(cos, "cos") or decline_unless_float(sin, "sin"):
        return declined
    shape, other = ((1,) * (len(full) - len(known_shape(each))) + known_shape(each) for each in (cos, sin))
    if shape != other:
        return Declined(f"cos has shape {dims.describe(shape)}, and sin is not proven to have the same")
    stretches = len(shape) == len(full) and all(
        own in (1, size) for own, size in zip(shape, full, strict=True)
    )
    if not stretches or shape[-1] != full[-1]:
        return Declined(
            f"cos and sin have shape {dims.describe(shape)}, which is not proven to fit {dims.describe(full)}",
            "give equal sizes one name in the model's inputs, or fix them with --dim",
        )
    return shape


def _transpose_to_delay(x: ir.Value, result: ir.Value, table: Shape) -> ir.Node | None:
    """The Transpose that gives x, if the rotation can go before it without moving any entry of the tables.

    An attention that follows then takes it in.
    """
    copies = list(views.trail(x, views.copied))
    node = graphs.producer(copies[-1], "Transpose")
    if node is None or shape_of(graphs.operand(node, 0)) is None:
        return None
    order = views.permutation(node)
    varying = [source for source, size in zip(order, table, strict=True) if size != 1]
    can_move = order[-1] == len(order) - 1 and varying == sorted(varying)
    return node if can_move and not surviving_reader(copies, [result], ignore_shapes=True) else None


def _rotate(
    match: Match, b: Builder, site: _Site, tables: list[ir.Value], shape: Shape, delayed: ir.Node | None
) -> Replacement | Declined:
    """The tables take `shape`, which has x's rank, and its width or half of that."""
    x, is_half_width = site.x, shape[-1] != known_shape(site.x)[-1]
    if delayed:
        order = views.permutation(delayed)
        x, shape = graphs.operand(delayed, 0), tuple(shape[order.index(axis)] for axis in range(len(order)))
    tables = [_with_shape(b, each, shape) for each in tables]
    if is_half_width:
        tables = [_doubled(b, each, site.mode) for each in tables]
    [y] = b.fused(ROTARY, x, *tables, mode=site.mode)
    replacement = {match.result: b.replay(delayed, y) if delayed else y}
    steps = [match[name] for name in ("first", "second", "turned", "stacked") if name in match]
    parts = [each for name in ("turned", "a", "b") if name in match for each in _way_to(site.x, match[name])]
    copies = list(views.trail(site.x, views.copied)) if delayed else []
    reason = "a step of the rotation is also {}, so it would be computed twice"
    return without(steps, reason, replacement, Ruler(b, x), [*parts, *copies])


def _fuse_standard(match: Match, b: Builder) -> Replacement | Declined:
    """Opset 23's node is one kernel already. On a CPU, ours pays if an attention can take in x's Transpose."""
    node, x = match.root, match["x"]
    positions, shape = graphs.optional_operand(node, 3), known_shape(x)
    width = shape[3] if len(shape) == 4 else None
    if not isinstance(width, int) or width == 0 or setting(node, "rotary_embedding_dim") not in (0, width):
        return Declined(
            "only a RotaryEmbedding of whole heads in [batch, heads, sequence, size] is taken over"
        )
    tables = [b.Gather(each, positions) if positions else each for each in (match["cos"], match["sin"])]
    table = _table_shape((shape[0], shape[2], width // 2), *tables)
    if isinstance(table, Declined):
        return table
    table = (table[0], 1, *table[1:])
    delayed = _transpose_to_delay(x, match.result, table)
    if delayed is None and not b.for_chip:
        return Declined("RotaryEmbedding is one kernel already, and no Transpose before it could be saved")
    return _rotate(match, b, _Site(x, setting(node, "interleaved")), tables, table, delayed)


@rule("rotary", PATTERN)
def fuse_rotary(match: Match, b: Builder) -> Replacement | Declined:
    """A rotation of halves or of neighbours by tables of cos and sin becomes RotaryPositionEmbedding."""
    if "standard" in match:
        return decline_unless_float(match["x"], "x") or _fuse_standard(match, b)
    site: _Site | Declined = match.found["site"]
    if isinstance(site, Declined):
        return site
    if declined := decline_unless_float(site.x, "x"):
        return declined
    tables = [match["cos"], match["sin"]]
    shape = _table_shape(known_shape(match["turned" if "turned" in match else "a"]), *tables)
    if isinstance(shape, Declined):
        return shape
    return _rotate(match, b, site, tables, shape, _transpose_to_delay(site.x, match.result, shape))
