"""The whole job of `opfuse grad`."""

from collections.abc import Sequence

from opfuse import plugins
from opfuse.autodiff import add_gradients
from opfuse.core import bodies, io, progress
from opfuse.core.inference import infer
from opfuse.core.operator import fused_nodes
from opfuse.core.report import Report, Verdict
from opfuse.optimizer import Result, count_operators
from opfuse.runtime import policy


def grad(
    path_or_model_proto: io.ModelSource, of: str, wrt: str | Sequence[str], trainable: bool = False
) -> Result:
    """The model with one more output, `<name>_grad`, for each input or weight that `wrt` names.

    `of` is an output; one that is no scalar is summed. Names and shapes are those from before fusing. With
    `trainable`, the weights also become inputs that a run may replace.
    """
    plugins.load_installed()
    progress.step("Reading the model")
    model = io.load(path_or_model_proto)
    before = count_operators(model)
    for stale in infer(model):
        stale.type = stale.shape = None
    fused_nodes(model.graph)  # refuses illegal ones
    progress.step("Differentiating")
    notes = add_gradients(model, of, wrt, trainable)
    if trainable:
        infer(model)
    bodies.attach_functions(model)
    policy.mark_if_ready(model)
    verdict = Verdict("skipped", "a gradient has no original to be compared with")
    return Result(model, Report("gradient", [], [], before, count_operators(model), verdict, notes))
