"""Bounds on a model, far above real use, so that a hostile or broken one is refused quickly."""

import graphlib
from collections.abc import Iterable, Iterator

import onnx

from opfuse.errors import OpfuseError

MAX_NESTING = 24
MAX_FUNCTION_DEPTH = 32
# Counted with subgraphs, and with each call of a local function as its body.
MAX_NODES = 1_000_000
MAX_WALKS_OF_A_LOOP = 1024
# A larger constant expression is not worked out, and a rule that needs it declines.
MAX_FOLDED_ELEMENTS = 1 << 20
MAX_FOLDED_NODES = 64

TOO_DEEP = f"its subgraphs are nested more than {MAX_NESTING} deep"


def _calls(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[tuple[tuple[str, str, str], int]]:
    """Each node's operator, and how many subgraphs deep it lies."""
    if depth > MAX_NESTING:
        raise OpfuseError(TOO_DEEP)
    for node in nodes:
        yield (node.domain, node.op_type, node.overload), depth
        for attribute in node.attribute[:]:
            for graph in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                yield from _calls(graph.node, depth + 1)


def check(model: onnx.ModelProto) -> None:
    bodies = {(each.domain, each.name, each.overload): list(_calls(each.node)) for each in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    depths: dict[tuple[str, str, str], int] = {}
    callees = {key: [callee for callee, _ in body if callee in bodies] for key, body in bodies.items()}
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            sizes[key] = sum(sizes.get(callee, 1) for callee, _ in bodies[key])
            depths[key] = 1 + max((depths.get(callee, 0) + depth for callee, depth in bodies[key]), default=0)
            if depths[key] > MAX_FUNCTION_DEPTH:
                raise OpfuseError(f"its local functions are nested more than {MAX_FUNCTION_DEPTH} deep")
    except graphlib.CycleError as error:
        raise OpfuseError(
            f"the local function '{error.args[1][0][1]}' calls itself, which is a cycle"
        ) from None
    count = 0
    for key, _ in _calls(model.graph.node):
        if (count := count + sizes.get(key, 1)) > MAX_NODES:
            raise OpfuseError(f"it has more than {MAX_NODES} nodes, with its local functions written out")
