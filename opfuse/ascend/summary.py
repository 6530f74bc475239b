"""What a manifest means to a user: for the command's output, and for the folder's README."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opfuse.errors import counted

Record = Mapping[str, Any]


def _grouped(records: Iterable[Record], *keys: str) -> dict[tuple[Any, ...], list[Record]]:
    groups: dict[tuple[Any, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record.get(key) for key in keys), []).append(record)
    return groups


def _nodes(group: Sequence[Record], kind: str) -> str:
    return f"{counted(len(group), f'{kind} node')}, {'at' if len(group) == 1 else 'first at'} {group[0]['node']!r}"


def verdict_lines(records: Sequence[Record], node_count: int) -> list[str]:
    """`records` are the verdicts of the nodes that are not confirmed."""
    refused = sum(each["verdict"] == "refused" for each in records)
    lines = [
        f"ATC's parser, on {counted(node_count, 'standard node')}: {node_count - len(records)} confirmed, "
        f"{refused} refused, {len(records) - refused} not found"
    ]
    for (verdict, op_type, reason, cure), group in _grouped(
        records, "verdict", "op_type", "reason", "cure"
    ).items():
        lines.append(
            f"  {verdict.capitalize()} ({_nodes(group, op_type)}): {reason}"
            + (f". Cure: {cure}" if cure else "")
        )
    if refused:
        lines.append("The whole model will not compile, or not rightly, until the refused nodes are cured.")
    return lines


def _float16_lines(kept: Sequence[Record]) -> list[str]:
    lines = [f"Converted float32 to float16; {counted(len(kept), 'node')} stayed float32"]
    for (reason,), group in _grouped(kept, "reason").items():
        kinds = ", ".join(dict.fromkeys(each["op_type"] for each in group))
        lines.append(f"  {_nodes(group, kinds)}: {reason}")
    return lines


def _model_lines(models: Mapping[str, Record]) -> list[str]:
    lines, earlier_detail = [], None
    for name, record in models.items():
        if name == "built_in" and record == models["expanded"]:
            lines.append("built_in.onnx: the same, since no node has an NPU* form here")
            continue
        check = record["verification"]
        special = "".join(f", {count} {op_type}" for op_type, count in record["npu_nodes"].items())
        outcome = "Verified" if check["status"] == "passed" else "Not verified"
        outcome += " likewise" if check["detail"] == earlier_detail else f": {check['detail']}"
        contents = f"opset {record['opset']}, {counted(record['node_count'], 'node')}{special}"
        lines.append(f"{name}.onnx: {contents}. {outcome}")
        earlier_detail = check["detail"]
    return lines


def _error_lines(models: Mapping[str, Record]) -> list[str]:
    worst: dict[str, float] = {}
    for record in models.values():
        for output, error in record["verification"]["errors"].items():
            worst[output] = max(error, worst.get(output, 0))
    return [f"  {output!r}: error of at most {error:.2g} of its size" for output, error in worst.items()]


def findings(manifest: Record) -> list[str]:
    models = manifest["whole_models"]
    lines = _model_lines(models)
    if manifest["precision"] == "fp16":
        lines = [*_float16_lines(manifest["kept_float32"]), *lines, *_error_lines(models)]
    standard = (site for site in manifest["built_in_sites"] if not site["npu_type"])
    for (operator, reason), group in _grouped(standard, "operator", "reason").items():
        lines.append(f"Standard nodes in built_in.onnx ({_nodes(group, operator)}): {reason}")
    if generated := manifest["kernels"]:
        lines.append(f"Generated {counted(len(generated), 'Ascend C operator')} in kernels/")
    if models:
        lines += verdict_lines(manifest["verdicts"], manifest["judged_nodes"])
    return lines


def routes(manifest: Record) -> list[tuple[str, str]]:
    """Each command, as run in the folder, with what it compiles. The one to try first comes first."""
    models, found = manifest["whole_models"], []
    if models.get("built_in", {}).get("npu_nodes"):
        found.append(
            (
                "whole_model/compile.sh built_in",
                "the whole model, with fused nodes that ATC's own plugins parse",
            )
        )
    if "expanded" in models:
        found.append(("whole_model/compile.sh", "the whole model, in standard nodes"))
    if "fused" in models:
        found.append(
            (
                "whole_model/compile.sh fused",
                "the whole model with more fused nodes, once its parser plugins "
                f"{'and kernels ' * bool(manifest['kernels'])}are installed",
            )
        )
    if manifest["needs_input_shape"]:
        found = [(f"{command} --input_shape=INPUT:SIZES", what) for command, what in found]
    if any("entry" in node for node in manifest["nodes"]):
        found.append(("compile.sh", "each fused node as a single operator"))
    return found
