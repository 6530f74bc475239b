"""Names for new nodes and values."""

from collections import Counter

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.errors import OpfuseError


class Names:
    """Hands out names that no node or value of the model has, in any of its graphs."""

    def __init__(self, model: ir.Model) -> None:
        self._taken: set[str | None] = set()
        self._repeats: Counter[str] = Counter()
        for graph in graphs.graphs_within(model.graph):
            self._taken.update(value.name for value in graphs.defined_values(graph))
            self._taken.update(node.name for node in graph)

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._repeats[wish] += 1
            name = f"{wish}_{self._repeats[wish]}"
        self._taken.add(name)
        return name


def claim(model: ir.Model, name: str, names: Names) -> str:
    """Free a name for a new input or output. An inner value that has it gets another."""
    for graph in graphs.graphs_within(model.graph):
        for value in [each for each in graphs.defined_values(graph) if each.name == name]:
            if value.producer() is None or value in model.graph.outputs:
                raise OpfuseError(f"the model already has an input, weight or output named '{name}'")
            value.name = names.fresh(name)
    return name
