"""Cuts a rewritten site out of both models, as two small models with the same inputs."""

from collections.abc import Callable, Collection, Iterable, Sequence

import onnx_ir as ir

from opfuse.core import io
from opfuse.core.graph import graphs
from opfuse.core.graph.facts import LABEL_TYPES, dtype_of, facts_of
from opfuse.core.inference.declarations import declare
from opfuse.core.inference.engine import RANDOM_OPS
from opfuse.core.operators.operator import DOMAIN
from opfuse.errors import OpfuseError
from opfuse.runtime.memory import available_bytes
from opfuse.verification.diff import Diff

_NEARBY_NODES = 48


def _can_run(value: ir.Value) -> bool:
    node = value.producer()
    return (
        node is not None
        and node.domain in ("", DOMAIN)
        and node.op_type not in RANDOM_OPS
        and not list(graphs.subgraphs(node))
    )


def _operands(node: ir.Node) -> list[ir.Value]:
    """With the outer values that its subgraphs read."""
    own = {inner for graph in graphs.subgraphs(node) for inner in graphs.graphs_within(graph)}
    return [value for value in graphs.values_read(node) if value.graph not in own]


def _cone(
    results: Sequence[ir.Value], is_cut: Callable[[ir.Value], bool]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that compute the results, and the values at which that stops."""
    nodes: dict[ir.Node, None] = {}
    leaves, pending = [], list(results)
    seen = set(results)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or (value not in results and is_cut(value)):
            leaves.append(value)
        else:
            nodes[node] = None
            fresh = [each for each in dict.fromkeys(_operands(node)) if each not in seen]
            seen.update(fresh)
            pending.extend(fresh)
    return list(nodes), leaves


def _between(value: ir.Value, others: Collection[ir.Value]) -> list[ir.Value]:
    """If the value is computed from one of the others nearby, the values on the way, itself included."""
    paths = [[value]]
    for path in paths:
        node = path[-1].producer()
        if node is None or not _can_run(path[-1]) or node.op_type == "Shape" or len(paths) > _NEARBY_NODES:
            continue
        if any(each in others for each in node.inputs):
            return path
        paths.extend([*path, each] for each in node.inputs if each and not facts_of(each).constant)
    return []


def _sharing_labels(diff: Diff, site: ir.Value) -> list[ir.Value]:
    """The sites behind any fused node of this one that takes labels, which may be those of another loss."""
    nodes, _ = _cone([site], lambda value: value in diff.twins)
    fused = (node for node in nodes if node.domain == DOMAIN and node.op_type != "Elementwise")
    labelled = (node for node in fused if any(dtype_of(each) in LABEL_TYPES for each in _operands(node)))
    reached = dict.fromkeys(value for node in labelled for value in node.outputs)
    pending = list(reached)
    for value in pending:
        later = () if value in diff.twins else (each for node in value.consumers() for each in node.outputs)
        fresh = [each for each in later if each.graph is site.graph and each not in reached]
        reached.update(dict.fromkeys(fresh))
        pending.extend(fresh)
    return [each for each in reached if each in diff.twins]


class Cut:
    """Both versions of a site, from the values that they share."""

    def __init__(self, diff: Diff, site: ir.Value, shared: Collection[ir.Value]) -> None:
        self.site, self.twin = site, diff.twins[site]
        # The other results of the site's node. The original must compute them too, or it would accept
        # inputs that do not fit together.
        node = site.producer()
        self.is_expression = node is not None and (node.domain, node.op_type) == (DOMAIN, "Elementwise")
        own = node.outputs if node is not None and node.domain == DOMAIN else ()
        others = dict.fromkeys([*own, *_sharing_labels(diff, site)])
        self._siblings = [diff.twins[each] for each in others if each is not site and each in diff.twins]
        # The original's values that stay inside: one version may read what the other works out itself.
        inside = set(self._siblings)

        def is_cut(value: ir.Value) -> bool:
            dtype = dtype_of(value)
            # Shapes, indices and masks only make sense together, so they are computed, not made up.
            is_data = dtype is not None and dtype.is_floating_point() and not facts_of(value).constant
            return value in shared and (not _can_run(value) or (is_data and value not in inside))

        while True:
            self.old = _cone([self.twin], is_cut)
            self.with_siblings = _cone([self.twin, *self._siblings], is_cut) if self._siblings else self.old
            self.new = _cone([site], lambda value: value in diff.twins and is_cut(diff.twins[value]))
            new_leaves = [diff.twins.get(value, value) for value in self.new[1]]
            leaves = [*self.with_siblings[1], *new_leaves]
            self.inputs = [value for value in dict.fromkeys(leaves) if not facts_of(value).constant]
            # An expression holds for any inputs. Following each back to a shared mask would take in the whole model.
            free = set(new_leaves).intersection(self.with_siblings[1]) if self.is_expression else set()
            more = {each for value in set(self.inputs) - free for each in _between(value, self.inputs)}
            if more <= inside:
                break
            inside |= more

    def before(self, original: ir.Model, *inner: ir.Value) -> io.Serialized:
        """The site's result is the first output. The `inner` values come last."""
        results = dict.fromkeys([self.twin, *self._siblings, *inner])
        return _as_model(original, results, *self.with_siblings)

    def after(self, fused: ir.Model) -> io.Serialized:
        return _as_model(fused, [self.site], *self.new)


def _as_model(
    like: ir.Model, results: Iterable[ir.Value], nodes: Iterable[ir.Node], leaves: Iterable[ir.Value]
) -> io.Serialized:
    copies: dict[ir.Value | None, ir.Value | None] = {None: None}

    def copy(value: ir.Value) -> ir.Value:
        new = copies[value] = ir.Value(name=value.name)
        new.meta.update(value.meta)
        return new

    inputs: list[ir.Value] = []
    stored: list[ir.Value] = []
    for leaf in leaves:
        new = copy(leaf)
        declare(new)
        if facts_of(leaf).constant:
            new.const_value = leaf.const_value
        (stored if facts_of(leaf).constant else inputs).append(new)
    outputs = {node: [copy(value) for value in node.outputs] for node in nodes}
    body = [
        ir.Node(
            node.domain,
            node.op_type,
            [copies[each] for each in node.inputs],
            node.attributes.values(),
            overload=node.overload,
            outputs=made,
        )
        for node, made in outputs.items()
    ]
    last = [value for result in results if (value := copies[result]) is not None]
    for value in [*last, *(value for node in body if node.domain == DOMAIN for value in node.outputs)]:
        declare(value)
    imports = {domain: version for domain, version in like.opset_imports.items() if domain in ("", DOMAIN)}
    graph = ir.Graph(inputs, last, nodes=body, initializers=stored, opset_imports=imports, name="site")
    graphs.sort(graph)
    called = {node.op_identifier() for node in body}
    functions = [function for key, function in like.functions.items() if key in called]
    serialized = io.serialize(ir.Model(graph, ir_version=max(like.ir_version, 4), functions=functions))
    if 4 * serialized.size() > available_bytes():
        raise OpfuseError("its weights are too large for memory")
    return serialized
