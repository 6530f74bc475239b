"""Puts new nodes into a graph."""

from collections.abc import Callable

import onnx_ir as ir

from opfuse.core.building.builder import Builder
from opfuse.core.graph.names import Names


def place(
    b: Builder, names: Names, stem: str, insert: Callable[[list[ir.Node]], None], main: ir.Graph
) -> None:
    """Name what the builder holds and insert its nodes. Constants go to the main graph, which all can read."""
    for value in b.constants:
        value.name = names.fresh(f"{stem}_constant")
        main.register_initializer(value)
    for node in b.nodes:
        node.name = names.fresh(f"{stem}_{node.op_type}")
        node.outputs[0].name = names.fresh(f"{node.name}_output")
    insert(b.nodes)
