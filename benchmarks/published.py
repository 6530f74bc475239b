"""The published models that are timed: how each is fetched or exported, and its inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download

from opfuse.core.graph.facts import Array
from opfuse.models import causal_lm

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
random = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    path: Path
    inputs: dict[str, Array]
    # PyTorch's, if the model ends in one.
    loss: float | None = None


class _Calling(torch.nn.Module):
    """Gives a module another `forward`."""

    def __init__(self, module: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *inputs: Any) -> Any:
        return self.call(self.module, *inputs)


def _export(module: Any, path: Path, inputs: Mapping[str, tuple[Any, dict[int, str]]], dynamo: bool) -> None:
    """`inputs` has an example and the dynamic axes of each."""
    examples = tuple(example for example, _ in inputs.values())
    axes = {name: each for name, (_, each) in inputs.items()}
    dynamic = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    opset = 20 if dynamo else 17
    torch.onnx.export(
        module.eval(), examples, path, input_names=list(inputs), dynamo=dynamo, opset_version=opset, **dynamic
    )


def _last_state(module: Any, *inputs: Any) -> Any:
    return module(*inputs).last_hidden_state


def _tokens(shape: tuple[int, int]) -> dict[str, Array]:
    ids = random.integers(0, 30000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def minilm(shape: tuple[int, int], _: Path) -> Case:
    inputs = _tokens(shape) | {"token_type_ids": np.zeros(shape, np.int64)}
    return Case(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), inputs)


def flan_t5(shape: tuple[int, int], exports: Path) -> Case:
    path = exports / "flan-t5-small-encoder.onnx"
    if not path.exists():
        module = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small")
        axes = {0: "batch", 1: "seq"}
        inputs = {name: (torch.from_numpy(each), axes) for name, each in _tokens((2, 8)).items()}
        _export(_Calling(module, _last_state), path, inputs, dynamo=False)
    return Case(path, _tokens(shape))


def whisper(exports: Path) -> Case:
    path, features = exports / "whisper-tiny-encoder.onnx", torch.randn(1, 80, 3000)
    if not path.exists():
        module = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
        _export(_Calling(module, _last_state), path, {"features": (features, {0: "batch"})}, dynamo=False)
    return Case(path, {"features": features.numpy()})


def dinov2(side: int, exports: Path) -> Case:
    path = exports / "dinov2-small.onnx"
    if not path.exists():
        module = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        inputs = {"pixels": (torch.randn(2, 3, 224, 280), {0: "batch", 2: "height", 3: "width"})}
        _export(_Calling(module, _last_state), path, inputs, dynamo=True)
    return Case(path, {"pixels": random.standard_normal((1, 3, side, side), np.float32)})


def resnet(exports: Path) -> Case:
    path, pixels = exports / "resnet-50.onnx", torch.randn(1, 3, 224, 224)
    if not path.exists():
        module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        classifier = _Calling(module, lambda network, x: network(x).logits)
        _export(classifier, path, {"pixels": (pixels, {0: "batch"})}, dynamo=False)
    return Case(path, {"pixels": pixels.numpy()})


def with_labels(name: str, exporter: str, attention: str, tokens: int, exports: Path) -> Case:
    module = causal_lm.load(name, attention)
    path = exports / f"{name.split('/')[-1]}-{exporter}-{attention}.onnx"
    if not path.exists():
        causal_lm.export(module, path, exporter)
    ids = random.integers(0, module.lm.config.vocab_size, (1, tokens))
    with torch.no_grad():
        loss = module(torch.from_numpy(ids), torch.from_numpy(ids)).item()
    return Case(path, {"input_ids": ids, "labels": ids}, loss)


def _next_token(module: Any, ids: Any, mask: Any, *past: Any) -> Any:
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = module(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
    return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def decoding(past: int, exports: Path) -> Case:
    path, config = (
        exports / "SmolLM2-135M-Instruct-cache.onnx",
        transformers.AutoConfig.from_pretrained(SMOLLM),
    )
    names = [f"past_{kind}_{layer}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]

    def feed(batch: int, new: int, old: int) -> dict[str, Array]:
        shape = batch, config.num_key_value_heads, old, config.head_dim
        tokens = _tokens((batch, new)) | {"attention_mask": np.ones((batch, old + new), np.int64)}
        return tokens | {name: random.standard_normal(shape, np.float32) for name in names}

    if not path.exists():
        module = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        axes = {"input_ids": {0: "batch", 1: "seq"}, "attention_mask": {0: "batch", 1: "total"}}
        inputs = {
            name: (torch.from_numpy(each), axes.get(name, {0: "batch", 2: "past"}))
            for name, each in feed(2, 3, 5).items()
        }
        _export(_Calling(module, _next_token), path, inputs, dynamo=False)
    return Case(path, feed(1, 1, past))


def piper(_: Path) -> Case:
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    # Noise scales of 0 make the voice deterministic.
    scales = np.array([0, 1, 0], np.float32)
    inputs = {"input": random.integers(1, 100, (1, 100)), "input_lengths": np.array([100]), "scales": scales}
    return Case(Path(path), inputs)


def kokoro(_: Path) -> Case:
    """The graph draws no random numbers. A seeded vector stands in for a voice."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    # The inputs decide the length of the audio, so they must not depend on the cases built before.
    own = np.random.default_rng(0)
    tokens = np.pad(own.integers(1, 178, (1, 38)), [(0, 0), (1, 1)])
    style = 0.1 * own.standard_normal((1, 256), np.float32)
    return Case(Path(path), {"input_ids": tokens, "style": style, "speed": np.ones(1, np.float32)})


