"""The whole job of `opfuse grad`."""

import os
from collections.abc import Sequence

import onnx_ir as ir

from opfuse import one_pass, plugins
from opfuse.autodiff import add_gradients
from opfuse.core import io, progress
from opfuse.core.inference import infer
from opfuse.core.operators.operator import fused_nodes
from opfuse.core.rules import bodies
from opfuse.optimizer import Result, count_operators
from opfuse.report.report import Report, Verdict
from opfuse.runtime import marking
from opfuse.sharding.manifest import Manifest, as_folder
from opfuse.sharding.reading import load_whole
from opfuse.sharding.writing import write_shards


class _ShardedResult(Result):
    """`model` is the whole one, and `save` writes a shard folder."""

    def __init__(self, model: ir.Model, report: Report, ranks: int) -> None:
        super().__init__(model, report)
        self._whole, self._ranks = model, ranks

    def save(self, path: str | os.PathLike[str]) -> None:
        write_shards(self._whole, path, self._ranks)


def grad(
    path_or_model_proto: io.ModelSource, of: str, wrt: str | Sequence[str], trainable: bool = False
) -> Result:
    """The model with one more output, `<name>_grad`, for each input or weight that `wrt` names.

    `of` is an output; one that is no scalar is summed. Names and shapes are those from before fusing. With
    `trainable`, the weights also become inputs that a run may replace. The result of a shard folder saves as one.
    """
    plugins.load_installed()
    progress.step("Reading the model")
    model = load_whole(path_or_model_proto)
    bodies.require_same_authors(model)
    before = count_operators(model)
    for stale in infer(model):
        stale.type = stale.shape = None
    fused_nodes(model.graph)  # refuses illegal ones
    progress.step("Differentiating")
    one_pass.part(model)
    folder = as_folder(path_or_model_proto)
    notes = add_gradients(model, of, wrt, trainable, then=one_pass.join if folder is None else None)
    if trainable:
        infer(model)
    bodies.attach_functions(model)
    marking.mark_if_ready(model)
    verdict = Verdict("skipped", "a gradient has no original to be compared with")
    report = Report("gradient", [], [], before, count_operators(model), verdict, notes)
    return (
        Result(model, report)
        if folder is None
        else _ShardedResult(model, report, Manifest.read(folder).ranks)
    )
