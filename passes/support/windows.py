"""Turning NumPy-style broadcasts into Scale's window of axes."""

import math
import shlex

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import facts_of, known_shape, shape_of
from opfuse.core.inference import stored_tensor
from opfuse.core.patterns import Match, Pattern, Var, views
from opfuse.core.rules import Declined, decline_unless_float
from opfuse.custom_ops.scale import MAX_RANK, SCALE


def _breadth(value: ir.Value) -> tuple[float, bool, int]:
    facts = facts_of(value)
    spanned = math.inf if facts.shape is None else sum(dim != 1 for dim in facts.shape)
    return spanned, not facts.constant, facts.rank or 0


def _x_is_broader(match: Match) -> bool:
    return _breadth(match["x"]) >= _breadth(match["scale"])


# Of a Mul's two operands, x is the one that spans more axes.
PRODUCT: Pattern = (Var("x") * Var("scale")).where(_x_is_broader).named("product")


def is_scalar(shape: Shape | None) -> bool:
    return shape is not None and all(dim == 1 for dim in shape)


def hint_to_equate(a: dims.Dim, b: dims.Dim) -> str:
    size = next((dim for dim in (a, b) if isinstance(dim, int)), "SIZE")
    handles = [dims.handle_of(dim) for dim in (a, b) if not isinstance(dim, int)]
    if handles and all(handles):
        return "pass " + " ".join(f"--dim {shlex.quote(f'{handle}={size}')}" for handle in handles)
    return "fix the input dimensions that it comes from with --dim, or declare its size in the model's value_info"


def _hint_to_drop(batch: dims.Dim) -> str:
    handle = dims.handle_of(batch)
    return f"if {handle} is always 1, pass --dim {shlex.quote(f'{handle}=1')}" if handle else ""


def window_of(x: Shape, operand: Shape, role: str) -> range | Declined:
    """The run of x's axes that a broadcast operand covers exactly."""
    if len(x) > MAX_RANK:
        return Declined(f"x has rank {len(x)}, and Scale takes {MAX_RANK} at most")
    if len(operand) > len(x):
        return Declined(f"the {role} has more axes than x, so it raises the result's rank")
    padded = (1,) * (len(x) - len(operand)) + operand
    spanned = [axis for axis, dim in enumerate(padded) if dim != 1]
    if not spanned:
        return Declined(f"the {role} is a scalar", lookalike=True)
    window = range(spanned[0], spanned[-1] + 1)
    for axis in window:
        if padded[axis] == x[axis]:
            continue
        if x[axis] == 1:
            return Declined(f"the {role} widens x, which has size 1 on axis {axis}")
        if padded[axis] == 1:
            return Declined(
                f"the {role} skips axis {axis} of x, and Scale needs a run of neighbouring axes",
                _hint_to_drop(x[window.start]),
            )
        return Declined(
            f"x has size {x[axis]} on axis {axis} and the {role} has {padded[axis]}, "
            "so one could be broadcast at run time",
            hint_to_equate(x[axis], padded[axis]),
        )
    return window


def scale_window(x: ir.Value, scale: ir.Value) -> range | Declined:
    """The window of `x * scale`, if that product is worth a Scale."""
    if is_scalar(shape_of(scale)):
        return Declined("the scale is a scalar", lookalike=True)
    if declined := decline_unless_float(x, "x") or decline_unless_float(scale, "the scale"):
        return declined
    if facts_of(x).constant:
        return Declined("x is a constant, which the runtime folds by itself", lookalike=True)
    if shape_of(x) == shape_of(scale) and not facts_of(scale).constant:
        return Declined("both factors are full size, so nothing is broadcast", lookalike=True)
    return window_of(known_shape(x), known_shape(scale), "scale")


def fit_to_window(
    b: Builder, operand: ir.Value, x: ir.Value, window: range, negate: bool = False
) -> ir.Value:
    """A broadcast operand without its axes outside the window."""
    rank, shape = len(known_shape(x)), known_shape(x)[window.start : window.stop]
    trail = list(views.trail(operand, views.reshaped))
    fitted = next((value for value in reversed(trail) if shape_of(value) == shape), None)
    stored = stored_tensor(trail[-1])
    if stored is not None and (negate or fitted is None):
        array = stored.numpy().reshape(dims.as_ints(shape) or ())
        name = f"{trail[-1].name}/{'neg' if negate else 'window'}"
        return b.instead_of(trail[-1], b.constant(-array if negate else array, None, name), negated=negate)
    if fitted is None:
        axes = range(rank - len(known_shape(operand)), rank)
        fitted = b.squeeze(operand, [index for index, axis in enumerate(axes) if axis not in window])
    return b.Neg(fitted) if negate else fitted


def build_scale(b: Builder, x: ir.Value, scale: ir.Value, bias: ir.Value | None, window: range) -> ir.Value:
    return b.fused(SCALE, x, scale, bias, axis=window.start, num_axes=len(window))[0]
