"""What rewrites did to a model's weights, so that a gradient can still be taken by their original names."""

import heapq
import itertools
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import FLOATING, facts_of
from opfuse.errors import OpfuseError

# A key of the model's metadata: a JSON list of Origins.
KEY = "opfuse.weights"
# How many values are looked at before the full walk.
_GLANCE = 16


@dataclass(frozen=True)
class Origin:
    """The weight `name`, of this shape, lives on as the initializer `now`, or was folded away by a pass."""

    name: str
    now: str = ""
    shape: tuple[int, ...] = ()
    transposed: bool = False
    negated: bool = False
    # Set if `now` is a weight in its own right, which stands in only as this node's input of this index.
    reader: str = ""
    index: int = 0
    folded_by: str = ""


def read(model: ir.Model) -> list[Origin]:
    try:
        entries = json.loads(model.metadata_props.get(KEY, "[]"))
        origins = [Origin(**{**each, "shape": tuple(each.get("shape", ()))}) for each in entries]
        blank = asdict(Origin(""))
        if any(
            type(value) is not type(blank[key]) for each in origins for key, value in asdict(each).items()
        ):
            raise TypeError("a field has the wrong type")
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise OpfuseError(
            f"the model's metadata {KEY} is damaged ({error}); optimise the original again"
        ) from error
    return origins


def write(model: ir.Model, origins: Iterable[Origin]) -> None:
    entries = [
        {key: value for key, value in asdict(each).items() if value} for each in dict.fromkeys(origins)
    ]
    model.metadata_props.pop(KEY, None)
    if entries:
        model.metadata_props[KEY] = json.dumps(entries)


def is_weight_or_input(value: ir.Value) -> bool:
    return value.producer() is None or graphs.producer(value, "Constant") is not None


def _may_be_float(value: ir.Value) -> bool:
    dtype = facts_of(value).dtype
    return dtype is None or dtype in FLOATING


def _is_all_read_again(old: Collection[ir.Value], new: Collection[ir.Value]) -> bool:
    """The usual case, seen at a glance: each way back from the old values soon meets an input of the new."""
    makers = filter(None, (value.producer() for value in new if _may_be_float(value)))
    kept = {value for node in makers for value in node.inputs}
    pending = list(old)
    for value in pending:
        if value not in kept:
            node = value.producer()
            if node is None or graphs.is_op(node, "Constant") or len(pending) > _GLANCE:
                return False
            pending += graphs.values_read(node)
    return True


def dropped(
    old: Collection[ir.Value], new: Collection[ir.Value], position: Mapping[ir.Node, tuple[int, ...]]
) -> list[ir.Value]:
    """The float weights and inputs that the old values depend on and the new ones do not.

    Both are walked back together, latest node first, so the walk ends as soon as the two have met.
    """
    if _is_all_read_again(old, new):
        return []
    reached: dict[bool, dict[ir.Value, None]] = {False: {}, True: {}}
    waiting: set[ir.Value] = set()
    heap: list[tuple[tuple[float, ...], int, ir.Value, bool]] = []
    serials = itertools.count()

    def reach(value: ir.Value, is_new: bool) -> None:
        facts, node = facts_of(value), value.producer()
        if value in reached[is_new] or not _may_be_float(value):
            return
        reached[is_new][value] = None
        if value in reached[True]:
            waiting.discard(value)
        else:
            waiting.add(value)
        # Constants and nodes that are not yet in the graph go first, and inputs last.
        is_first = facts.constant or (node is not None and node.graph is None)
        place = (1 << 62,) if is_first else position.get(node, (-1,)) if node else (-2,)
        heapq.heappush(
            heap, ((*(-each for each in place), float("inf"), not is_new), next(serials), value, is_new)
        )

    for is_new, values in (True, new), (False, old):
        for value in values:
            reach(value, is_new)
    while waiting:
        *_, value, is_new = heapq.heappop(heap)
        if is_new or value in waiting:
            waiting.discard(value)
            node = value.producer()
            for each in graphs.values_read(node) if node else ():
                reach(each, is_new)
    return [value for value in reached[False] if value not in reached[True] and is_weight_or_input(value)]
