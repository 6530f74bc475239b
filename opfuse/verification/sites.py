"""Checks each rewritten site alone: both versions are cut out at the same values, and run on random ones."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from opfuse.core import graphs, io, progress
from opfuse.core.facts import Array, dtype_of, facts_of
from opfuse.core.inference.declarations import declare
from opfuse.core.inference.engine import RANDOM_OPS
from opfuse.core.operator import DOMAIN
from opfuse.core.report import Verdict
from opfuse.errors import CheckFailedError, OpfuseError, counted
from opfuse.runtime.memory import available_bytes
from opfuse.runtime.runner import RunError, Runner
from opfuse.verification.comparison import compare, loosest_tolerance
from opfuse.verification.diff import Diff, site_name
from opfuse.verification.inputs import TRIALS, generate

_NEARBY_NODES = 48
_SAMPLES = 2


def _can_run(value: ir.Value) -> bool:
    node = value.producer()
    return (
        node is not None
        and node.domain in ("", DOMAIN)
        and node.op_type not in RANDOM_OPS
        and not list(graphs.subgraphs(node))
    )


def _cone(result: ir.Value, is_cut: Callable[[ir.Value], bool]) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that compute the result, and the values at which that stops."""
    nodes: dict[ir.Node, None] = {}
    leaves, pending = [], [result]
    seen = {result}
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or (value is not result and is_cut(value)):
            leaves.append(value)
        else:
            nodes[node] = None
            fresh = [each for each in dict.fromkeys(node.inputs) if each is not None and each not in seen]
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


class _Cut:
    def __init__(self, diff: Diff, site: ir.Value, shared: Collection[ir.Value]) -> None:
        # The original's values that stay inside: one version may read what the other works out itself.
        inside: set[ir.Value] = set()

        def is_cut(value: ir.Value) -> bool:
            dtype = dtype_of(value)
            # Shapes, indices and masks only make sense together, so they are computed, not made up.
            is_data = dtype is not None and dtype.is_floating_point() and not facts_of(value).constant
            return value in shared and (not _can_run(value) or (is_data and value not in inside))

        while True:
            self.old = _cone(diff.twins[site], is_cut)
            self.new = _cone(site, lambda value: value in diff.twins and is_cut(diff.twins[value]))
            leaves = [*self.old[1], *(diff.twins.get(value, value) for value in self.new[1])]
            self.inputs = [value for value in dict.fromkeys(leaves) if not facts_of(value).constant]
            more = {each for value in self.inputs for each in _between(value, self.inputs)}
            if more <= inside:
                break
            inside |= more


def _as_model(
    like: ir.Model, result: ir.Value, nodes: Iterable[ir.Node], leaves: Iterable[ir.Value]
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
            outputs=made,
        )
        for node, made in outputs.items()
    ]
    last = copies[result]
    assert last is not None
    for value in [last, *(value for node in body if node.domain == DOMAIN for value in node.outputs)]:
        declare(value)
    imports = {domain: version for domain, version in like.opset_imports.items() if domain in ("", DOMAIN)}
    graph = ir.Graph(inputs, [last], nodes=body, initializers=stored, opset_imports=imports, name="site")
    graphs.sort(graph)
    serialized = io.serialize(ir.Model(graph, ir_version=max(like.ir_version, 4)))
    if 4 * serialized.size() > available_bytes():
        raise OpfuseError("its weights are too large for memory")
    return serialized


def _runner(model: io.Serialized, is_original: bool) -> Callable[[Mapping[str, Array]], Any]:
    names = [each.name for each in model.skeleton.graph.input]
    try:
        session = Runner.of(model, threads=1)
    except RunError:
        if not is_original:
            raise
        return lambda feed: _by_reference(model, {name: feed[name] for name in names})
    return lambda feed: next(iter(session({name: feed[name] for name in names}).values()))


def _by_reference(model: io.Serialized, feed: dict[str, Array]) -> Any:
    """For what ONNX Runtime has no kernel for, such as bfloat16 arithmetic."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(next(iter(ReferenceEvaluator(model.to_proto()).run(None, feed))))
    except Exception as error:  # the evaluator lets any kind through
        raise RunError(f"neither ONNX Runtime nor ONNX's evaluator runs it: {error}") from error


def _check(original: ir.Model, fused: ir.Model, diff: Diff, site: ir.Value, cut: _Cut) -> float:
    """The worst error. Raises CheckFailedError for a mismatch, and OpfuseError if nothing could be compared."""
    before = _runner(_as_model(original, diff.twins[site], *cut.old), is_original=True)
    after = _runner(_as_model(fused, site, *cut.new), is_original=False)
    dtypes = {dtype_of(value) for node in cut.old[0] for value in (*node.inputs, *node.outputs) if value}
    tolerance = loosest_tolerance(dtypes)
    errors: list[float] = []
    for seed, trial in enumerate(TRIALS):
        feed = generate(cut.inputs, trial, seed)
        try:
            expected = before(feed)
        except RunError:
            continue
        try:
            difference = compare(expected, after(feed), tolerance)
        except RunError as error:
            raise CheckFailedError(f"the site {site_name(diff, site)} no longer runs. {error}") from error
        if difference.fault:
            raise CheckFailedError(f"the result of the site {site_name(diff, site)} {difference.fault}")
        errors += [difference.worst] * difference.informative
        if len(errors) == _SAMPLES:
            break
    if not errors:
        raise OpfuseError("it gives no finite number on generated inputs")
    return max(errors)


def verify_sites(original: ir.Model, fused: ir.Model, diff: Diff, why: str) -> Verdict:
    """`why` says what kept the whole model from being compared."""
    errors: dict[str, float] = {}
    unchecked: list[str] = []
    shared = set(diff.twins.values())
    for number, site in enumerate(diff.sites, 1):
        progress.step(f"Checking site {number} of {len(diff.sites)}")
        try:
            errors[f"{site.name}"] = _check(original, fused, diff, site, _Cut(diff, site, shared))
        except CheckFailedError:
            raise
        except OpfuseError as error:
            unchecked.append(f"{site_name(diff, site)}: {error}")
    whole = f"The whole model was not compared: {why}"
    if unchecked:
        share = f"{len(unchecked)} of {counted(len(diff.sites), 'rewritten result')}"
        return Verdict(
            "not possible", f"{share} could not be checked alone ({unchecked[0]}). {whole}", errors, "sites"
        )
    if diff.is_incomplete or not errors:
        return Verdict("not possible", f"the models have no sites to compare alone. {whole}")
    alone = f"each site alone agrees ({counted(len(diff.sites), 'result')}, worst error {max(errors.values()):.2g})"
    return Verdict("passed", f"{alone}. {whole}", errors, "sites")
