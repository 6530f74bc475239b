"""The two models that are compared, and what every check needs to know of them."""

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from opfuse.core import io
from opfuse.core.graph import dims, graphs
from opfuse.core.inference import infer
from opfuse.core.inference.declarations import declared
from opfuse.core.rules.inlining import Inlining, has_local_functions
from opfuse.verification.comparison import Tolerance
from opfuse.verification.diff import Diff, paired_inputs
from opfuse.verification.reach import narrowest_on_path

# A Loop may never end on inputs that it was not meant for.
LOOP_SECONDS = 10.0
# Where a model is stored, or a function that makes one that is not.
Original = io.ModelSource | Callable[[], ir.Model]


def on_backend(backend: str) -> str:
    """The end of a message."""
    return {"python": " on the python back end", "portable": " in stock ONNX Runtime"}.get(backend, "")


def _fixed_sizes(original: ir.Model, fused: ir.Model) -> dict[str, int]:
    return {
        handle: size
        for old, new in paired_inputs(original, fused)
        for dim, size in zip(declared(old).shape or (), declared(new).shape or (), strict=False)
        if isinstance(size, int) and (handle := dims.handle_of(dim))
    }


def _inlined(model: ir.Model) -> ir.Model | None:
    """The model without its local functions. None if it has some and cannot be copied."""
    if not has_local_functions(model):
        return model
    try:
        copy = model.clone()
    except RuntimeError:  # a subgraph returns a value that it does not compute
        return None
    copy.meta.update(model.meta)
    Inlining(copy).drop_uncalled()
    infer(copy)
    return copy


class Pair:
    def __init__(
        self,
        source: Original,
        fused: ir.Model,
        tolerance: Tolerance,
        backends: Sequence[str] = ("native",),
    ) -> None:
        self.source, self.tolerance, self.backends = source, tolerance, backends
        # Whole models run as they are stored. Sites are found and cut with the local functions inlined.
        self.stored = fused
        self.original = source() if callable(source) else io.load(source)
        if (inlined := _inlined(fused)) is not None:
            Inlining(self.original).drop_uncalled()
            fused = inlined
        self.fused = fused
        # The original's dynamic dimensions that the fused model has fixed.
        self.fixed_sizes = _fixed_sizes(self.original, fused)
        infer(self.original, self.fixed_sizes)
        self.diff = Diff.of(self.original, fused)
        self.path = narrowest_on_path(self.original, self.diff)
        self.tolerances = {
            f"{output.name}": tolerance.passing_through(self.path.get(output))
            for output in self.original.graph.outputs
        }
        nodes = (
            node
            for model in (self.original, fused)
            for root in graphs.roots(model)
            for node in graphs.all_nodes(root)
        )
        # How long a run on made-up inputs may take.
        self.patience = LOOP_SECONDS if any(graphs.is_op(node, "Loop") for node in nodes) else None

    @functools.cached_property
    def joined_diff(self) -> Diff:
        return self.diff.joined()
