"""Files that are not ONNX's binary format: its text formats, and what people mistake for a model."""

import itertools
import re
import warnings
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format

from opfuse.core.graph import limits
from opfuse.errors import OpfuseError

HEAD_BYTES = 512

_MISTAKES = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the model; run `git lfs pull`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)",
        "an HTML page; download the raw file instead",
    ),
    (
        rb"(?s)PK\x03\x04.*data\.pkl|\x80[\x02-\x05]",
        "a PyTorch checkpoint or a pickle; export it with torch.onnx.export",
    ),
    (
        rb"PK\x03\x04",
        "a zip archive, such as a PyTorch checkpoint or an .npz file; opfuse needs an .onnx file",
    ),
    (rb"(?s)....ORTM", "in ONNX Runtime's .ort format; use the .onnx file that it was made from"),
    (rb'(?s)....\0\0\0\0\{"', "a safetensors file, which holds no graph; export the model to ONNX"),
    (rb"GGUF", "a GGUF file; export the model to ONNX"),
    (rb"\x1f\x8b", "compressed with gzip; unpack it first"),
)
_PARSE_ERRORS = (
    json_format.ParseError,
    text_format.ParseError,
    onnx.parser.ParseError,
    ValueError,
    RuntimeError,
)


def refuse_mistakes(head: bytes) -> None:
    for signature, what in _MISTAKES:
        if re.match(signature, head):
            raise OpfuseError(f"not an ONNX model: it is {what}")


def is_text(head: bytes) -> bool:
    return bool(head.strip()) and not re.search(rb"[\x00-\x08\x0e-\x1f]", head)


def parse_text(data: bytes) -> onnx.ModelProto:
    """Goes by the contents, since ONNX's three text formats share their file names with much else."""
    text = data.decode("utf-8-sig", "replace")
    brackets = re.findall(r"[{}()]", re.sub(r'"(?:[^"\\]|\\.)*"', "", text))
    # ONNX's parser recurses without a limit. A subgraph costs three levels in the other two formats.
    if (
        max(itertools.accumulate(1 if each in "{(" else -1 for each in brackets), default=0)
        > 4 * limits.MAX_NESTING
    ):
        raise OpfuseError(limits.TOO_DEEP)
    start = re.sub(r"(?m)^\s*#.*$", "", text[: 1 << 16]).lstrip()[:1]
    try:
        if start == "{":
            return json_format.Parse(text, onnx.ModelProto())
        return onnx.parser.parse_model(text) if start == "<" else text_format.Parse(text, onnx.ModelProto())
    except _PARSE_ERRORS as error:
        detail = " ".join(str(error).split())[:200]
        raise OpfuseError(
            f"not an ONNX model: it is text, in none of ONNX's text formats ({detail})"
        ) from error


def text_format_for(path: Path) -> str | None:
    """The text format that onnx.load would expect of this file name."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
    return None if name == "protobuf" else name


def to_text(proto: onnx.ModelProto, name: str) -> bytes:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ONNX calls its own syntax experimental
        return bytes(onnx.serialization.registry.get(name).serialize_proto(proto))
