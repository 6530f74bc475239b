"""The whole job: load, infer, rewrite, verify."""

import contextlib
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from opfuse import passes as all_passes
from opfuse import plugins
from opfuse.core import io, progress
from opfuse.core.building import provenance
from opfuse.core.graph import collector, graphs
from opfuse.core.inference import infer, interface
from opfuse.core.io import stash
from opfuse.core.operators.operator import fused_nodes
from opfuse.core.rules import Rule, bodies
from opfuse.core.rules.driver import Driver, Listener
from opfuse.core.rules.editing import Edit
from opfuse.core.rules.inlining import Inlining
from opfuse.hardware.targets import find_target
from opfuse.report import lost_facts, recording
from opfuse.report.report import Fusion, Miss, Report, Verdict
from opfuse.runtime import marking

OLDEST_OPSET = 7


class Result:
    """A rewritten model. Its weights are read from the source only when they are needed."""

    @collector.paused()
    def __init__(self, model: ir.Model, report: Report) -> None:
        self._serialized = io.serialize(model)
        self.report = report

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights in memory. `save` writes any changes made to it."""
        return self._serialized.to_proto()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with a data file beside it if the source had one or it is over 2 GB."""
        progress.step(f"Writing {path}")
        current = self._serialized.with_proto(self.model) if "model" in vars(self) else self._serialized
        current.save(path)


def count_operators(model: ir.Model) -> dict[str, int]:
    names = (
        node.op_type if node.domain == "" else f"{node.domain}::{node.op_type}"
        for node in graphs.all_nodes(model.graph)
        if not stash.is_holder(node)
    )
    return dict(sorted(Counter(names).items()))


def name_of(source: object, model: ir.Model) -> str:
    """What a report calls the model."""
    return os.path.basename(source) if isinstance(source, str | os.PathLike) else model.graph.name or ""


def _reason_to_leave(model: ir.Model) -> str | None:
    """Why no rule can be proven anywhere in the model, if so."""
    opset, newest = model.opset_imports.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset < OLDEST_OPSET:
        return f"Opset {opset} broadcasts by other rules. Convert the model to opset {OLDEST_OPSET} or newer."
    if opset > newest:
        return f"Opset {opset} is newer than the installed onnx package, which knows {newest}. Upgrade onnx."
    if stash.has_training_graphs(model):
        return "The model has training graphs, which may read or update any value. Remove its training_info."
    return None


def _function_notes(left: Mapping[ir.Function, str]) -> list[str]:
    names: dict[str, list[str]] = {}
    for function, reason in left.items():
        names.setdefault(reason, []).append(function.name)
    notes = []
    for reason, (first, *others) in names.items():
        more = f" and {len(others)} more" if others else ""
        notes.append(f"Sites are not fused inside the local function '{first}'{more}: {reason}.")
    return notes


def _run(driver: Driver, rules: Sequence[Rule]) -> dict[ir.Node, Miss]:
    """A near miss stays in the report even if its nodes then join a chain, since its own operator would gain more."""
    driver.run(rules)
    earlier = {each[0]: recording.miss(*each) for each in driver.declined}
    driver.survey(rules)
    kept = {node: miss for node, miss in earlier.items() if node.graph is not None or not miss.lookalike}
    later = [each for each in driver.declined if each[0] not in kept]
    return kept | {each[0]: recording.miss(*each) for each in later}


@collector.paused()
def rewrite(
    model: ir.Model,
    target: str = "generic",
    passes: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    listener: Listener = lambda *_: None,
) -> Report:
    """Fuse a loaded model in place. The report's verdict is left to the caller."""
    plugins.load_installed()
    chosen, rules = find_target(target), all_passes.select(passes, skip)
    before = count_operators(model)
    inlining = Inlining(model)
    progress.step("Inferring shapes")
    stale = infer(model)
    fused_nodes(model.graph)  # refuses illegal ones
    fusions: list[Fusion] = []

    def record(rule: str, site: str, edit: Edit) -> None:
        fusions.append(recording.record(rule, site, edit))
        listener(rule, site, edit)

    driver = Driver(model, chosen.objection, record, for_chip=bool(chosen.chip))
    misses: list[Miss] = []
    if reason := _reason_to_leave(model):
        notes = [reason]
        inlining.close(is_edited=False)
    else:
        notes = _function_notes(inlining.left)
        for value in stale:
            value.type = value.shape = None  # a runtime would believe it
        declined = _run(driver, rules)
        misses = list(declined.values())
        notes += lost_facts.notes(model, declined, stale)
        if driver.origins:
            provenance.write(model, [*provenance.read(model), *driver.origins])
        inlining.close(is_edited=bool(fusions))
        misses += chosen.lower(model)
    if chosen.chip and chosen.chip.advice:
        notes.append(f"{chosen.name} ({chosen.chip.family}) has no fused operator: {chosen.chip.advice}.")
    bodies.attach_functions(model)
    marking.mark_if_ready(model)
    verdict = Verdict("skipped", "verification was turned off")
    return Report(chosen.name, fusions, misses, before, count_operators(model), verdict, notes)


def optimize(
    path_or_model_proto: io.ModelSource,
    target: str = "generic",
    passes: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Result:
    """Fuse every site that is proven safe. The source is never changed.

    `target` is generic, cpu, or an ATC soc_version. `passes` and `skip` name rules (see `opfuse info`).
    With `verify`, both models run on `inputs`, or on generated ones, and a difference raises
    CheckFailedError. `dims` fixes input dimensions, in the result too, so that more can be proven.
    `rtol` and `atol` replace the tolerances of verification.
    """
    progress.step("Reading the model")
    source = path_or_model_proto
    # Verifying may leave large arrays in cycles. Without it, the collector need not see the graph until it is dead.
    with contextlib.nullcontext() if verify else collector.paused():
        return optimize_loaded(
            io.load(source), source, target, passes, skip, verify, inputs, dims, rtol, atol
        )


def optimize_loaded(
    model: ir.Model,
    original: io.ModelSource | Callable[[], ir.Model],
    target: str = "generic",
    passes: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Result:
    """`optimize` for a model that it may use up. `original` is its source, or a function that makes it again."""
    interface.fix_dimensions(model, dims or {})
    if verify and inputs is not None:
        inputs = interface.conform(model, inputs)
    report = dataclasses.replace(rewrite(model, target, passes, skip), model=name_of(original, model))
    if dims:
        sizes = ", ".join(f"{name}={size}" for name, size in dims.items())
        report = dataclasses.replace(
            report, notes=[*report.notes, f"The result takes only inputs with {sizes}."]
        )
    if verify and not report.fused and report.before == report.after:
        report = report.with_verdict(Verdict("skipped", "nothing changed"))
    elif verify:
        from opfuse import verification  # the only part that needs ONNX Runtime

        tolerance = verification.Tolerance(rtol, atol)
        report = report.with_verdict(verification.verify_rewrite(original, model, inputs, tolerance))
    return Result(model, report)


def expand(path_or_model_proto: io.ModelSource) -> Result:
    """An equivalent model of standard nodes, with no trace of the `ai.opfuse` domain."""
    plugins.load_installed()
    model = io.load(path_or_model_proto)
    before = count_operators(model)
    infer(model)
    bodies.expand(model)
    bodies.attach_functions(model)
    marking.mark_if_ready(model)
    verdict = Verdict("skipped", "expanding does not verify")
    return Result(model, Report("standard", [], [], before, count_operators(model), verdict))
