"""Makes a Hugging Face causal LM compute its loss without holding the logits."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

import torch

from opfuse.errors import OpfuseError
from opfuse.torch.deferred import DeferredLogits, Deferring

Model = TypeVar("Model")


def _head_of(model: Any) -> Any:
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        raise OpfuseError(
            f"cannot patch {type(model).__name__}: its head must be a plain nn.Linear, not {type(head).__name__}"
        )
    return head


def _without_logits(output: Any) -> Any:
    """In a tuple, None keeps the place of the logits."""
    values = output if isinstance(output, tuple) else tuple(output.values())
    if not any(isinstance(each, DeferredLogits) for each in values):
        raise OpfuseError("cannot patch this model: its logits do not come from a call of its head")
    if isinstance(output, tuple):
        return tuple(None if isinstance(each, DeferredLogits) else each for each in output)
    return type(output)(**{key: each for key, each in output.items() if not isinstance(each, DeferredLogits)})


class _Forward:
    """Stands in for a model's `forward`. As an object and no closure, it is copied and pickled with the model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        # `inspect.signature` follows this name, and Trainer and `generate` read the signature.
        self.__wrapped__ = model.forward
        self.labels_at = list(inspect.signature(model.forward).parameters).index("labels")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if labels is None:
            return self.__wrapped__(*args, **kwargs)
        # The head is looked up each time, since resizing the vocabulary may replace it.
        with Deferring(_head_of(self.model).weight):
            output = self.__wrapped__(*args, **kwargs)
        return _without_logits(output)


def _require_causal_lm(model: Any) -> None:
    if not (
        isinstance(model, torch.nn.Module)
        and hasattr(model, "can_generate")
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and "labels" in inspect.signature(model.forward).parameters
    ):
        raise OpfuseError(
            f"cannot patch {type(model).__name__}: it is no Hugging Face causal LM that takes labels"
        )


def _try_on_a_few_tokens(forward: _Forward) -> None:
    """So that a refusal comes now, and not in the first training step."""
    weight = _head_of(forward.model).weight
    if not weight.is_cpu or weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise OpfuseError(
            f"cannot patch {type(forward.model).__name__}: "
            "its head must be on the CPU, in float32, float16 or bfloat16"
        )
    modes = {module: module.training for module in forward.model.modules()}
    tokens = torch.zeros(1, 4, dtype=torch.int64, device="cpu")
    try:
        forward.model.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = forward(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
    finally:
        for module, training in modes.items():
            module.training = training
    if not torch.is_tensor(output[0] if isinstance(output, tuple) else output.get("loss")):
        raise OpfuseError(f"cannot patch {type(forward.model).__name__}: it gives no loss for its labels")


def _is_patched(module: torch.nn.Module) -> bool:
    """Trainer wraps the forward in its turn, for mixed precision."""
    return isinstance(inspect.unwrap(module.forward, stop=lambda each: isinstance(each, _Forward)), _Forward)


def patch(causal_lm: Model) -> Model:
    """Changes the model in place and returns it. Given labels, it then returns its loss, and None for the logits.

    The model's own forward still runs, so auxiliary losses and the conventions for labels stay its own.
    """
    model: Any = causal_lm
    _require_causal_lm(model)
    # A wrapper, such as PEFT's, may hold a model that is patched already.
    if not any(map(_is_patched, model.modules())):
        forward = _Forward(model)
        _try_on_a_few_tokens(forward)
        model.forward = forward
    return causal_lm
