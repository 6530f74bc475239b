"""The folder `whole_model/`: its models, each verified, and what the manifest says of them."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opfuse.ascend import fixups, plugin, scripts, verdicts, whole_model
from opfuse.ascend.input_shapes import InputShapes
from opfuse.ascend.kernels import Kernels
from opfuse.ascend.tensors import Size
from opfuse.core import io
from opfuse.core.io import protos
from opfuse.core.operators.operator import Operator
from opfuse.deployment.yardstick import Check, Yardstick
from opfuse.hardware.chips import Chip

# Contents by path within the folder. A dict or a list is written as JSON.
Files = dict[str, str | bytes | dict[str, Any] | list[Any] | io.Serialized]


@dataclass(frozen=True)
class Whole:
    files: Files
    notes: list[str]
    # Its part of the manifest.
    keys: dict[str, Any]


NOTHING = Whole(
    {},
    [],
    {"whole_models": {}, "verdicts": [], "judged_nodes": 0, "built_in_sites": [], "needs_input_shape": False},
)


def judged(model: io.Serialized, with_plugins: Sequence[Operator] = ()) -> tuple[list[dict[str, Any]], int]:
    """A record for each node that is not confirmed, and how many were judged: all but those `with_plugins`."""
    own = {operator.name for operator in with_plugins}
    found = [each for each in verdicts.judge(model.skeleton) if each.op_type not in own]
    return [dataclasses.asdict(each) for each in found if each.verdict != verdicts.CONFIRMED], len(found)


def _model_record(model: io.Serialized, check: Check) -> dict[str, Any]:
    counts = Counter(node.op_type for node in protos.nodes(model.skeleton))
    return {
        "opset": whole_model.opset_of(model),
        "node_count": counts.total(),
        "npu_nodes": {name: count for name, count in sorted(counts.items()) if name.startswith("NPU")},
        "verification": dataclasses.asdict(check),
    }


def _plugin_files(models: whole_model.WholeModels) -> Files:
    files: Files = {}
    for operator in models.kept:
        stem = operator.name.lower()
        while f"whole_model/{stem}_plugin.cc" in files:  # as for a plugin's RMSNorm beside RmsNorm
            stem += "_"
        opsets = sorted({*whole_model.DOCUMENTED_OPSETS, models.opset})
        files[f"whole_model/{stem}_plugin.cc"] = plugin.source(operator, opsets)
    return files


def build(
    model: ir.Model,
    grouped: ir.Model,
    kernels: Kernels,
    chip: Chip,
    sizes: Mapping[str, Size],
    shapes: InputShapes,
    yardstick: Yardstick,
    is_float16: bool,
) -> Whole:
    """Uses up the model, and `grouped`, which is the same after the pass `elementwise`.

    Raises CheckFailedError if a model differs from the original.
    """
    for source in {model, grouped} if shapes.renamed else ():
        fixups.rename_inputs(source)
    models = whole_model.whole_models(model, chip, sizes, grouped, kernels.by_node)
    notes = [*models.notes, *shapes.notes]
    checks: dict[str, Check] = {}
    for name, runnable in models.runnable.items():
        if "expanded" in checks and runnable is models.expanded:
            checks[name] = checks["expanded"]
        else:
            checks[name] = yardstick.check(f"{name}.onnx", runnable, shapes.renamed, is_float16)
    files: Files = {f"whole_model/{name}.onnx": each for name, each in models.by_name.items()}
    files[scripts.WHOLE_MODEL_SCRIPT] = scripts.whole_model_script(chip, shapes, notes)
    with_plugins = [*models.kept, *(kernel.operator for kernel in kernels.distinct)]
    records, count = judged(models.expanded) if models.expanded else judged(models.fused, with_plugins)
    keys = {
        "whole_models": {name: _model_record(each, checks[name]) for name, each in models.by_name.items()},
        "verdicts": records,
        "judged_nodes": count,
        "built_in_sites": [dataclasses.asdict(site) for site in models.sites],
        "needs_input_shape": bool(shapes.obstacle),
    }
    return Whole(files | _plugin_files(models), notes, keys)
