"""A head whose logits are computed piece by piece and then joined, by rows or by classes."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building import weights
from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of, facts_of, known_shape, shape_of
from opfuse.core.inference import stored_tensor
from opfuse.core.patterns import Match, Pattern, Var, equality, op, rows, settings
from opfuse.core.rules import Declined, Replacement, rule, without
from opfuse.passes.support.caps import cap_of
from opfuse.passes.support.heads import decline_if_quantised, statistics_of

hidden, weight, bias = Var("hidden"), Var("weight"), Var("bias")
MATMUL = op.MatMul(hidden, weight)
PLAIN = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": Var("transB")}
LINEAR: Pattern = (
    MATMUL + bias | MATMUL | op.Gemm(hidden, weight, bias, **PLAIN) | op.Gemm(hidden, weight, **PLAIN)
)
PIECE = rows("piece", LINEAR)


def _pieces(match: Match) -> list[Match] | None:
    pieces = [PIECE.first(value) for value in graphs.values_read(match.nodes[-1])]
    return [each for each in pieces if each] if all(pieces) else None


def _form(piece: Match) -> object:
    """Equal for pieces that one product can stand for; None for one that is no plain linear layer."""
    made = piece.rows("piece").origin()
    if made.from_end != -1 or facts_of(piece["weight"]).rank != 2 or not shape_of(piece["hidden"]):
        return None
    if known_shape(piece["weight"])[1 - piece.found.get("transB", 0)] != made.classes:
        return None  # the bias widens the product
    if "bias" in piece and shape_of(piece["bias"]) != (made.classes,):
        return None
    return dtype_of(made.value), piece.found.get("transB", 0), "bias" in piece


def _shared(b: Builder, values: Sequence[ir.Value]) -> ir.Value | None:
    """One value for all of these, if they are equal. An exporter may store a weight once for each piece."""
    if all(equality.same(values[0], each) for each in values):
        return values[0]
    first, *others = map(stored_tensor, values)
    if first is not None and all(each is not None and weights.are_equal(first, each) for each in others):
        # Under a new name, since its gradient is no longer that of any one of them.
        return b.stored(weights.reshaped(first, first.shape.numpy()), f"{values[0].name}/shared")
    return None


def _can_follow(b: Builder, match: Match) -> bool:
    steps = match.found["steps"]
    moves = (move for step in steps for move in step.found.get("moves", ()))
    cap = cap_of(moves, dtype_of(match.found["pieces"][0]["hidden"]))
    return (
        cap is not None and not (cap.softcap and b.for_chip) and not any("obstacle" in each for each in steps)
    )


@rule("chunked-head", statistics_of(op.Concat().named("joined")).having("pieces", _pieces, size=2))
def join_pieces(match: Match, b: Builder) -> Replacement | Declined:
    """Products that are joined into a loss's logits become one, which lm-head can then fuse."""
    pieces, joined = match.found["pieces"], match["joined"]
    forms, axis = set(map(_form, pieces)), settings.only_axis(match.nodes[-1], "axis")
    if len(forms) > 1 or None in forms or axis is None:
        return Declined("the joined products are not plain linear layers of one kind")
    if declined := next(filter(None, (decline_if_quantised(each["weight"]) for each in pieces)), None):
        return declined
    is_output = any(value.is_graph_output() for node in match.nodes[1:] for value in node.outputs)
    if is_output or not _can_follow(b, match):
        return Declined(
            "the joined logits are an output, or pass through a node that a fused head cannot take"
        )
    ruler = Ruler(b, *(each["hidden"] for each in pieces))
    grids = [(*known_shape(each["piece"])[:-1], known_shape(each["hidden"])[-1]) for each in pieces]
    if not all(map(ruler.knows, grids)):
        return Declined("the shape of a piece cannot be derived from its input")

    is_transposed = pieces[0].found.get("transB", 0)
    names = ["weight", "bias"] if "bias" in pieces[0] else ["weight"]
    parameters = [[each[name] for each in pieces] for name in names]
    if axis != -1:
        parts = [ruler.reshape(each["hidden"], grid) for each, grid in zip(pieces, grids, strict=True)]
        operands = [b.Concat(*parts, axis=len(grids[0]) + axis), *(_shared(b, each) for each in parameters)]
    elif all(
        facts_of(each["weight"]).constant and equality.same(each["hidden"], pieces[0]["hidden"])
        for each in pieces
    ):
        whole = (
            b.Concat(*each, axis=along)
            for each, along in zip(parameters, (1 - is_transposed, 0), strict=False)
        )
        operands = [ruler.reshape(pieces[0]["hidden"], grids[0]), *whole]
    else:
        operands = [None]
    if None in operands:
        return Declined("the joined products share neither their weight, nor their input with stored weights")

    x, matrix, *addend = operands
    logits = b.MatMul(x, b.Transpose(matrix, perm=[1, 0]) if is_transposed else matrix)
    logits = b.Add(logits, *addend) if addend else logits
    old = [node.outputs[0] for each in pieces for node in each.nodes]
    reason = "the pieces of the logits are needed in full anyway: they are also {}"
    return without(old, reason, {joined: b.cast(logits, dtype_of(joined))}, ruler)
