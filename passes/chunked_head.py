"""A head whose logits are computed piece by piece and then joined, by rows or by classes."""

from collections.abc import Sequence

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.building.sizes import Ruler
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of, facts_of, known_shape, shape_of
from opfuse.core.patterns import Match, Pattern, Var, equality, op, settings, through, views
from opfuse.core.rules import Declined, Replacement, rule, without
from opfuse.passes.support.heads import statistics_of

hidden, weight, bias = Var("hidden"), Var("weight"), Var("bias")
MATMUL = op.MatMul(hidden, weight)
PLAIN = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": Var("transB")}
LINEAR: Pattern = (
    MATMUL + bias | MATMUL | op.Gemm(hidden, weight, bias, **PLAIN) | op.Gemm(hidden, weight, **PLAIN)
)
PIECE = through(views.widened, LINEAR.named("piece"))


def _pieces(match: Match) -> list[Match] | None:
    pieces = [PIECE.first(value) for value in graphs.values_read(match.nodes[-1])]
    return [each for each in pieces if each] if all(pieces) else None


def _form(piece: Match) -> object:
    """Equal for pieces that one product can stand for; None for one that is no plain linear layer."""
    shape = shape_of(piece["piece"])
    if (
        not shape
        or facts_of(piece["weight"]).rank != 2
        or ("bias" in piece and shape_of(piece["bias"]) != shape[-1:])
    ):
        return None
    return dtype_of(piece["piece"]), piece.found.get("transB", 0), "bias" in piece


def _are_shared(pieces: Sequence[Match], *names: str) -> bool:
    first = pieces[0]
    return all(equality.same(first[name], each[name]) for each in pieces for name in names if name in first)


@rule("chunked-head", statistics_of(op.Concat().named("joined")).having("pieces", _pieces, size=2))
def join_pieces(match: Match, b: Builder) -> Replacement | Declined:
    """Products that are joined into a loss's logits become one, which lm-head can then fuse."""
    pieces, joined = match.found["pieces"], match["joined"]
    forms, first = set(map(_form, pieces)), pieces[0]
    if len(forms) > 1 or None in forms or shape_of(joined) is None:
        return Declined("the joined products are not plain linear layers of one kind")
    axis = settings.only_axis(match.nodes[-1], "axis") or 0
    is_transposed = first.found.get("transB", 0)
    if (
        axis == -1
        and _are_shared(pieces, "hidden")
        and all(facts_of(each["weight"]).constant for each in pieces)
    ):
        axes = {"weight": 1 - is_transposed, "bias": 0}
    elif axis < -1 and _are_shared(pieces, "weight", "bias"):
        axes = {"hidden": len(known_shape(joined)) + axis}
    else:
        return Declined("the joined products share neither their weight, nor their input with stored weights")

    def whole(name: str) -> ir.Value:
        return b.Concat(*(each[name] for each in pieces), axis=axes[name]) if name in axes else first[name]

    rows = whole("hidden")
    logits = b.Gemm(rows, whole("weight"), transB=1) if is_transposed else b.MatMul(rows, whole("weight"))
    if "bias" in first:
        logits = b.Add(logits, whole("bias"))
    parts = [node.outputs[0] for each in pieces for node in each.nodes]
    ruler = Ruler(b, *(each["hidden"] for each in pieces))
    reason = "the pieces of the logits are needed in full anyway: they are also {}"
    return without(parts, reason, {joined: b.cast(logits, dtype_of(joined))}, ruler)
