"""Which values are proven equal."""

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from opfuse.core.graph import graphs
from opfuse.core.graph.facts import facts_of
from opfuse.core.inference.engine import RANDOM_OPS
from opfuse.core.patterns import views

_MOST_PAIRS = 64
_MOST_READERS = 16
_PLAIN = ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.FLOAT, ir.AttributeType.STRING


def _same_elements(a: ir.Value, b: ir.Value) -> bool | None:
    """None if their contents do not settle it."""
    left, right = facts_of(a), facts_of(b)
    if left.elements is None or right.elements is None:
        return None
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    if left.dtype is not None and left.dtype.is_floating_point():
        return None  # two weights stay apart, since each has its own gradient
    if left.elements.dtype == object or right.elements.dtype == object:
        return True if left.elements.tolist() == right.elements.tolist() else None
    return left.elements.tobytes() == right.elements.tobytes()


def _signature(node: ir.Node | None) -> object:
    """Equal for two nodes that give equal results for equal inputs; None if that cannot be told."""
    if node is None or node.domain or node.op_type in RANDOM_OPS or node.op_type == "Constant":
        return None
    if any(each.type not in _PLAIN or each.is_ref() for each in node.attributes.values()):
        return None
    settings = {name: repr(each.value) for name, each in node.attributes.items()}
    return node.op_type, settings, [each is None for each in node.inputs], len(node.outputs)


def same(a: ir.Value, b: ir.Value) -> bool:
    """Whether the two hold the same in every run, as two Casts of one value or two Shape chains do."""
    pairs = [(a, b)]
    for pair in pairs:
        left, right = (views.origin(each, views.copied) for each in pair)
        known = left is right or _same_elements(left, right)
        if known:
            continue
        one, other = left.producer(), right.producer()
        if known is False or one is None or other is None or left.index() != right.index():
            return False
        if len(pairs) > _MOST_PAIRS or _signature(one) is None or _signature(one) != _signature(other):
            return False
        for first, second in zip(one.inputs, other.inputs, strict=True):
            if first is not None and second is not None and (first, second) not in pairs:
                pairs.append((first, second))
    return True


def _is_setting(value: ir.Value) -> bool:
    """A number or a short list, which an exporter may well store once for each use."""
    facts = facts_of(value)
    return facts.elements is not None and (facts.rank or 0) <= 1


def twins(value: ir.Value, depth: int = 4) -> Iterator[ir.Value]:
    """The value, and the others that repeat its computation. Each of them gives the same order."""
    node = value.producer()
    operands = [each for each in node.inputs if each and not _is_setting(each)] if node else []
    found_itself = False
    if node is not None and operands and depth:
        sources = twins(min(operands, key=graphs.use_count), depth - 1)
        readers = (reader for source in sources for reader in graphs.readers(source))
        for reader in itertools.islice(readers, _MOST_READERS):
            if reader.op_type == node.op_type and reader.graph is node.graph:
                equal = [each for each in reader.outputs if same(each, value)]
                found_itself |= value in equal
                yield from equal
    if not found_itself:
        yield value
