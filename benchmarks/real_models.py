"""Published models against stock ONNX Runtime. Needs `opfuse[export]` and access to huggingface.co."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from harness import measure_processes, memory, print_heading, print_row, race
from huggingface_hub import hf_hub_download

import opfuse
from opfuse.core.graph.facts import Array
from opfuse.models import causal_lm
from opfuse.runtime.runner import quiet_options

# The model, its inputs, and PyTorch's loss if it has one.
Case = tuple[Path, dict[str, Array], float | None]
random = np.random.default_rng(0)


def minilm(_: Path) -> Case:
    ids = random.integers(0, 30000, (8, 128))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), inputs, None


def piper(_: Path) -> Case:
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    # Noise scales of 0 make the voice deterministic.
    scales = np.array([0, 1, 0], np.float32)
    inputs = {"input": random.integers(1, 100, (1, 100)), "input_lengths": np.array([100]), "scales": scales}
    return Path(path), inputs, None


def densenet(_: Path) -> Case:
    """From ONNX's test data: the published graph, with constant weights."""
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_densenet121.onnx"
    return path, {"data_0": random.standard_normal((1, 3, 224, 224), np.float32)}, None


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
    return path, {"pixels": pixels.numpy()}, None


def start_up(original: Path, fused: Path) -> str:
    """What opening the fused model costs a fresh process, imports included, beyond opening the original."""
    program = "import {0}, sys; {0}.InferenceSession(sys.argv[1])"
    commands = {
        name: ("-c", program.format(name), path)
        for name, path in (("onnxruntime", original), ("opfuse", fused))
    }
    (stock_seconds, stock_peak), (seconds, peak) = measure_processes(commands, 3).values()
    return f"{seconds - stock_seconds:+.1f} s, {peak - stock_peak:+.0f} MiB"


def language_model(name: str, exporter: str, exports: Path) -> Case:
    module = causal_lm.load(name)
    path = exports / f"{name.split('/')[-1]}-{exporter}.onnx"
    if not path.exists():
        causal_lm.export(module, path, exporter)
    ids = random.integers(0, module.lm.config.vocab_size, (1, 1024))
    with torch.no_grad():
        loss = module(torch.from_numpy(ids), torch.from_numpy(ids)).item()
    return path, {"input_ids": ids, "labels": ids}, loss


CASES: dict[str, Callable[[Path], Case]] = {
    "all-MiniLM-L6-v2, 8 x 128": minilm,
    "piper ljspeech-medium, 100 phonemes": piper,
    "DenseNet-121, 224 x 224": densenet,
    "DETR-ResNet-50, 480 x 640": detr,
    **{
        f"{name.split('/')[-1]} with labels, {exporter}, 1024 tokens": partial(language_model, name, exporter)
        for name in ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
        for exporter in causal_lm.EXPORTERS
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="how long to time each model")
    parser.add_argument("--only", default="", help="only models whose name contains this")
    parser.add_argument("--exports", type=Path, default=Path("build/exports"), help="where exports are kept")
    arguments = parser.parse_args()
    arguments.exports.mkdir(parents=True, exist_ok=True)
    cases = {name: build(arguments.exports) for name, build in CASES.items() if arguments.only in name}
    print_heading(
        [
            "Model",
            "Fused",
            "ONNX Runtime, ms",
            "opfuse, ms",
            "Speed",
            "Peak memory, MiB",
            "Start-up",
            "Loss - PyTorch's",
        ],
        arguments.threads,
    )
    for name, (original, inputs, expected_loss) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            fused = Path(folder, "fused.onnx")
            result = opfuse.optimize(original, verify=False)
            result.save(fused)
            sites = ", ".join(
                f"{n} {rule}" for rule, n in Counter(f.rule for f in result.report.fused).items()
            )
            error = ""
            if expected_loss is not None:
                [loss] = opfuse.InferenceSession(fused, quiet_options(arguments.threads)).run(None, inputs)
                error = f"{loss - expected_loss:.0e}"
            job = original, fused, inputs, arguments.threads
            print_row(
                [name, sites, *race(*job, arguments.seconds), memory(*job), start_up(original, fused), error]
            )


if __name__ == "__main__":
    main()
