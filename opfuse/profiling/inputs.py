"""Generates inputs to time a model on."""

import onnx_ir as ir

from opfuse.core.inference import interface
from opfuse.report.shares import describe_shapes
from opfuse.runtime.runner import RunError, Runner, UnfinishedError
from opfuse.verification.inputs import Feed, Trial, generate

# Of the dynamic dimensions. A model may have fewer positions, or need a larger image.
_SIZES = 64, 32, 5, 224
# A Loop may never end on inputs that were not meant for it.
_PATIENCE_SECONDS = 120


def shapes_of(feed: Feed) -> dict[str, list[int]]:
    """A sequence or a map has its length."""
    return {
        name: [len(each)] if isinstance(each, list | dict) else list(each.shape)
        for name, each in feed.items()
    }


def runnable_inputs(model: ir.Model, runner: Runner) -> Feed:
    """Inputs of the first size that the model runs on."""
    faults: dict[str, RunError] = {}
    for size in _SIZES:
        feed = generate(interface.required_inputs(model), Trial(size))
        try:
            runner.run(feed, _PATIENCE_SECONDS)
        except RunError as error:
            faults.setdefault(describe_shapes(shapes_of(feed)), error)
            if isinstance(error, UnfinishedError):
                break
        else:
            return feed
    shapes, fault = next(iter(faults.items()))
    names = ", ".join(interface.dimension_names(model))
    cure = f"give --inputs, or set {names} with --dim" if names else "give --inputs"
    raise RunError(f"the model does not run on generated inputs ({shapes}); {cure}. {fault}") from fault
