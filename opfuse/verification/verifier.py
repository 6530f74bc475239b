"""Compares the whole models if it can, and each rewritten site alone if it cannot."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NoReturn

import onnx_ir as ir

from opfuse import plugins
from opfuse.core import dims, graphs, interface, io, progress
from opfuse.core.facts import Array, facts_of
from opfuse.core.inference import infer
from opfuse.core.inference.declarations import declared
from opfuse.core.operator import DOMAIN, fused_nodes
from opfuse.core.report import Verdict
from opfuse.errors import BadInputsError, CheckFailedError, OpfuseError
from opfuse.runtime import library
from opfuse.runtime.memory import available_bytes
from opfuse.verification import whole_model
from opfuse.verification.diff import Diff, site_name
from opfuse.verification.sites import verify_sites

# ONNX Runtime holds a weight up to this many times over while it loads.
_COPIES = 3


def _static_bytes(value: ir.Value) -> int:
    facts = facts_of(value)
    if not facts.dtype or facts.dtype.is_string():
        return 0
    return int((dims.static_size(facts.shape) or 0) * facts.dtype.itemsize)


def _require_room(model: ir.Model, most_weights: float) -> None:
    values = [value for graph in graphs.graphs_within(model.graph) for value in graphs.defined_values(graph)]
    stored = sum(_static_bytes(value) for value in values if value.is_initializer())
    largest = max((_static_bytes(value) for value in values if not value.is_initializer()), default=0)
    if _COPIES * (stored + largest) > available_bytes():
        raise OpfuseError("it is too large for the memory that is free")
    if stored > most_weights:
        raise OpfuseError(f"it has {stored / 2**30:.1f} GiB of weights; `opfuse verify` runs it all the same")


def _fixed_sizes(original: ir.Model, fused: ir.Model) -> dict[str, int]:
    """The original's dynamic dimensions that the fused model has fixed."""
    return {
        handle: size
        for old, new in zip(original.graph.inputs, fused.graph.inputs, strict=False)
        for dim, size in zip(declared(old).shape or (), declared(new).shape or (), strict=False)
        if isinstance(size, int) and (handle := dims.handle_of(dim))
    }


class _Pair:
    def __init__(self, source: io.ModelSource, fused: ir.Model) -> None:
        self.source, self.fused = source, fused

    @functools.cached_property
    def original(self) -> ir.Model:
        model = io.load(self.source)
        infer(model, _fixed_sizes(model, self.fused))
        return model

    @functools.cached_property
    def diff(self) -> Diff:
        diff = Diff.of(self.original, self.fused)
        diff.is_incomplete |= _surroundings(self.original) != _surroundings(self.fused)
        return diff

    def check_sites(self, why: str) -> Verdict:
        return verify_sites(self.original, self.fused, self.diff, why)

    def blame(self, mismatch: whole_model.MismatchError) -> NoReturn:
        progress.step("Looking for the first site that differs")
        outer = [site for site in self.diff.sites if site.graph is self.fused.graph]
        if mismatch.feed and (
            site := whole_model.first_difference(self.original, self.fused, outer, mismatch.feed)
        ):
            raise CheckFailedError(f"{mismatch}; the first site that differs is {site_name(self.diff, site)}")
        try:
            self.check_sites("")
        except CheckFailedError as error:
            raise CheckFailedError(f"{mismatch}; {error}") from None
        if own := {
            each.operator.name for each in fused_nodes(self.fused.graph) if not each.operator.built_in
        }:
            raise CheckFailedError(f"{mismatch}; test {', '.join(sorted(own))} with opfuse.testing.check_op")
        raise CheckFailedError(
            f"{mismatch}; no site differs by itself on the native kernels. If the model magnifies rounding, as an "
            "ArgMax of 16-bit floats does, leave the pass out with --skip, or accept it with --no-verify"
        )

    def _check_subgraphs(self) -> str:
        """A run may never enter a branch, so the sites in subgraphs are also checked alone."""
        if len(list(graphs.graphs_within(self.fused.graph))) == 1:
            return ""
        inner = [site for site in self.diff.sites if site.graph is not self.fused.graph]
        verdict = verify_sites(self.original, self.fused, Diff(self.diff.twins, inner), "") if inner else None
        return (
            "; a site in a subgraph could not be checked alone"
            if verdict and verdict.status != "passed"
            else ""
        )

    def verify(
        self, inputs: Mapping[str, Array] | None, most_weights: float, backends: Sequence[str]
    ) -> Verdict:
        given = None if inputs is None else interface.conform(self.fused, inputs)
        try:
            _require_room(self.fused, most_weights)
            agreement = whole_model.compare_models(self.source, self.fused, given, backends)
        except whole_model.MismatchError as mismatch:
            self.blame(mismatch)
        except BadInputsError:
            raise
        except OpfuseError as error:
            return self.check_sites(str(error))
        if not agreement.is_complete:
            return self.check_sites("an output held no finite number")
        detail = f"the whole model's outputs agree on {agreement.inputs(given)}{self._check_subgraphs()}"
        return Verdict("passed", detail, agreement.errors, "model")


def _surroundings(model: ir.Model) -> object:
    """What gives the nodes their meaning."""
    functions = [
        ir.serde.serialize_function(each) for each in model.functions.values() if each.domain != DOMAIN
    ]
    return {domain: version for domain, version in model.opset_imports.items() if domain != DOMAIN}, functions


def _backends(model: ir.Model, with_functions: bool = False) -> list[str]:
    operators = [fused.operator for fused in fused_nodes(model.graph)]
    # The native back end runs a user's body, which leaves the NumPy function unchecked.
    python = library.find("bridge") and any(each.body and not each.built_in for each in operators)
    portable = with_functions and operators and all(each.body for each in operators)
    return ["native", *["python"] * bool(python), *["portable"] * bool(portable)]


def require_same_interface(original: ir.Model, fused: ir.Model) -> None:
    for kind, of in ("inputs", interface.required_inputs), ("outputs", lambda model: model.graph.outputs):
        before, after = (sorted(f"{value.name}" for value in of(model)) for model in (original, fused))
        if before != after:
            raise CheckFailedError(
                f"the models have different {kind}: {', '.join(before)} and {', '.join(after)}"
            )


def verify_rewrite(source: io.ModelSource, fused: ir.Model, inputs: Mapping[str, Array] | None) -> Verdict:
    """For `optimize`, which should not take gigabytes unless it is given inputs to run."""
    return _Pair(source, fused).verify(inputs, 2**31 if inputs is None else float("inf"), _backends(fused))


def verify(
    original: io.ModelSource,
    fused: io.ModelSource,
    inputs: Mapping[str, Array] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Verdict:
    """Compare two models. Raises CheckFailedError if they differ; the verdict says if they could not be compared."""
    plugins.load_installed()
    pair = _Pair(original, io.load(fused))
    interface.fix_dimensions(pair.fused, dims or {})
    infer(pair.fused)
    require_same_interface(pair.original, pair.fused)
    # A stored model's function bodies may be anybody's, so they are run too.
    verdict = pair.verify(inputs, float("inf"), _backends(pair.fused, with_functions=True))
    if narrowed := [f"{name}={size}" for name, size in _fixed_sizes(pair.original, pair.fused).items()]:
        verdict = dataclasses.replace(verdict, detail=f"{verdict.detail}; only for {', '.join(narrowed)}")
    return verdict
