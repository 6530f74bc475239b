"""Which of a model's nodes each node of ONNX Runtime's optimised graph stands for.

Its optimiser merges, renames and inserts nodes, but the values that it keeps also keep their names. Those cut
both graphs into the same regions.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

import networkx as nx
import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import INT64, facts_of
from opfuse.core.operators.operator import DOMAIN
from opfuse.core.rules.calls import with_inner_nodes
from opfuse.profiling import kinds
from opfuse.profiling.tracing import Kernel


def _kept_values(model: ir.Model, kernels: Iterable[Kernel]) -> dict[str, ir.Value]:
    """The model's value for each output that has one. A node that only changed its layout is still itself."""
    nodes = {node.name: node for node in graphs.all_nodes(model.graph)}
    values = {value.name: value for node in nodes.values() for value in node.outputs}
    kept: dict[str, ir.Value] = {}
    for kernel in kernels:
        if (same := nodes.get(kernel.name)) and same.op_type == kernel.op_type:
            kept.update(zip(kernel.outputs, (each for each in same.outputs if each.name), strict=False))
        kept.update({name: values[name] for name in kernel.outputs if name in values})
    return kept


def _regions(kernels: Sequence[Kernel], kept: Container[str]) -> Iterable[set[Kernel]]:
    """The groups of nodes that ONNX Runtime's own values connect."""
    makers = {name: kernel for kernel in kernels for name in kernel.outputs if name not in kept}
    links: nx.Graph[Kernel] = nx.Graph()
    links.add_nodes_from(kernels)
    links.add_edges_from((makers[name], each) for each in kernels for name in each.inputs if name in makers)
    return list(nx.connected_components(links))


def _behind(results: Sequence[ir.Value], edge: Container[ir.Value]) -> list[ir.Node]:
    """The nodes that compute the results from the values at the edge. Sizes and constants were folded away."""
    nodes = list(dict.fromkeys(node for value in results if (node := value.producer())))
    seen = set(nodes)
    for node in nodes:
        for value in graphs.values_read(node):
            source, facts = value.producer(), facts_of(value)
            if (
                source
                and source not in seen
                and not (value in edge or facts.constant or facts.dtype == INT64)
            ):
                seen.add(source)
                nodes.append(source)
    return nodes


def _share_out(kernels: Sequence[Kernel], nodes: list[ir.Node]) -> Iterator[tuple[Kernel, list[ir.Node]]]:
    """Within a region, a kernel does the work of the nodes of its own kind, if there are any."""
    by_kind = defaultdict(list)
    for node in nodes:
        by_kind[kinds.of_operator(node.op_type)].append(node)
    unlike = []
    for kernel in kernels:
        kind = kinds.of_operator(kernel.op_type)
        if kind in by_kind:
            yield kernel, by_kind[kind]
        elif (
            kind == kinds.MOVEMENT
        ):  # a part of a fused node's function, or ONNX Runtime's own change of layout
            yield kernel, [node for node in nodes if node.domain == DOMAIN]
        else:
            unlike.append(kernel)
    light = [node for node in reversed(nodes) if not kinds.is_heavy(node.op_type)] or nodes
    # Each node may have become another operator, as a Mul becomes a convolution. Otherwise they were merged.
    for index, kernel in enumerate(unlike):
        yield kernel, [light[index]] if len(light) == len(unlike) else light


def source_nodes(model: ir.Model, kernels: Sequence[Kernel]) -> dict[Kernel, list[ir.Node]]:
    """The nodes whose work each kernel does. The model's names must be unique, and it needs its facts."""
    kept = _kept_values(model, kernels)
    edge, place = set(kept.values()), {kernel: index for index, kernel in enumerate(kernels)}
    sources = {}
    for region in _regions(kernels, kept):
        members = sorted(region, key=place.__getitem__)
        nodes = _behind([kept[name] for each in members for name in each.outputs if name in kept], edge)
        if not any(each.bodies for each in members):  # an If whose branch is known becomes that branch
            nodes = list(with_inner_nodes(nodes))
        for kernel, share in _share_out(members, nodes):
            makers = [kept[name].producer() for name in kernel.outputs if name in kept]
            sources[kernel] = [node for node in makers if node and node.op_type == kernel.op_type] or share
    return sources
