"""What lies between the rewritten sites and the outputs."""

from collections.abc import Iterator

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import dtype_of, facts_of
from opfuse.verification.comparison import narrowest
from opfuse.verification.diff import Diff


def working_dtypes(node: ir.Node) -> Iterator[ir.DataType | None]:
    """The dtypes in which a node may round. A weight that is merely stored in 16 bits does not count."""
    for value in *node.inputs, *node.outputs:
        if value is not None and not facts_of(value).constant:
            yield dtype_of(value)


def _data_sources(node: ir.Node) -> list[ir.Value]:
    """The values whose rounding can show in the node's float results."""
    if graphs.is_op(node, "Shape", "Size"):
        return []
    results = [value for graph in graphs.subgraphs(node) for value in graph.outputs]
    return [value for value in (*node.inputs, *results) if value is not None]


def narrowest_on_path(original: ir.Model, diff: Diff) -> dict[ir.Value, ir.DataType | None]:
    """For each of the original's values that a rewrite reaches, the narrowest float type on the way.

    The fused model has no say: a rewrite that rounds more than the original must not excuse itself.
    """
    kept = set(diff.twins.values()) - {diff.twins[site] for site in diff.sites}
    reached: dict[ir.Value, ir.DataType | None] = {}

    def walk(graph: ir.Graph) -> None:
        for node in graph:
            for inner in graphs.subgraphs(node):
                walk(inner)
            sources = [reached[value] for value in _data_sources(node) if value in reached]
            for value in node.outputs:
                if sources or value not in kept:
                    reached[value] = narrowest([*sources, *working_dtypes(node)])

    walk(original.graph)
    return reached
