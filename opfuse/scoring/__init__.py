"""The whole job of `opfuse score`: a model that ends in logits becomes one that scores labels."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opfuse import optimizer, plugins
from opfuse.ascend.lowering import opsets
from opfuse.core import io, progress
from opfuse.core.building.builder import Builder
from opfuse.core.graph import dims
from opfuse.core.graph.facts import INT64, Facts, known_shape, set_facts
from opfuse.core.graph.names import Names, claim
from opfuse.core.inference import infer
from opfuse.core.inference.declarations import declare, declared
from opfuse.core.rules import bodies
from opfuse.core.rules.editing import Editor
from opfuse.core.rules.inlining import Inlining
from opfuse.errors import OpfuseError, did_you_mean
from opfuse.optimizer import Result
from opfuse.passes.support.families import FEWEST_CLASSES
from opfuse.report.report import Report
from opfuse.scoring.logits import find_logits
from opfuse.scoring.scores import Scores

OUTPUTS = "loss", "log_prob", "entropy", "argmax"
_OLDEST_OPSET = 11


def _wanted(outputs: str | Sequence[str]) -> list[str]:
    entries = [outputs] if isinstance(outputs, str) else outputs
    names = [name.strip() for entry in entries for name in str(entry).split(",") if name.strip()]
    for name in names:
        if name not in OUTPUTS:
            raise OpfuseError(
                f"--outputs has no '{name}'{did_you_mean(name, OUTPUTS)}; it takes {', '.join(OUTPUTS)}"
            )
    if not names:
        raise OpfuseError(f"--outputs must name at least one of {', '.join(OUTPUTS)}")
    return list(dict.fromkeys(names))


def _open(model: ir.Model) -> None:
    """Show the nodes between a head and its logits, in an opset in which scores can be written."""
    Inlining(model).drop_uncalled()
    infer(model)
    bodies.expand_expressions(model)
    if model.opset_imports.setdefault("", _OLDEST_OPSET) < _OLDEST_OPSET:
        notes = opsets.convert(model, _OLDEST_OPSET)
        if model.opset_imports[""] < _OLDEST_OPSET:
            raise OpfuseError(f"scoring needs opset {_OLDEST_OPSET} or newer. {' '.join(notes)}")


def _labels_for(logits: ir.Value) -> ir.Value:
    """Its sizes keep the names that the logits' have. The run checks that they are the same."""
    inferred = known_shape(logits)
    stated = declared(logits).shape
    claims = stated if stated is not None and len(stated) == len(inferred) else inferred
    sizes = [
        size if isinstance(size, int) else dims.name_of(size) or dims.name_of(claim)
        for size, claim in zip(inferred[:-1], claims, strict=False)
    ]
    labels = ir.Value(name="labels", type=ir.TensorType(INT64), shape=ir.Shape(sizes))
    set_facts(labels, Facts(INT64, tuple(dims.unknown() for _ in sizes)))
    return labels


def _add_scores(
    model: ir.Model,
    name: str | None,
    shift: bool,
    wanted: list[str],
    keep_logits: bool,
    sizes: Mapping[str, int],
) -> str:
    """Returns the name of the logits."""
    graph = model.graph
    if any(value.name == "labels" for value in graph.inputs):
        raise OpfuseError("the model already takes labels; `opfuse optimize` fuses the loss that it has")
    _open(model)
    logits, names = find_logits(graph, name), Names(model)
    found, labels = logits.name or "", _labels_for(logits)
    positions = known_shape(logits)[-2]
    if shift and sizes.get(dims.name_of(positions) or "", positions) == 1:
        raise OpfuseError(f"--shift needs two positions or more, but '{found}' has one")
    others = [value for value in graph.outputs if keep_logits or value is not logits]
    graph.outputs.clear()
    graph.outputs.extend(others)
    claim(model, "labels", names)
    graph.inputs.append(labels)

    b = Builder(model.opset_imports[""])
    scores = Scores(b, logits, labels, shift)
    results = [b.Identity(getattr(scores, each)) for each in wanted]
    for each, result in zip(wanted, results, strict=True):
        result.name = claim(model, each, names)
    Editor(graph, names).append(b, results, "score")
    graph.outputs.clear()
    graph.outputs.extend([*results, *others])
    for result in results:
        declare(result)
    model.ir_version = max(model.ir_version, 4)  # which allows a weight that is no input
    bodies.attach_functions(model)
    return found


def _if_not_fused(report: Report, wanted: list[str]) -> list[str]:
    """Where no pass saw a head, none has said why it stays."""
    if any(each.rule == "lm-head" for each in report.fused):
        return []
    note = "The head is not fused, so a run still holds the logits."
    if any(each.rule in ("lm-head", "logit-statistics") for each in report.declined):
        return [note]
    note += " They must come from a MatMul or Gemm of floats, outside any If or Loop."
    if wanted == ["argmax"]:
        note += f" An argmax alone also needs {FEWEST_CLASSES} classes or more, and no other reader of the logits."
    return [note]


def score(
    path_or_model_proto: io.ModelSource,
    logits: str | None = None,
    shift: bool = False,
    outputs: str | Sequence[str] = ("loss",),
    keep_logits: bool = False,
    target: str = "generic",
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Result:
    """The model with an int64 input `labels`, and with `outputs` in place of its logits, fused.

    `outputs` are any of loss, log_prob, entropy and argmax. With `shift`, each position predicts the next label.
    `logits` names the output to score, if it cannot be found. The rest is as for `optimize`, and verification
    compares with the same scores in standard nodes.
    """
    plugins.load_installed()
    wanted, found = _wanted(outputs), []

    def spelled_out() -> ir.Model:
        model = io.load(path_or_model_proto)
        found.append(_add_scores(model, logits, shift, wanted, keep_logits, dims or {}))
        return model

    progress.step("Reading the model")
    result = optimizer.optimize_loaded(
        spelled_out(), spelled_out, target, verify=verify, inputs=inputs, dims=dims
    )
    note = f"Scored the output '{found[0]}': the model now takes labels, and gives {', '.join(wanted)}."
    notes = [*result.report.notes, note, *_if_not_fused(result.report, wanted)]
    result.report = dataclasses.replace(result.report, notes=notes)
    return result
