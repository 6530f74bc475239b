"""Where a model's time goes, and what fusion can do about each share."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from opfuse import plugins
from opfuse.core import io, progress
from opfuse.core.graph import graphs
from opfuse.core.graph.names import Names
from opfuse.core.inference import infer, interface
from opfuse.core.rules.inlining import Inlining
from opfuse.errors import OpfuseError
from opfuse.optimizer import name_of
from opfuse.profiling import attribution, kinds, tracing
from opfuse.profiling.inputs import runnable_inputs, shapes_of
from opfuse.profiling.sites import Mark, Site, find_sites
from opfuse.profiling.tracing import Kernel
from opfuse.report.profile import Profile
from opfuse.report.shares import Block, OperatorTime
from opfuse.runtime import marking

# An older ONNX Runtime may write names into its profile's JSON as they are.
_NOT_ESCAPED = re.compile(r'["\\\x00-\x1f]')


def _prepare(model: ir.Model) -> None:
    """Open the local functions, and give each node and each result a name that identifies it in the whole model."""
    Inlining(model).drop_uncalled()
    names, nodes = Names(model), list(graphs.all_nodes(model.graph))
    for group in nodes, [value for node in nodes for value in node.outputs if value.name]:
        seen: set[str | None] = {None, ""}
        for each in group:
            plain = _NOT_ESCAPED.sub("_", each.name or "node")
            if each.name in seen or each.name != plain:
                each.name = names.fresh(plain)
            seen.add(each.name)
    infer(model)
    marking.mark_if_ready(model)


class _Cost(NamedTuple):
    """One kernel's time."""

    operator: str
    mark: Mark
    seconds: float
    is_product: bool


def _cost(kernel: Kernel, seconds: float, sources: Sequence[ir.Node], sites: Mapping[ir.Node, Site]) -> _Cost:
    """ONNX Runtime may merge nodes across the edge of a site. The side with most of them gets the time."""
    site = statistics.mode([sites.get(node) for node in sources] or [None])
    op_type = sources[0].op_type if len(sources) == 1 else kernel.op_type
    mark = site.mark if site else Mark(kinds.of_operator(op_type), "not ours")
    return _Cost(kernel.operator, mark, seconds, kinds.is_heavy(op_type))


def _blocks(costs: Sequence[_Cost], sites: Iterable[Site]) -> list[Block]:
    """A block whose sites ONNX Runtime has folded into their neighbours takes no time."""
    counts = Counter(site.mark for site in dict.fromkeys(sites))
    blocks = []
    for mark in dict.fromkeys([*(cost.mark for cost in costs), *counts]):
        own = [cost for cost in costs if cost.mark == mark]
        seconds = sum(cost.seconds for cost in own)
        products = sum(cost.seconds for cost in own if cost.is_product)
        count = counts[mark] or len(own)
        blocks.append(Block(count=count, seconds=seconds, product_seconds=products, **mark._asdict()))
    return sorted(blocks, key=lambda each: -each.seconds)


def _operators(costs: Sequence[_Cost]) -> list[OperatorTime]:
    parts: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for cost in costs:
        parts[cost.operator][cost.mark.status] += cost.seconds
    counts = Counter(cost.operator for cost in costs)
    times = (OperatorTime(name, counts[name], sum(each.values()), dict(each)) for name, each in parts.items())
    return sorted(times, key=lambda each: -each.seconds)


def profile(
    path_or_model_proto: io.ModelSource,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    threads: int = 0,
) -> Profile:
    """Run a model, fused or not, and say where its time goes and the most that fusion could gain.

    It runs on `inputs`, or on generated ones with the sizes in `dims`. 0 `threads` is ONNX Runtime's choice.
    """
    if not isinstance(threads, int) or threads < 0:
        raise OpfuseError(f"the number of threads must be 0 or more, not {threads!r}")
    plugins.load_installed()
    progress.step("Reading the model")
    model = io.load(path_or_model_proto)
    _prepare(model)
    sized = model
    if dims:  # in a copy, since ONNX Runtime would fold more of a model in which they are fixed
        sized = io.load(path_or_model_proto)
        interface.fix_dimensions(sized, dims)
        infer(sized)
    given = None if inputs is None else interface.conform(sized, inputs)
    progress.step("Running the model")
    with tracing.tracer(io.serialize(model), threads) as tracer:
        feed = runnable_inputs(sized, tracer) if given is None else given
        trace = tracer.trace(feed)
    sources = attribution.source_nodes(model, trace.kernels)
    sites = find_sites(model)
    costs = [_cost(kernel, seconds, sources[kernel], sites) for kernel, seconds in trace.seconds.items()]
    name, blocks = name_of(path_or_model_proto, model), _blocks(costs, sites.values())
    return Profile(name, shapes_of(feed), threads, trace.runs, trace.run_seconds, blocks, _operators(costs))