def densenet(_: Path) -> Case:
    """From ONNX's test data: the published graph, with constant weights."""
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_densenet121.onnx"
    return Case(path, {"data_0": random.standard_normal((1, 3, 224, 224), np.float32)})


def detr(exports: Path) -> Case:
    """The architecture with random weights, since the published checkpoint needs timm."""
    path, pixels = exports / "detr-resnet-50.onnx", torch.randn(1, 3, 480, 640)
    if not path.exists():
        backbone = transformers.ResNetConfig(out_features=["stage4"])
        module = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone)).eval()
        for name, buffer in module.named_buffers():  # or the exporter drops them as ones and zeros
            if name.endswith(("weight", "bias")):
                buffer.uniform_(0.2, 0.6)
        torch.onnx.export(module, (pixels,), path, input_names=["pixels"], dynamo=False, opset_version=17)
    return Case(path, {"pixels": pixels.numpy()})


# Each takes the folder in which exports are kept.
CASES: dict[str, Callable[[Path], Case]] = {
    "SmolLM2 with labels, dynamo, 1024 tokens": partial(with_labels, SMOLLM, "dynamo", "sdpa", 1024),
    "SmolLM2 with labels, dynamo, eager, 1024 tokens": partial(with_labels, SMOLLM, "dynamo", "eager", 1024),
    "dinov2-small, dynamo, 518 x 518": partial(dinov2, 518),
    "whisper-tiny's encoder, TorchScript, 30 s": whisper,
    "flan-t5-small's encoder, TorchScript, 4 x 512": partial(flan_t5, (4, 512)),
    "all-MiniLM-L6-v2, 8 x 256": partial(minilm, (8, 256)),
    "distilgpt2 with labels, TorchScript, eager, 1024 tokens": partial(
        with_labels, "distilbert/distilgpt2", "torchscript", "eager", 1024
    ),
    "SmolLM2 decoding, TorchScript, 512 past tokens": partial(decoding, 512),
    "SmolLM2 with labels, 16 tokens": partial(with_labels, SMOLLM, "dynamo", "sdpa", 16),
    "dinov2-small, 16 patches": partial(dinov2, 56),
    "flan-t5-small's encoder, 16 tokens": partial(flan_t5, (1, 16)),
    "all-MiniLM-L6-v2, 16 tokens": partial(minilm, (1, 16)),
    "Kokoro-82M, 40 tokens": kokoro,
    "piper ljspeech-medium, 100 phonemes": piper,
    "DenseNet-121, 224 x 224": densenet,
    "DETR-ResNet-50, 480 x 640": detr,
}
