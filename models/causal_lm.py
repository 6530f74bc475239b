"""Exports a Hugging Face causal language model together with its loss. Needs `opfuse[export]`.

python -m opfuse.models.causal_lm distilbert/distilgpt2 -o distilgpt2.onnx --exporter dynamo
"""

import argparse
from pathlib import Path
from typing import Any

from opfuse.errors import OpfuseError

EXPORTERS = ("dynamo", "torchscript")


def load(name: str, attention: str = "eager") -> Any:
    """A torch module from (input_ids, labels) to the mean loss. `name` is a hub name or a folder."""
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

        def forward(self, input_ids: Any, labels: Any) -> Any:
            mask = torch.ones_like(input_ids)
            return self.lm(input_ids=input_ids, attention_mask=mask, labels=labels, use_cache=False).loss

    return WithLoss().eval()


def export(module: Any, path: Path, exporter: str = "dynamo", opset: int | None = None) -> None:
    """Export with dynamic `batch` and `seq` dimensions."""
    import torch

    tokens = torch.arange(16).reshape(2, 8)
    axes = {0: "batch", 1: "seq"}
    dynamic = {"input_ids": axes, "labels": axes}
    is_dynamo = exporter == "dynamo"
    torch.onnx.export(
        module,
        (tokens, tokens.clone()),
        str(path),
        input_names=list(dynamic),
        output_names=["loss"],
        dynamo=is_dynamo,
        opset_version=opset or (20 if is_dynamo else 17),
        **{"dynamic_shapes" if is_dynamo else "dynamic_axes": dynamic},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Export a causal language model with its loss to ONNX.")
    parser.add_argument("model", help="a Hugging Face model name, or a folder")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--attention", choices=("eager", "sdpa"), default="eager")
    arguments = parser.parse_args()
    try:
        export(
            load(arguments.model, arguments.attention), arguments.output, arguments.exporter, arguments.opset
        )
    except OpfuseError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
