"""Exports a Hugging Face causal language model with its loss, or up to its logits. Needs `opfuse[export]`.

python -m opfuse.models.causal_lm distilbert/distilgpt2 -o distilgpt2.onnx --exporter dynamo
"""

import argparse
from pathlib import Path
from typing import Any

from opfuse.errors import OpfuseError

EXPORTERS = ("dynamo", "torchscript")


def load(name: str, attention: str = "eager") -> Any:
    """A torch module from (input_ids, labels) to the mean loss, or from input_ids alone to the logits.

    `name` is a hub name or a folder.
    """
    try:
        import torch
        import transformers
    except ImportError as error:
        raise OpfuseError(f"exporting needs {error.name}: install opfuse with its `export` extra") from error

    class WithLoss(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.lm = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, attn_implementation=attention
            )

        def forward(self, input_ids: Any, labels: Any = None) -> Any:
            mask = torch.ones_like(input_ids)
            result = self.lm(input_ids=input_ids, attention_mask=mask, labels=labels, use_cache=False)
            return result.logits if labels is None else result.loss

    return WithLoss().eval()


def export(
    module: Any, path: Path, exporter: str = "dynamo", opset: int | None = None, logits: bool = False
) -> None:
    """Export with dynamic `batch` and `seq` dimensions. With `logits`, the model takes no labels."""
    import torch

    tokens = torch.arange(16).reshape(2, 8)
    axes = {0: "batch", 1: "seq"}
    dynamic = {"input_ids": axes} if logits else {"input_ids": axes, "labels": axes}
    is_dynamo = exporter == "dynamo"
    torch.onnx.export(
        module,
        tuple(tokens.clone() for _ in dynamic),
        str(path),
        input_names=list(dynamic),
        output_names=["logits" if logits else "loss"],
        dynamo=is_dynamo,
        opset_version=opset or (20 if is_dynamo else 17),
        **{"dynamic_shapes" if is_dynamo else "dynamic_axes": dynamic},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Export a causal language model to ONNX.")
    parser.add_argument("model", help="a Hugging Face model name, or a folder")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--attention", choices=("eager", "sdpa"), default="eager")
    parser.add_argument("--logits", action="store_true", help="end in the logits, and not in the loss")
    arguments = parser.parse_args()
    try:
        module = load(arguments.model, arguments.attention)
        export(module, arguments.output, arguments.exporter, arguments.opset, arguments.logits)
    except OpfuseError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
