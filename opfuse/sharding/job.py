"""The whole job of `opfuse shard`."""

from __future__ import annotations

import os

import numpy as np
import onnx_ir as ir

from opfuse import one_pass, optimizer
from opfuse.core import io, progress
from opfuse.core.building import weights
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import MAX_TRACKED_ELEMENTS, facts_of, set_facts
from opfuse.core.inference.engine import RANDOM_OPS
from opfuse.core.io.loading import DEFER_BYTES
from opfuse.core.patterns import views
from opfuse.errors import OpfuseError
from opfuse.report.report import Report
from opfuse.sharding.reading import load_whole
from opfuse.sharding.splitting import heads_of
from opfuse.sharding.writing import Shards, write_shards


def _why_no_head(model: ir.Model, report: Report) -> str:
    misses = [
        each for each in report.declined if not each.lookalike and each.rule not in ("scale", "normalize")
    ]
    misses.sort(key=lambda each: each.rule != "lm-head")
    reasons = [f"{each.op_type} '{each.node}' was not fused: {each.reason}" for each in misses]
    why = [*reasons, *report.notes, "it needs a MatMul or Gemm whose logits feed only a cross-entropy loss"][
        0
    ]
    if any(f"{value.name}".endswith("_grad") for value in model.graph.outputs):
        return f"{why}. If this model is from `opfuse grad`, run `shard` or `optimize` before `grad`"
    return why


def _require_shardable(model: ir.Model, report: Report) -> None:
    if not heads_of(model):
        why = _why_no_head(model, report)
        raise OpfuseError(f"the model has no head with a loss to shard in its main graph; {why}")
    for node in graphs.all_nodes(model.graph):
        mode = graphs.optional_operand(node, 2)
        if graphs.is_op(node, *RANDOM_OPS) and (
            node.op_type != "Dropout" or (mode and views.scalar(mode) != 0)
        ):
            raise OpfuseError(
                f"{graphs.describe(node)} is random, so ranks would disagree; export in evaluation mode"
            )


def _gather_weights(model: ir.Model) -> None:
    """Make every large weight an initializer that goes to a data file, wherever the model had it."""
    graph = model.graph
    for node in [each for each in graph if graphs.is_op(each, "Constant") and "value" in each.attributes]:
        [old], tensor = node.outputs, node.attributes["value"].as_tensor()
        if (
            tensor.dtype.is_floating_point()
            and tensor.size > MAX_TRACKED_ELEMENTS
            and not old.is_graph_output()
        ):
            new = ir.Value(name=old.name, const_value=tensor)
            set_facts(new, facts_of(old))
            old.replace_all_uses_with(new)
            graph.remove(node, safe=True)
            graph.register_initializer(new)
    for value in graph.initializers.values():
        if (
            (stored := value.const_value) is not None
            and not stored.dtype.is_string()
            and stored.nbytes >= DEFER_BYTES
        ):
            value.const_value = weights.reshaped(stored, stored.shape.numpy())


def shard(source: io.ModelSource, folder: str | os.PathLike[str], ranks: int) -> Shards:
    """Write one model per rank, each with its slice of the head. The source may be fused, unfused or a shard folder."""
    if not isinstance(ranks, int | np.integer) or ranks < 1:
        raise OpfuseError(f"--ranks must be 1 or more, not {ranks!r}")
    progress.step("Reading the model")
    model = load_whole(source)
    one_pass.part(model)
    _require_shardable(model, optimizer.rewrite(model))
    _gather_weights(model)
    return write_shards(model, folder, int(ranks))
